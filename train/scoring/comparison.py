"""The results of `owinca compare`: a row for each group of seeds on each test set."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from owinca_train.deploy.commands import Inference
from owinca_train.deploy.outputs import write_text
from owinca_train.provenance import Provenance
from owinca_train.scoring import report, tables
from owinca_train.scoring.cost import Cost
from owinca_train.scoring.runs import Run, differing


class Group(NamedTuple):
    runs: list[Run]
    scores: list[dict[str, dict[str, float]]]  # of each run, by set and then by key
    cost: Cost

    def summary(self, name: str, key: str) -> tuple[float, float | None]:
        """The mean over the seeds, and their sample standard deviation if there are several."""
        values = [scores[name][key] for scores in self.scores]
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def joint_provenance(each: Sequence[Provenance]) -> Provenance:
    """All runs face the same test: no image that any of them saw, and one meaning for the masks' labels."""
    meanings = {(one.mask_object, one.mask_void) for one in each}
    shared = each[0] if len(meanings) == 1 else Provenance()
    return shared._replace(images=frozenset().union(*(one.images for one in each)))


def _words(value: Any) -> list[str]:
    """A setting as it is typed after its flag."""
    if isinstance(value, list):
        return [word for item in value for word in _words(item)]
    return [] if value is None else [str(value)]


def _cells(values: list[Any]) -> list[str]:
    """One column, with its paths cut down to the part that tells them apart."""
    column = list(map(_words, values))
    parents = [os.path.dirname(word) for words in column for word in words if os.path.isabs(word)]
    shared = os.path.join(os.path.commonpath(parents), "") if parents else ""
    return [" ".join(word.removeprefix(shared) for word in words) or "none" for words in column]


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    sets: dict[str, int]  # the images in each
    keys: Sequence[str]  # of the scores in the table

    def table(self) -> tuple[tables.Rows, int]:
        """The rows, and how many of their columns are labels."""
        firsts = [group.runs[0] for group in self.groups]
        labels = {"First run": _cells([os.path.abspath(run.folder) for run in firsts])}
        labels |= {name: _cells([run.settings.get(name) for run in firsts]) for name in differing(firsts)}
        rows = [
            ["Set", *labels, "Seeds", "Params (M)", "GFLOPs", *(tables.HEADINGS[key] for key in self.keys)]
        ]
        for name in self.sets:
            for group, *label in zip(self.groups, *labels.values(), strict=True):
                cost = f"{group.cost.parameters / 1e6:.2f}", f"{group.cost.flops / 1e9:.2f}"
                scores = (
                    " ± ".join(f"{value:.3f}" for value in group.summary(name, key) if value is not None)
                    for key in self.keys
                )
                rows.append([name, *label, str(len(group.runs)), *cost, *scores])
        return rows, 1 + len(labels)

    def show(self) -> None:
        print(tables.plain(*self.table()))
        print("Mean ± sample standard deviation over the seeds. FLOPs are for one image, two a multiply-add")

    def _record(self, group: Group, inference: Inference) -> dict[str, Any]:
        return {
            "settings": group.runs[0].settings,
            **group.cost._asdict(),
            "sets": {
                name: {
                    key: dict(zip(("mean", "deviation"), group.summary(name, key), strict=True))
                    for key in tables.HEADINGS
                }
                for name in self.sets
            },
            "runs": [
                {"seed": run.seed, **report.origin(run.weights, inference), "sets": scores}
                for run, scores in zip(group.runs, group.scores, strict=True)
            ],
        }

    def write(self, out: Path, inference: Inference) -> None:
        sets = {name: {"images": images} for name, images in self.sets.items()}
        groups = [self._record(group, inference) for group in self.groups]
        report.write_scores(out / "comparison.json", {"sets": sets, "groups": groups})
        write_text(out / "comparison.md", tables.markdown(*self.table()))
        write_text(out / "comparison.tex", tables.latex(*self.table()))
