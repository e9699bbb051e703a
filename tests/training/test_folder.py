import dataclasses
import errno
import itertools
import json
import os

import pytest

from hetkern.training.folder import CHECKPOINT, claim
from hetkern.training.job import train
from hetkern.training.run import load_run
from hetkern.training.task import Settings
from tests.training.tasks import Regression, assert_same_bits


def run_in(out, data=None, epochs=2, seed=0, **flags):
    return train(Regression, data, out, Settings(epochs=epochs, seed=seed), device="cpu", **flags)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_loads_as_it_was_saved(tmp_path, graph):
    ids = {"venue": [f"v{i}" for i in range(graph.num_nodes["venue"])]}
    named = dataclasses.replace(graph, ids=ids, classes={"paper": list("wxyz")}, encoders={"scale": 2})
    named.save(tmp_path / "graph.npz")
    saved, loaded = run_in(tmp_path / "run", tmp_path / "graph.npz"), load_run(tmp_path / "run")
    for field in ("model", "config", "settings", "history", "metrics", "extras"):
        assert getattr(loaded, field) == getattr(saved, field)
    assert_same_bits(loaded.weights, saved.weights)
    assert_same_bits(loaded.embeddings, saved.embeddings)
    assert loaded.data == str(tmp_path / "graph.npz")
    nodes = loaded.nodes
    assert (list(nodes.ids["venue"]), nodes.classes, nodes.encoders) == (ids["venue"], named.classes, {"scale": 2})


def test_an_earlier_run_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run_in(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="holds an earlier run"):
        run_in(tmp_path, seed=1)
    assert contents(tmp_path) == before
    run_in(tmp_path, seed=1, overwrite=True)
    assert load_run(tmp_path).settings["seed"] == 1
    assert contents(tmp_path).keys() == before.keys() and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["metrics.json", "run.json", CHECKPOINT])
def test_other_programs_files_are_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises((FileExistsError, ValueError), match=f"{name} is"):
        run_in(tmp_path, overwrite=True)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_failed_run_leaves_nothing(tmp_path):
    with pytest.raises(FileNotFoundError):
        run_in(tmp_path / "a" / "b", tmp_path / "missing.npz")
    assert not contents(tmp_path)


def test_one_writer_at_a_time(tmp_path):
    with claim(tmp_path), pytest.raises(FileExistsError, match="another run is writing"):
        run_in(tmp_path)


def test_a_stop_at_any_write_leaves_the_old_run_the_new_or_one_that_resumes(tmp_path, monkeypatch):
    replace, want = os.replace, run_in(tmp_path / "unbroken", seed=1)
    for writes in itertools.count(1):
        out, left = tmp_path / str(writes), iter(range(writes))
        old = run_in(out)

        def failing(source, target, left=left):
            if next(left, None) is None:
                raise OSError("the disk is full")
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing)
            try:
                run_in(out, seed=1, overwrite=True)
                break
            except OSError:
                pass
        try:
            assert_same_bits(load_run(out).weights, old.weights)
        except ValueError as error:
            assert "--resume" in str(error)
        assert_same_bits(run_in(out, seed=1, resume=True).weights, want.weights)
        assert contents(out).keys() == contents(tmp_path / "unbroken").keys()
    assert writes > 5


def test_resuming_may_add_epochs_but_change_nothing_else(tmp_path, graph):
    run_in(tmp_path / "run", resume=True)
    assert run_in(tmp_path / "run", epochs=5, resume=True).history == run_in(tmp_path / "five", epochs=5).history
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        run_in(tmp_path / "run", seed=1, resume=True)
    with pytest.raises(ValueError, match="has already done 5"):
        run_in(tmp_path / "run", resume=True)
    edited = graph.x["paper"].clone()
    edited[1001, 7] += 1
    dataclasses.replace(graph, x={**graph.x, "paper": edited}).save(tmp_path / "other.npz")
    with pytest.raises(ValueError, match="data checksum was"):
        run_in(tmp_path / "run", tmp_path / "other.npz", resume=True)


def test_damage_and_later_formats_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no finished run"):
        load_run(tmp_path)
    run_in(tmp_path)
    for name in (CHECKPOINT, "weights.safetensors"):
        os.truncate(tmp_path / name, 500)
    with pytest.raises(ValueError, match="is damaged"):
        run_in(tmp_path, resume=True)
    with pytest.raises(ValueError, match="is damaged"):
        load_run(tmp_path)
    manifest = tmp_path / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        load_run(tmp_path)


def test_runs_side_by_side_get_numbered_folders(tmp_path):
    with claim(tmp_path / "han", numbered=True) as first, claim(tmp_path / "han", numbered=True) as second:
        assert (first.path.name, second.path.name) == ("han", "han-2")


@pytest.mark.parametrize("name", ["weights.safetensors", "embeddings.safetensors"])
def test_a_file_of_another_run_is_refused(tmp_path, name):
    for seed in 0, 1:
        run_in(tmp_path / str(seed), seed=seed)
    os.replace(tmp_path / "1" / name, tmp_path / "0" / name)
    with pytest.raises(ValueError, match=f"{name} has changed, or is from another run"):
        load_run(tmp_path / "0")


def test_a_full_disk_is_reported_with_the_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"cannot write .*{CHECKPOINT}: No space left"):
        run_in(tmp_path)
