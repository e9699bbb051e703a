import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from hetkern.training.world import World, choose_device
from tests.cli.support import run_command
from tests.support import assert_near, needs_gpu
from tests.training.ranks import results

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.parametrize(("device", "size"), [("cpu", 3), pytest.param("cuda", 2, marks=needs_gpu)])
def test_ranks_equal_one_process_and_a_dead_rank_is_an_error(tmp_path, device, size):
    job = {**os.environ, **LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    command = [sys.executable, "-m", "tests.training.ranks", device, tmp_path / "found.pt"]
    ranks = [
        subprocess.Popen(command, env=job | {"RANK": rank, "LOCAL_RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "012"[:size]
    ]
    try:
        want = results(World(choose_device(device)))
        errors = [rank.communicate(timeout=180)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 9, 1][:size], "\n".join(errors)
    assert all("lost contact with another rank" in error for error in errors[::2])
    got = torch.load(tmp_path / "found.pt")
    for name, (history, embeddings) in want.items():
        assert got[name][0] == [pytest.approx(line, rel=1e-5) for line in history], name
        assert_near(got[name][1], embeddings, 1e-4, name=name)


def test_the_command_under_torchrun_equals_one_process(tmp_path):
    arguments = ["train", "han", "--epochs", "4", "--dropout", "0", "--device", "cpu", "--out"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [*torchrun, *address, "-m", "hetkern", *arguments, tmp_path / "two"]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("saved in") == 1 and "Warning" not in done.stderr
    run_command(*arguments, tmp_path / "one")
    one, two = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("one", "two"))
    for key in "test", "loss", "semantic_weights":
        assert two[key] == pytest.approx(one[key], rel=1e-5)
