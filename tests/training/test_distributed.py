import json
import subprocess

import pytest
import torch

from hetkern.training.world import World, choose_device
from tests.cli.support import run_command
from tests.support import assert_near, run_python
from tests.training.launch import LOOPBACK, each_job, free_port, running_ranks
from tests.training.ranks import results


@each_job
def test_ranks_equal_one_process_and_a_dead_rank_is_an_error(tmp_path, device, size):
    found = tmp_path / "found.pt"
    with running_ranks(size, "tests.training.ranks", device, found, stderr=subprocess.PIPE, text=True) as ranks:
        want = results(World(choose_device(device)))
        errors = [rank.communicate(timeout=180)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1, 9, 1][:size], "\n".join(errors)
    assert all("lost contact with another rank" in error for error in errors[::2])
    got = torch.load(found)
    for name, (history, embeddings) in want.items():
        assert got[name][0] == [pytest.approx(line, rel=1e-5) for line in history], name
        assert_near(got[name][1], embeddings, 1e-4, name=name)


def test_the_command_under_torchrun_equals_one_process(tmp_path):
    arguments = ["train", "han", "--epochs", "4", "--dropout", "0", "--device", "cpu", "--out"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    out, err = run_python(*torchrun, *address, "-m", "hetkern", *arguments, tmp_path / "two", timeout=180, **LOOPBACK)
    assert out.count("saved in") == 1 and "Warning" not in err
    run_command(*arguments, tmp_path / "one")
    one, two = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("one", "two"))
    for key in "test", "loss", "semantic_weights":
        assert two[key] == pytest.approx(one[key], rel=1e-5)
