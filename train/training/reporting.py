"""What a run shows: lines of text, TensorBoard curves, and a picture of sample predictions."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from owinca_train.data.pairs import Pair
from owinca_train.images import mask_from_logits, resize
from owinca_train.predictor import Predictor
from owinca_train.sheets import Panel, sheet

SAMPLES = 6
THUMBNAIL = 256
HEADLINE = {"s_measure": "S", "weighted_f": "weighted F", "mean_e": "mean E", "iou": "IoU", "mae": "MAE"}


def headline(scores: dict[str, float], *also: str) -> str:
    return "  ".join(
        f"{HEADLINE.get(key, key)} {scores[key]:.3f}" for key in dict.fromkeys([*HEADLINE, *also])
    )


class Samples(NamedTuple):
    title: str
    logits: dict[Pair, np.ndarray]


def predict_samples(predictor: Predictor, pairs: Sequence[Pair], title: str) -> Samples:
    """For pairs from all through the list."""
    chosen = pairs[:: max(1, len(pairs) // SAMPLES)][:SAMPLES]
    predicted = predictor.stream(chosen, Pair.read_image)
    return Samples(title, {pair: logits for pair, _, logits in predicted})


def draw_samples(samples: Samples) -> Figure:
    """Rows of image, truth and prediction."""
    columns: list[list[Panel]] = []
    for pair, logits in samples.logits.items():
        image = pair.read_image()
        height, width = np.ceil(np.array(image.shape[:2]) * THUMBNAIL / max(image.shape[:2])).astype(int)
        photo, truth = (resize(array, (height, width)) for array in (image, pair.read_mask()))
        columns.append(
            [("image", photo), ("truth", truth), ("prediction", mask_from_logits(logits, truth.shape))]
        )
    return sheet(list(zip(*columns, strict=True)), samples.title, inches=max(1.3, 5 / len(columns)))


@contextmanager
def tensorboard(folder: Path, step: int) -> Iterator[SummaryWriter]:
    """What a killed run logged after `step` is hidden, since those steps are run again."""
    report = threading.excepthook

    def quiet_on_full_disk(failure: threading.ExceptHookArgs) -> None:
        # The writer raises its thread's error again in ours, where it becomes a message.
        if not isinstance(failure.exc_value, OSError):
            report(failure)

    threading.excepthook = quiet_on_full_disk
    try:
        with SummaryWriter(folder, purge_step=step + 1, flush_secs=20) as writer:
            yield writer
    finally:
        threading.excepthook = report
