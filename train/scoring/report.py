"""The results of `owinca eval`: on the terminal, and as JSON, CSV, Markdown and LaTeX."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from owinca_train.decoding import IMAGE_SUFFIXES
from owinca_train.deploy.commands import Inference
from owinca_train.deploy.outputs import is_figure, refuse_replacing, require_folder, write_text
from owinca_train.errors import UserError
from owinca_train.metrics import KEYS, summarize
from owinca_train.scoring.evaluate import Result
from owinca_train.scoring.papers import published
from owinca_train.scoring.tables import HEADINGS, latex, markdown, plain, printable
from owinca_train.scoring.weights import WeightsFile

# How each table begins, in this release and in earlier ones.
TABLES = {
    "results.md": rb"\| Set \| Images \|",
    "results.tex": rb"\\begin\{tabular\}\{lr+\}\n\\hline\nSet & Images &",
    "results.csv": rb"set,images,mae,",
    "per_image.csv": rb"set,image,mae,",
}
COMPARISON_TABLES = {
    "comparison.md": rb"\| Set \| First run \|",
    "comparison.tex": rb"\\begin\{tabular\}\{l+r+\}\n\\hline\nSet & First run &",
}
SIGNATURE_KEYS = {
    "mae",
    "s_measure",
    "weighted_f",
    "adaptive_e",
}  # every release's JSON has these for each set


def worst_sheet_name(number: int, name: str) -> str:
    safe = re.sub(r"[^\w-]+", "_", name)[:60]
    return f"worst_{number}_{safe}.png"


def _is_earlier_result(path: Path) -> bool:
    if is_figure(path):
        return path.suffix == ".png"
    with path.open("rb") as file:
        start = file.read(1 << 24)
    if (pattern := (TABLES | COMPARISON_TABLES).get(path.name)) and re.match(pattern, start):
        return True
    try:
        content = json.loads(start)
        # A comparison has its scores under each group.
        groups = content.get("groups", [content])
        set_scores = [scores for group in groups for scores in group["sets"].values()]
        return bool(set_scores) and all(scores.keys() >= SIGNATURE_KEYS for scores in set_scores)
    except (ValueError, AttributeError, KeyError, TypeError):
        return False


def check_targets(json_file: Path | None, out: Path | None, names: list[str], inputs: list[Path]) -> None:
    """Refuses to write over anything but earlier scores, or among the images."""
    if json_file:
        refuse_replacing([json_file], inputs, _is_earlier_result, "--json")
    if out:
        if out.resolve() in {
            folder.resolve()
            for folder in {path.parent for path in inputs if path.suffix.lower() in IMAGE_SUFFIXES}
        }:
            raise UserError(
                f"the report's pictures would be mixed with the images in {out}; choose another --out"
            )
        sheets = [worst_sheet_name(number, name) for number, name in enumerate(names, 1)]
        check_folder(out, ["results.json", *TABLES, "curves.png", *sheets], inputs)


def check_folder(out: Path, names: list[str], inputs: list[Path]) -> None:
    require_folder(out)
    refuse_replacing([out / name for name in names], inputs, _is_earlier_result, "--out")


def _table(results: list[Result]) -> list[list[str]]:
    def cells(scores: dict[str, float]) -> list[str]:
        return [f"{scores[key]:.3f}" if key in scores else "" for key in KEYS]

    rows = [["Set", "Images", *(HEADINGS[key] for key in KEYS)]]
    for result in results:
        rows.append([result.name, str(len(result.records)), *cells(result.scores)])
        papers = published(result.name, len(result.records))
        rows += [[f"  {label}", "", *cells(scores)] for label, scores in papers.items()]
    return rows


def show(results: list[Result]) -> None:
    print(plain(_table(results)))
    print("adp is the adaptive threshold, and wF the weighted F")


def origin(weights: WeightsFile, inference: Inference) -> dict[str, Any]:
    """What a model's scores depend on, besides the test sets."""
    return {"weights": weights._asdict(), "precision": inference.precision, "flip": inference.flip}


def write_scores(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_json(results: list[Result], origin: dict[str, Any], path: Path) -> None:
    """Every set is under "sets". A single set's scores are at the top level too."""
    sets = {
        one.name: {
            "images": len(one.records),
            "blank_masks": sum(case.blank for case in one.cases),
            **one.scores,
            "papers": published(one.name, len(one.records)),
        }
        for one in results
    }
    write_scores(path, {**(results[0].scores if len(results) == 1 else {}), "sets": sets, **origin})


def _write_csv(path: Path, rows: list[list[object]]) -> None:
    def as_text(cell: object) -> object:
        """A spreadsheet would run a name that starts like a formula."""
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(cell)) if isinstance(cell, str) else cell

    text = io.StringIO()
    csv.writer(text).writerows([as_text(cell) for cell in row] for row in rows)
    write_text(path, text.getvalue())


def write_all(results: list[Result], origin: dict[str, Any], out: Path) -> None:
    write_json(results, origin, out / "results.json")
    write_text(out / "results.md", markdown(_table(results)))
    write_text(out / "results.tex", latex(_table(results)))
    totals: list[list[object]] = [[one.name, len(one.records), *one.scores.values()] for one in results]
    _write_csv(out / "results.csv", [["set", "images", *KEYS], *totals])
    each: list[list[object]] = [
        [one.name, case.pair.image.stem, *summarize([record]).values()]
        for one in results
        for case, record in zip(one.cases, one.records, strict=True)
    ]
    _write_csv(out / "per_image.csv", [["set", "image", *KEYS], *each])
