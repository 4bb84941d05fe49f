"""Which files `owinca predict` reads and writes, settled before it writes any."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from owinca_train.decoding import IMAGE_SUFFIXES
from owinca_train.deploy.outputs import is_ours, refuse_replacing, require_folder
from owinca_train.errors import UserError, listing

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".m2ts")


class Job(NamedTuple):
    source: Path
    outputs: dict[str, Path]  # by kind


class Plan(NamedTuple):
    images: list[Job]
    videos: list[Job]
    failures: list[str]


def plan(
    sources: Sequence[Path], weights: Path, out: Path, kinds: list[str], overwrite: bool, video_suffix: str
) -> Plan:
    if missing := [source for source in sources if not os.path.lexists(source)]:
        raise UserError(f"{missing[0]} does not exist; give images, videos or folders")
    require_folder(out)
    failures: list[str] = []
    folders: dict[Path, Path] = {}  # where each input's results go
    for source in sources:
        for path in _inputs(source, out, failures) if source.is_dir() else [source]:
            folders.setdefault(
                path, out / path.parent.relative_to(source if source.is_dir() else path.parent)
            )
    jobs = _name_outputs(folders, kinds, video_suffix)
    refuse_replacing(
        [path for job in jobs for path in job.outputs.values()],
        [weights, *folders],
        lambda path: overwrite or is_ours(path),
        "--out",
        ", or pass --overwrite",
    )
    return Plan(
        [job for job in jobs if not _is_video(job.source)],
        [job for job in jobs if _is_video(job.source)],
        failures,
    )


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _walk(folder: Path, above: tuple[Path, ...], failures: list[str]) -> Iterator[Path]:
    """Visible files. Links are followed, unless they lead back up."""
    if folder.resolve() in above:
        return
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    except OSError as error:
        failures.append(f"{folder} cannot be listed ({error.strerror})")
        return
    for path in paths:
        yield from _walk(path, (*above, folder.resolve()), failures) if path.is_dir() else [path]


def _inputs(folder: Path, out: Path, failures: list[str]) -> list[Path]:
    files, others, results = [], Counter[str](), out.resolve()
    for path in _walk(folder, (), failures):
        if path.suffix.lower() not in IMAGE_SUFFIXES + VIDEO_SUFFIXES:
            others[path.suffix.lower() or "no suffix"] += 1
        elif not (
            Path(os.path.realpath(path)).is_relative_to(results) and is_ours(path)
        ):  # an earlier result
            files.append(path)
    if others:
        print(
            f"passed over other files: {', '.join(f'{number} × {kind}' for kind, number in others.items())}"
        )
    if not files:
        known = " ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        raise UserError(f"{folder} holds no images or videos ({known}){listing(failures)}")
    return files


def _key(path: Path) -> str:
    """Equal for names that macOS or Windows would take for one file."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _name_outputs(files: dict[Path, Path], kinds: list[str], video_suffix: str) -> list[Job]:
    """<stem>.png where that is free; else a.jpg gives a.jpg.png, and then a.jpg-2.png."""

    def outputs(source: Path, stem: str) -> dict[str, Path]:
        folder, suffix = files[source], video_suffix if _is_video(source) else ".png"
        return {kind: folder / f"{stem}{'' if kind == 'mask' else f'_{kind}'}{suffix}" for kind in kinds}

    wanted = Counter(_key(path) for source in files for path in outputs(source, source.stem).values())
    taken, jobs, renamed = set(wanted), [], []
    for source in files:
        chosen = outputs(source, source.stem)
        if any(wanted[_key(path)] > 1 for path in chosen.values()):
            for stem in chain([source.name], (f"{source.name}-{number}" for number in count(2))):
                chosen = outputs(source, stem)
                if taken.isdisjoint(map(_key, chosen.values())):
                    break
            taken.update(map(_key, chosen.values()))
            renamed.append(f"{source} -> {chosen['mask']}")
        jobs.append(Job(source, chosen))
    if renamed:
        print(f"these inputs would share an output, so they keep their suffixes:{listing(renamed)}")
    return jobs
