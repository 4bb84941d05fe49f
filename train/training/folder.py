"""A run's output folder: what it holds, and how an earlier run is kept safe."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from owinca_models.files import PARTIAL_FILES, replacing
from owinca_train.data.layouts import DEMO_SCENES
from owinca_train.errors import UserError

RUNS = Path("runs")
REPLACEMENT = "replacement"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    is_replacement: bool = False  # for the run in the folder above, which stays until this one has finished

    @property
    def out(self) -> Path:
        return self.path.parent if self.is_replacement else self.path

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def best(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def last(self) -> Path:
        return self.path / "last.safetensors"

    @property
    def scores(self) -> Path:
        return self.path / "scores.json"

    @property
    def held_out(self) -> Path:
        return self.path / "held-out.txt"

    @property
    def samples(self) -> Path:
        return self.path / "samples.png"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def scenes(self) -> Path:
        return self.out / DEMO_SCENES

    def files(self) -> list[Path]:
        """The files of a run that are there now."""
        named = (self.best, self.last, self.scores, self.held_out, self.samples, self.checkpoint, self.config)
        return [*filter(Path.exists, named), *self._events()]

    def _events(self) -> list[Path]:
        return sorted(self.tensorboard.glob("events.out.tfevents.*"))

    def replacement(self) -> "RunFolder":
        return RunFolder(self.path / REPLACEMENT, is_replacement=True)

    def under_way(self) -> "RunFolder":
        """Where the run to resume lies."""
        return self.replacement() if self.replacement().checkpoint.exists() else self

    def clear(self) -> None:
        for path in self.files():
            path.unlink()
        self.remove_if_empty()

    def remove_if_empty(self) -> None:
        for folder in (self.tensorboard, *[self.path] * self.is_replacement):
            with suppress(OSError):
                folder.rmdir()

    def take_over(self) -> "RunFolder":
        """Moves a finished replacement up. Its checkpoint goes last, so that --resume can complete this."""
        final = RunFolder(self.out)
        if not self.is_replacement:
            return final
        for path in (final.checkpoint, final.samples, *final._events()):
            path.unlink(missing_ok=True)
        write_json(final.config, json.loads(self.config.read_bytes()))
        final.tensorboard.mkdir(exist_ok=True)
        results = (self.best, self.last, self.scores, self.held_out, self.samples, *self._events())
        for path in (*results, self.checkpoint):
            if path.exists():
                path.replace(final.path / path.relative_to(self.path))
        self.clear()
        return final

    def remove_partial_files(self) -> None:
        """What a kill in the middle of a save left behind."""
        for path in self.path.glob(PARTIAL_FILES):
            path.unlink()


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        # A byte of a file's name that is not UTF-8 becomes a JSON escape.
        partial.write_text(
            json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace"
        )


def write_paths(path: Path, listed: Iterable[Path]) -> None:
    with replacing(path) as partial:
        partial.write_bytes(b"".join(bytes(one.absolute()) + b"\n" for one in listed))


def latest(*names: str) -> Path | None:
    """The last of runs/NAME, runs/NAME-2, ... that exists; of several names, the one written to last."""
    found = [numbered[max(numbered)] for name in names if (numbered := _numbered(name))]
    return max(found, key=lambda path: path.stat().st_mtime, default=None)


@contextmanager
def claim(out: Path | None, name: str, *, resume: bool, overwrite: bool) -> Iterator[RunFolder]:
    """Owns the folder meanwhile, or refuses one whose results would be lost. No `out` means a new one."""
    out = out or _new_folder(name)
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file; name a folder")
    if re.search("[\ud800-\udfff]", str(out)):
        raise UserError(f"TensorBoard cannot write to {out}, whose name is not UTF-8; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    try:  # the system lifts the lock when a process dies
        held = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"another run is writing to {out}; wait for it, or choose another --out") from error
    try:
        with held:
            try:
                yield _folder_to_write(RunFolder(out), resume, overwrite)
            finally:
                with suppress(OSError):
                    (out / ".lock").unlink()
    finally:
        with suppress(OSError):
            out.rmdir()  # only if the run left it empty


def _new_folder(name: str) -> Path:
    number = max(_numbered(name), default=0)
    while True:
        number += 1
        out = RUNS / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):  # another run started at the same moment
            out.mkdir(parents=True)
            return out


def _folder_to_write(folder: RunFolder, resume: bool, overwrite: bool) -> RunFolder:
    if resume:
        folder = folder.under_way()
        if not folder.checkpoint.exists() and (folder.best.exists() or folder.last.exists()):
            raise UserError(
                f"{folder.path} holds weights but no {folder.checkpoint.name} to resume from; "
                "to train on from the weights, pass them as --init with another --out"
            )
        return folder
    if not folder.under_way().files():
        return folder
    if not overwrite:
        raise UserError(
            f"{folder.path} holds an earlier run; pass --resume, choose another --out, or pass --overwrite"
        )
    return folder.replacement()


def _numbered(name: str) -> dict[int, Path]:
    numbers = {
        path: path.name[len(name) + 1 :] or "1" for path in [*RUNS.glob(name), *RUNS.glob(f"{name}-*")]
    }
    return {int(number): path for path, number in numbers.items() if number.isdecimal()}
