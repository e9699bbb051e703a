import functools
import shutil

import pytest

from tests.cli.support import run_command
from tests.prediction.support import RECIPES, SHOP


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives the folder of a run on the shop."""

    @functools.cache
    def train(recipe):
        model, *options = RECIPES[recipe].split()
        folder = tmp_path_factory.mktemp("run")
        run_command("train", model, SHOP / "shop.toml", "--out", folder, *options)
        return folder

    return train


@pytest.fixture
def folder(trained, recipe):
    return trained(recipe)


@pytest.fixture
def shop(tmp_path):
    """A copy of the shop's description, beside its tables."""
    return shutil.copytree(SHOP, tmp_path / "shop") / "shop.toml"
