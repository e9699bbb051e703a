"""The folder that a run writes: one writer at a time, whole files only, and nothing of anyone else's touched."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from hetkern.data.files import naming_write_errors
from hetkern.training.checkpoint import Checkpoint
from hetkern.training.run import FILES, FORMAT, MANIFEST, PICTURES, VERSION, Run, json_text, read_manifest

CHECKPOINT = "checkpoint.safetensors"
_STAGE, _LOCK = ".hetkern-partial", ".hetkern-lock"


class RunFolder:
    """Made by `claim`. Each file is written apart and then renamed into place, so a kill leaves no part of one."""

    def __init__(self, path: Path) -> None:
        self.path, self._stage = path, path / _STAGE

    def read_checkpoint(self) -> bytes:
        """Empty where there is none."""
        return (self.path / CHECKPOINT).read_bytes() if (self.path / CHECKPOINT).exists() else b""

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._write(CHECKPOINT, checkpoint.encode())

    def save(self, run: Run) -> None:
        """An earlier run's results stay until all the new ones are written."""
        with naming_write_errors(self.path):
            entries = run.write(self._stage)
        files = sorted(file.name for file in self._stage.iterdir())
        stale = sorted(self._listed() - set(files))
        # While files of two runs stand together, the manifest names them all and describes neither.
        self._write_manifest(files + stale, {})
        for name in files:
            self._move_in(name)
        for name in stale:
            (self.path / name).unlink(missing_ok=True)
        self._write_manifest(files, entries)

    def add(self, name: str, write: Callable[[Path], None]) -> None:
        """Adds a file to the saved run."""
        write(self._stage / name)
        manifest = read_manifest(self.path) or {}
        self._write_manifest(sorted({*manifest.pop("files"), name}), manifest)
        self._move_in(name)

    def check(self, overwrite: bool, resume: bool) -> None:
        """Refuses a folder where the run would replace a file that it was not asked to."""
        own = self._listed() | ({MANIFEST} if read_manifest(self.path) else set())
        if (self.path / CHECKPOINT).exists():
            if not own:
                Checkpoint.decode(self.read_checkpoint(), str(self.path / CHECKPOINT))
            own.add(CHECKPOINT)
        for name in (MANIFEST, CHECKPOINT, *FILES, *PICTURES):
            if name not in own and os.path.lexists(self.path / name):
                raise FileExistsError(f"{self.path / name} is not from a hetkern run; move it or choose another --out")
        if own and resume and CHECKPOINT not in own:
            raise FileNotFoundError(f"the run in {self.path} has no {CHECKPOINT} to resume from")
        if own and not (overwrite or resume):
            raise FileExistsError(f"{self.path} holds an earlier run; choose another --out, --resume or --overwrite")

    def _listed(self) -> set[str]:
        """The files here that the manifest names."""
        manifest = read_manifest(self.path)
        return {file.name for file in self.path.iterdir() if manifest and file.name in manifest["files"]}

    def _write_manifest(self, files: list[str], entries: dict[str, Any]) -> None:
        self._write(MANIFEST, json_text({"format": FORMAT, "version": VERSION, **entries, "files": files}).encode())

    def _write(self, name: str, data: bytes) -> None:
        with naming_write_errors(self.path / name):
            (self._stage / name).write_bytes(data)
        self._move_in(name)

    def _move_in(self, name: str) -> None:
        with naming_write_errors(self.path / name), open(self._stage / name, "r+b") as file:
            os.fsync(file.fileno())
        os.replace(self._stage / name, self.path / name)


@contextmanager
def claim(path: Path, overwrite: bool = False, resume: bool = False, numbered: bool = False) -> Iterator[RunFolder]:
    """Holds a folder for one run. Folders that it made are removed again if nothing was saved.

    With `numbered` it is a new one: `path`, or else `path`-2 and so on.
    """
    if overwrite and resume:
        raise ValueError("--overwrite starts again and --resume goes on: give only one")
    path, made = _make(path, numbered)
    lock = filelock.FileLock(path / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"another run is writing to {path}; choose another --out") from None
    try:
        folder = RunFolder(path)
        folder.check(overwrite, resume)
        shutil.rmtree(path / _STAGE, ignore_errors=True)
        (path / _STAGE).mkdir()
        yield folder
    finally:
        shutil.rmtree(path / _STAGE, ignore_errors=True)
        (path / _LOCK).unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            for empty in made:
                empty.rmdir()


def _make(path: Path, numbered: bool) -> tuple[Path, list[Path]]:
    """The folder, and those that had to be made for it, innermost first."""
    parents = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    candidate, number = path, 1
    while True:
        with suppress(FileExistsError):
            candidate.mkdir()
            return candidate, [candidate, *parents]
        if not numbered:
            if not path.is_dir():
                raise NotADirectoryError(f"{path} is a file, and --out must be a folder")
            return path, []
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
