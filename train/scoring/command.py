"""The flags of `owinca eval` and `owinca compare`. Torch is imported only once they are parsed."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional, UseAppendAction

from owinca_train.deploy.commands import Inference
from owinca_train.errors import UserError, advising_on_memory
from owinca_train.masks.choice import Choice
from owinca_train.provenance import Provenance
from owinca_train.scoring.tables import HEADINGS

if TYPE_CHECKING:
    from owinca_train.scoring.cases import ScoredSet
    from owinca_train.scoring.sets import MatchedSet

# Both `--gt A B` and `--gt A --gt B` give two folders.
Folders = UseAppendAction[list[list[Path]]]
MEMORY_ADVICE = "lower --workers or --batch-size, or scale the largest images and masks down"


@dataclass(frozen=True)
class Benchmark:
    """The test sets, and how they are scored."""

    data: Folders = field(default_factory=list)
    """Data sets as they are distributed. Their test splits are scored, less any training images."""
    gt: Folders = field(default_factory=list)
    """Folders of true masks, one for each set."""
    images: Folders = field(default_factory=list)
    """The photos for each --gt folder. A model needs them."""
    mask_object: tuple[str, ...] = ()
    """The mask values that are the object, such as 2, 129-255 or the colour 128,0,0."""
    mask_void: tuple[str, ...] = ()
    """With --mask-object: the values that do not count, or none. By default, 255 among numbered labels."""
    workers: int | None = None
    """Scoring processes. By default, up to one for each core."""

    def check(self, needs_photos: bool) -> None:
        gt, images = len([*chain(*self.gt)]), len([*chain(*self.images)])
        if not any(self.data) and not gt:
            raise UserError("name the test sets with --data, or their folders of masks with --gt")
        if images != gt and (images or needs_photos):
            raise UserError(f"give one --images folder for each --gt folder; got {images} and {gt}")
        if self.workers is not None and self.workers < 1:
            raise UserError(f"--workers must be at least 1, got {self.workers}")
        Choice.parse(self.mask_object, self.mask_void)

    def provenance(self, weights: Path, record: dict[str, object]) -> Provenance:
        from owinca_train.data import version1

        trained = Provenance.of(record)
        if any(self.data) and not trained.images:
            trained = trained.after((), version1.training_digests(weights), (), ())
            if not trained.images:
                print(f"{weights} does not say which images it was trained on, so none is left out")
        return trained

    def match(self, pred: list[Path], trained: Provenance) -> "list[MatchedSet]":
        from owinca_train.scoring.sets import match_sets

        return match_sets([*chain(*self.data)], [*chain(*self.gt)], [*chain(*self.images)], pred, trained)

    def settle(
        self, matched: "list[MatchedSet]", trained: Provenance, photo_range: float | None
    ) -> "list[ScoredSet]":
        from owinca_train.scoring.cases import settle

        choice, trained_with = (Choice.parse(one.mask_object, one.mask_void) for one in (self, trained))
        return settle(matched, choice, trained_with, photo_range)


@dataclass(frozen=True)
class Evaluate:
    """Scores predictions (--pred) or a model (--weights) on test sets (--data, or --gt)."""

    pred: Folders = field(default_factory=list)
    """Predicted masks: a folder for each set, or one folder with a subfolder named after each."""
    weights: str | None = None
    """A model.safetensors, an FSEL authors' .pth, or hf-hub:OWNER/NAME."""
    json: Path | None = None
    """Write the scores to this file."""
    out: Path | None = None
    """Write a report to this folder: JSON, CSV, Markdown, LaTeX, per-image scores, curves, worst cases."""
    benchmark: Benchmark = field(default_factory=Benchmark)
    inference: Inference = field(default_factory=Inference)

    @advising_on_memory(MEMORY_ADVICE)
    def run(self) -> None:
        pred = [*chain(*self.pred)]
        if bool(pred) == bool(self.weights):
            raise UserError("give either --pred, a folder of predictions, or --weights")
        self.benchmark.check(needs_photos=bool(self.weights))
        if pred and self.inference != Inference(photo_range=self.inference.photo_range):
            raise UserError("--device, --precision, --flip and --batch-size apply only to --weights")
        if self.json and self.json.is_dir():
            raise UserError(f"--json must name a file, and {self.json} is a folder")

        from owinca_train.scoring import report
        from owinca_train.scoring.evaluate import evaluate
        from owinca_train.scoring.weights import WeightsFile

        predictor, weights, trained = None, None, Provenance()
        if self.weights:
            weights, predictor = WeightsFile.of(self.weights), self.inference.predictor(self.weights)
            trained = self.benchmark.provenance(Path(self.weights), predictor.model.training_record)
        matched = self.benchmark.match(pred, trained)
        inputs = [Path(weights.path)] if weights else []
        for one in matched:
            inputs += [
                *one.predictions,
                *(path for pair in one.found.pairs for path in (pair.image, pair.mask)),
            ]
        report.check_targets(self.json, self.out, [one.found.name for one in matched], inputs)
        sets = self.benchmark.settle(matched, trained, self.inference.photo_range)
        for folder in filter(None, (self.out, self.json and self.json.parent)):
            folder.mkdir(parents=True, exist_ok=True)
        results = evaluate(sets, predictor, self.benchmark.workers)
        report.show(results)
        origin = report.origin(weights, self.inference) if weights else {}
        if seen := {one.found.name: one.trained_on for one in matched if one.trained_on}:
            origin["trained_on"] = seen
        if self.json:
            report.write_json(results, origin, self.json)
        if self.out:
            from owinca_train.scoring import figures

            report.write_all(results, origin, self.out)
            figures.draw_all(results, self.out)
            print(f"wrote the report to {self.out}")


