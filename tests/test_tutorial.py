"""Runs the tutorial's shell commands, and checks that the index of names is whole."""

import importlib
import os
import re
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from hetkern.cli import app
from tests.cli.support import run_command

ROOT = Path(__file__).parent.parent
TUTORIAL, INDEX = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("tutorial.md", "api.md"))


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.DOTALL | re.MULTILINE)


def test_the_tutorial_runs(tmp_path, monkeypatch, add_pictures):
    monkeypatch.setattr("hetkern.training.job.add_pictures", add_pictures)
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for line in "".join(blocks("sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "hetkern":  # in this process, which has imported torch already
            run_command(*arguments)
        elif program == "cd":
            os.chdir(*arguments)
        else:
            subprocess.run(line, shell=True, check=True)
    assert blocks("toml")[0] in Path("shop.toml").read_text()
    assert pd.read_csv("more.csv").iloc[-1][["id", "predicted", "split"]].tolist() == ["P181", "Garden", "new"]
    assert pd.read_parquet("customers.parquet").shape == (120, 2 + 32)


@pytest.mark.parametrize(
    "module", ["", ".data", ".ops", ".nn", ".content", ".sampling", ".prediction", ".training.han", ".training.hetgnn"]
)
def test_the_index_has_every_public_name(module):
    names = importlib.import_module(f"hetkern{module}").__all__
    assert [name for name in names if f"`{name}`" not in INDEX and f"`hetkern.{name}`" not in INDEX] == []


def test_the_index_has_every_command():
    assert all(f"`hetkern {command.name}`" in INDEX for command in app.registered_commands)
