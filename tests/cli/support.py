import io
from contextlib import redirect_stderr, redirect_stdout

import pytest

from hetkern.cli import main


def run_command(*arguments, status=0):
    """Runs `hetkern` in this process, and returns what it printed to stdout and to stderr."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert stop.value.code == status, err.getvalue()
    return out.getvalue(), err.getvalue()