@dataclass(frozen=True)
class Compare:
    """Scores several runs on the same test sets. Runs that differ only by their seed share a row."""

    runs: Positional[tuple[Path, ...]]
    """Folders that `owinca train` wrote."""
    scores: tuple[str, ...] = ("s_measure", "weighted_f", "mean_e", "mae", "boundary_iou")
    """The scores in the table, by their keys in the JSON, which always holds all of them."""
    out: Path | None = None
    """Write comparison.md, comparison.tex and comparison.json to this folder."""
    benchmark: Benchmark = field(default_factory=Benchmark)
    inference: Inference = field(default_factory=Inference)

    @advising_on_memory(MEMORY_ADVICE)
    def run(self) -> None:
        if not self.runs:
            raise UserError("name the runs' folders first: owinca compare RUN ... --data DIR ...")
        if not self.scores or set(self.scores) - HEADINGS.keys():
            raise UserError(f"--scores takes any of {' '.join(HEADINGS)}; got {' '.join(self.scores)!r}")
        self.benchmark.check(needs_photos=True)

        from owinca_models import load
        from owinca_train.scoring import comparison, report
        from owinca_train.scoring.cost import Cost
        from owinca_train.scoring.evaluate import evaluate
        from owinca_train.scoring.runs import group_by_settings, read_runs

        runs = read_runs(self.runs)
        if self.out:
            report.check_folder(self.out, ["comparison.json", *report.COMPARISON_TABLES], [])
        trained = comparison.joint_provenance(
            [self.benchmark.provenance(run.folder, load(run.folder).training_record) for run in runs]
        )
        sets = self.benchmark.settle(self.benchmark.match([], trained), trained, self.inference.photo_range)
        if self.out:
            self.out.mkdir(parents=True, exist_ok=True)
        groups = []
        for seeds in group_by_settings(runs):
            scores = []
            for run in seeds:
                print(f"Scoring {run.folder}")
                predictor = self.inference.predictor(run.weights.path)
                scores.append(
                    {one.name: one.scores for one in evaluate(sets, predictor, self.benchmark.workers)}
                )
            groups.append(comparison.Group(seeds, scores, Cost.of(predictor.model)))
        result = comparison.Comparison(groups, {one.name: len(one.cases) for one in sets}, self.scores)
        result.show()
        if self.out:
            result.write(self.out, self.inference)
            print(f"wrote the comparison to {self.out}")
