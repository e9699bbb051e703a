import pytest

import hetkern
from hetkern.backend import BACKENDS
from hetkern.benchmark import self_check
from tests.cli.support import run_command


def test_checks_each_usable_backend_and_explains_the_others():
    printed, _ = run_command("doctor")
    assert printed.count(": ok, relative error") == 2 * len(hetkern.backends())
    for backend in set(BACKENDS) - set(hetkern.backends()):
        assert f"backend {backend}: not available: " in printed


@pytest.mark.parametrize(("check", "verdict"), [(lambda _: float("nan"), "WRONG"), (lambda _: 1 / 0, "FAILED")])
def test_a_faulty_backend_fails_it(monkeypatch, check, verdict):
    monkeypatch.setattr(self_check, "CHECKS", {"attention": (check, 1e-5)})
    assert f"attention: {verdict}" in run_command("doctor", status=1)[0]
