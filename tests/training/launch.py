"""Starts the ranks of a job on this machine."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support import needs_gpu

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
each_job = pytest.mark.parametrize(("device", "size"), [("cpu", 3), pytest.param("cuda", 2, marks=needs_gpu)])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextmanager
def running_ranks(size, module, *arguments, **options):
    """A process of `module` for each rank. Those that still run at the end are killed."""
    job = {**os.environ, **LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    command = [sys.executable, "-m", module, *arguments]
    ranks = [
        subprocess.Popen(command, env=job | {"RANK": rank, "LOCAL_RANK": rank}, **options)
        for rank in map(str, range(size))
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
