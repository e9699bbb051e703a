"""The `hetkern` command: one file a command, which parses, prints, and imports the library only when it runs."""

import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from hetkern.cli.bench import bench
from hetkern.cli.convert import convert
from hetkern.cli.doctor import doctor
from hetkern.cli.errors import explain_error
from hetkern.cli.explain import explain
from hetkern.cli.inspect import inspect
from hetkern.cli.predict import embed, predict
from hetkern.cli.train_han import train_han
from hetkern.cli.train_hetgnn import train_hetgnn

_PLAIN: dict[str, Any] = {
    "no_args_is_help": True,
    "add_completion": False,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
}


class _Command(TyperCommand):
    """Hides the libraries' objects from the garbage collector, whose passes are a quarter of a short command."""

    def invoke(self, ctx: Any) -> Any:
        if "torch" not in sys.modules:
            gc.disable()
            importlib.import_module("torch")
            gc.freeze()
            gc.enable()
        return super().invoke(ctx)


app = typer.Typer(help="Train HAN and HetGNN on heterogeneous graphs.", **_PLAIN)
train = typer.Typer(help="Train a model and save the run in a folder.", **_PLAIN)
app.add_typer(train, name="train")
train.command("han", cls=_Command)(train_han)
train.command("hetgnn", cls=_Command)(train_hetgnn)
for command in predict, embed, explain, convert, inspect, bench, doctor:
    app.command(command.__name__, cls=_Command)(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits. A fault of the input or the machine is one line, and a bug keeps its traceback."""
    try:
        app(arguments, prog_name="hetkern")
    except Exception as error:
        message = explain_error(error)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1)
