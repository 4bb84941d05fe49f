"""Run folders as `owinca compare` sees them, and which of them are seeds of one experiment."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from owinca_train.errors import UserError
from owinca_train.scoring.weights import WeightsFile
from owinca_train.training.folder import RunFolder

# These change where and how fast a run goes, and its weights by no more than rounding does. A setting that
# is not listed splits a group, so a new one can never pass for the effect of the seed.
INCIDENTAL = {
    *("format_version", "out", "resume", "overwrite", "accept_changed_data", "checkpoint_minutes"),
    *("device", "backend", "graphs", "compile", "grad_checkpointing", "workers", "cache_gb"),
}


class Run(NamedTuple):
    folder: Path
    weights: WeightsFile
    seed: int | None
    settings: dict[str, Any]  # those that decide the result, but for the seed


def read_runs(folders: Iterable[Path]) -> list[Run]:
    """Each set of weights once, however many names, links or copies lead to it."""
    runs: dict[str, Run] = {}
    for run in map(_read, folders):
        if (first := runs.setdefault(run.weights.sha256, run)) is not run:
            print(f"{run.folder} has the same weights as {first.folder}, so they count once")
    return list(runs.values())


def _read(path: Path) -> Run:
    folder = RunFolder(path)
    for needed in (folder.config, folder.best):
        if not needed.is_file():
            raise UserError(f"{path} holds no {needed.name}; name folders that `owinca train` wrote")
    config = _read_json(folder.config)
    settings = {name: _canonical(value) for name, value in config.items() if name not in INCIDENTAL}
    finished = len(_read_json(folder.scores).get("epochs", ())) if folder.scores.exists() else 0
    if 0 < finished < (config.get("epochs") or 0):
        print(f"{path} has finished only {finished} of its {config['epochs']} epochs")
        settings["stopped_after"] = finished
    seed = settings.pop("seed", None)
    return Run(path, WeightsFile.of(folder.best), seed, settings)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not a run's: {error}") from error


def _canonical(value: Any) -> Any:
    """One folder may be named through a link or a `..`."""
    if isinstance(value, list):
        return list(map(_canonical, value))
    return os.path.realpath(value) if isinstance(value, str) and os.path.isabs(value) else value


def differing(runs: Sequence[Run]) -> list[str]:
    """The names of the settings on which these runs disagree."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return [
        name for name in names if any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)
    ]


def group_by_settings(runs: Iterable[Run]) -> list[list[Run]]:
    """A seed that a group already has starts another: a repeat says nothing about the spread over seeds."""
    groups: list[list[Run]] = []
    for run in runs:
        alike = [group for group in groups if not differing([group[0], run])]
        if free := [group for group in alike if all(other.seed != run.seed for other in group)]:
            free[0].append(run)
            continue
        if alike:
            print(f"{run.folder} repeats an earlier run's settings and seed, so it gets a row of its own")
        groups.append([run])
    return groups
