"""Precision-recall and F-measure curves, and a sheet of each set's worst cases."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from owinca_train.images import resize
from owinca_train.metrics import mean_curve
from owinca_train.scoring.evaluate import Result, Scored
from owinca_train.scoring.report import worst_sheet_name
from owinca_train.scoring.tables import printable
from owinca_train.sheets import Panel, save_figure, sheet

CAPTION_LENGTH = 30


def curves(results: list[Result]) -> Figure:
    figure = Figure((10, 4.5), dpi=150, layout="constrained")
    left, right = figure.subplots(1, 2)
    for result in results:
        left.plot(mean_curve(result.records, "recall"), mean_curve(result.records, "precision"))
        right.plot(np.arange(255, -1, -1), mean_curve(result.records, "f"))
    left.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1))
    right.set(xlabel="Threshold", ylabel="F-measure", xlim=(0, 255), ylim=(0, 1))
    for axes in (left, right):
        axes.grid(alpha=0.3)
    for label in left.legend(left.lines, [printable(result.name) for result in results]).get_texts():
        label.set_parse_math(False)
    return figure


def _column(scored: Scored) -> list[Panel]:
    case, record, prediction, _ = scored
    name, size = printable(case.pair.image.stem)[-CAPTION_LENGTH:], (len(prediction), prediction.shape[1])
    photo = [(name, resize(case.pair.read_image(), size))] if case.has_photo else []
    scores = f"prediction: S {record.values['s_measure']:.3f}, MAE {record.values['mae']:.3f}"
    return [*photo, ("mask" if photo else name, resize(case.pair.read_mask(), size)), (scores, prediction)]


def draw_all(results: list[Result], out: Path) -> None:
    save_figure(curves(results), out / "curves.png")
    for number, result in enumerate(results, 1):
        rows = list(zip(*map(_column, result.worst), strict=True))
        figure = sheet(rows, f"{printable(result.name)}: lowest S-measure")
        save_figure(figure, out / worst_sheet_name(number, result.name))
