import pytest
import torch

from hetkern.data.files import check_bytes
from hetkern.graph import memory
from tests.support import needs_gpu

HOST = {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable:   800 kB\n"}


@pytest.mark.parametrize(
    ("files", "free", "capacity"),
    [
        ({}, 800 * 1024, 900 * 1024),
        ({"proc/self/cgroup": "0::/\n", "cgroup/memory.max": "max\n"}, 800 * 1024, 900 * 1024),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "cgroup/job/step/memory.max": "max\n",
                "cgroup/job/memory.max": "5000\n",
                "cgroup/job/memory.current": "3000\n",
                "cgroup/job/memory.stat": "anon 2700\ninactive_file 200\nactive_file 100\n",
            },
            2300,
            5000,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n0::/\n",
                "cgroup/memory/memory.limit_in_bytes": "5000\n",
                "cgroup/memory/memory.usage_in_bytes": "3000\n",
                "cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
            },
            2500,
            5000,
        ),
        (
            {"proc/self/limits": "Max address space   9216   9216   bytes\n", "proc/self/status": "VmSize:\t 4 kB\n"},
            5120,
            9216,
        ),
    ],
)
def test_the_tightest_limit_on_the_host_counts(tmp_path, monkeypatch, files, free, capacity):
    for name, text in (HOST | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "cgroup")
    assert memory.available_bytes(torch.device("cpu")) == free
    check_bytes("a file", capacity)
    with pytest.raises(MemoryError, match="a file would take"):
        check_bytes("a file", capacity + 1)


@needs_gpu
def test_a_gpu_has_less_free_than_it_holds():
    assert 0 < memory.available_bytes(torch.device("cuda", 0)) < torch.cuda.mem_get_info(0)[1]


def test_sizes_for_people():
    assert [memory.in_bytes(n) for n in (0, 1023, 1536, 5 << 30)] == ["0 B", "1,023 B", "1.5 KiB", "5.0 GiB"]
