"""Grids of captioned pictures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from owinca_models.files import replacing

Panel = tuple[str, np.ndarray]


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial)


def sheet(rows: Sequence[Sequence[Panel]], title: str = "", inches: float = 2.4) -> Figure:
    """uint8 pictures are shown as they are, and float maps as heat over their own range."""
    columns = max(map(len, rows))
    figure = Figure((columns * inches, len(rows) * (inches + 0.3) + 0.3), dpi=110, layout="constrained")
    figure.suptitle(title, parse_math=False)
    for row, panels in enumerate(rows):
        for column, (caption, picture) in enumerate(panels):
            axes = figure.add_subplot(len(rows), columns, row * columns + column + 1)
            if picture.dtype == np.uint8:
                axes.imshow(picture, cmap="gray", vmin=0, vmax=255)
            else:
                axes.imshow(picture, cmap="viridis")
            axes.set_title(caption, fontsize=9, parse_math=False)
            axes.set(xticks=[], yticks=[])
    return figure
