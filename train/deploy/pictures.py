"""`owinca visualize`: the inside of a model for one photo, as the papers draw it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from owinca_kernels.nn import OWinCA
from owinca_kernels.window.geometry import axis
from owinca_kernels.window.reference import attention_weights
from owinca_models import Detector, OWinCANet, load
from owinca_train.deploy.outputs import TINT, is_figure, refuse_replacing
from owinca_train.errors import UserError
from owinca_train.images import mask_from_logits, read_image, resize
from owinca_train.normalization import normalize
from owinca_train.sheets import Panel, save_figure, sheet

STAGES = ("N1, the prediction", "N2", "N3", "N4", "P5")
DRAWN_KEYS = 16  # along a side; a non-local window would need a sub-map for every pixel of its guide


class Enhancement(NamedTuple):
    """One call of an OWinCA. The maps are [C, H, W]."""

    module: OWinCA
    guide: int
    level: int
    low: Tensor
    high: Tensor
    enhanced: Tensor


def visualize(
    weights: str, image: Path, out: Path, at: tuple[int, int] | None, photo_range: float | None
) -> Iterator[Path]:
    photo = read_image(image, photo_range)
    height, width = photo.shape[:2]
    if at and not (0 <= at[0] < width and 0 <= at[1] < height):
        raise UserError(f"--at {at[0]} {at[1]} lies outside {image}, which is {width} × {height}")
    point = ((at[1] + 0.5) / height, (at[0] + 0.5) / width) if at else None
    drawn = {
        out / f"{image.stem}_{name}.png": one for name, one in figures(load(weights), photo, point).items()
    }
    refuse_replacing(drawn, [image, Path(weights)], is_figure, "--out")
    for path, figure in drawn.items():
        save_figure(figure, path)
        yield path


@torch.no_grad()
def figures(
    model: Detector, photo: np.ndarray, point: tuple[float, float] | None = None
) -> dict[str, Figure]:
    """`point` is a place in the photo, as fractions of its height and width."""
    shown = resize(photo, model.config.size)
    maps, enhancements = trace(model, normalize(torch.from_numpy(shown))[None])
    masks = [mask_from_logits(logits, shown.shape) for logits in maps]
    if not enhancements:
        others = ["prediction", *(f"output {number}" for number in range(2, len(masks) + 1))]
        stages = list(zip(STAGES if len(masks) == len(STAGES) else others, masks, strict=True))
        return {"stages": sheet([[("photo", shown), *reversed(stages)]])}
    if point is None:
        row, column = np.unravel_index(maps[0].argmax(), maps[0].shape)
        point = (float(row + 0.5) / shown.shape[0], float(column + 0.5) / shown.shape[1])
    return {
        "features": _features(enhancements, shown, masks[0]),
        "attention": _attention(min(enhancements, key=lambda one: one.level), shown, point),
    }


def trace(model: Any, images: Tensor) -> tuple[list[np.ndarray], list[Enhancement]]:
    """The first image's logits, finest first, and what each OWinCA took and gave."""
    calls: list[list[Tensor]] = []
    hooks = [
        module.register_forward_hook(
            lambda _, inputs, output: calls.append([x[0].clone() for x in (*inputs, output)])
        )
        for module in (model.attention if isinstance(model, OWinCANet) else ())
    ]
    try:
        maps = [logits[0, 0].numpy() for logits in model(images, aux=True)]
    finally:
        for hook in hooks:
            hook.remove()
    return maps, [
        Enhancement(model.attention[i], *model.config.guidance[i], *call) for i, call in enumerate(calls)
    ]


def _heat(features: Tensor) -> np.ndarray:
    return features.mean(0).numpy()


def _features(enhancements: list[Enhancement], photo: np.ndarray, mask: np.ndarray) -> Figure:
    first = enhancements[0]
    before: list[Panel] = [(f"F{one.level}", _heat(one.low)) for one in enhancements]
    after: list[Panel] = [
        (f"E{one.level}, guided by level {one.guide}", _heat(one.enhanced)) for one in enhancements
    ]
    rows = [
        [("photo", photo), *before, (f"F{first.guide}", _heat(first.high))],
        [("prediction", mask), *after],
    ]
    return sheet(rows, "Features before and after OWinCA, as means over the channels")


def window_at(one: Enhancement, point: tuple[float, float]) -> list[tuple[int, int]]:
    """The guide's rows and columns in the window whose centre is nearest to `point`."""

    def nearest(size: int, fraction: float) -> tuple[int, int]:
        along, place = axis(size, one.module.window, one.module.partition), fraction * size
        spans = [span for span in map(along.span, range(along.windows)) if span[0] <= place < span[1]]
        return min(spans, key=lambda span: abs(sum(span) / 2 - place))

    return [nearest(size, fraction) for size, fraction in zip(one.high.shape[1:], point, strict=True)]


def _crop(features: Tensor, spans: list[tuple[int, int]], scale: int) -> Tensor:
    (top, bottom), (left, right) = spans
    return features[:, top * scale : bottom * scale, left * scale : right * scale]


def window_weights(one: Enhancement, spans: list[tuple[int, int]]) -> Tensor:
    """Attention averaged over the heads, as [key row, key column, query row, query column]."""
    low, high = _crop(one.low, spans, one.low.shape[1] // one.high.shape[1]), _crop(one.high, spans, 1)
    q, k, _ = one.module.project(low.flatten(1).T[None], high.flatten(1).T[None])
    weights = torch.cat(
        [attention_weights(part, k, one.module.heads)[0].mean(0) for part in q.split(1024, 1)]
    )
    return weights.T.reshape(*high.shape[1:], *low.shape[1:])


def _attention(one: Enhancement, photo: np.ndarray, point: tuple[float, float]) -> Figure:
    spans = window_at(one, point)
    weights = window_weights(one, spans)
    step = -(-max(weights.shape[:2]) // DRAWN_KEYS)
    gaps = torch.nn.functional.pad(weights[::step, ::step], (0, 1, 0, 1), value=torch.nan)
    mosaic = gaps.transpose(1, 2).flatten(2).flatten(0, 1)[:-1, :-1].numpy()
    stride = len(photo) // one.high.shape[1]
    (top, bottom), (left, right) = ((start * stride, stop * stride - 1) for start, stop in spans)
    marked = cv2.rectangle(photo.copy(), (left, top), (right, bottom), TINT, max(1, len(photo) // 128))
    scale = one.low.shape[1] // one.high.shape[1]
    rows: list[list[Panel]] = [
        [("the window", marked), (f"its keys, at level {one.guide}", _heat(_crop(one.high, spans, 1)))],
        [
            (f"its queries, at level {one.level}", _heat(_crop(one.low, spans, scale))),
            ("one map for each key: the weight that every query gives it", mosaic),
        ],
    ]
    return sheet(rows, "Attention in one window, as a mean over the heads", inches=5)
