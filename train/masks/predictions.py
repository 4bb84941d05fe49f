"""How a folder of predictions is read: as probabilities on one scale, or as labels, like masks."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from owinca_train.errors import UserError
from owinca_train.images import OVERSHOOT, evident_white, to_bytes
from owinca_train.masks.choice import Choice, within
from owinca_train.masks.files import MAX_LABEL, OBJECT, Rule, brightness, read_stored
from owinca_train.masks.meaning import Meaning, all_tones, decide
from owinca_train.masks.survey import WHITES, Survey

Reader = Callable[[Path], np.ndarray]  # gives uint8 [H, W]


def _read_levels(path: Path, white: float) -> np.ndarray:
    levels = brightness(read_stored(path).pixels)
    return levels if levels.dtype == np.uint8 and white == 255 else to_bytes(levels, white)


def _read_labels(path: Path, rule: Rule) -> np.ndarray:
    return (rule(path) == OBJECT) * np.uint8(255)


def as_probabilities(files: Sequence[Survey]) -> tuple[list[Reader], str]:
    """Files of one type share a range, so that a faint one stays faint."""
    if coloured := [file for file in files if file.many_hues or (file.like_photo and file.tinted)]:
        raise UserError(f"{coloured[0].path} is in colour, so it is no predicted mask; check the folder")
    whites = {}
    for dtype in {file.dtype for file in files}:
        alike = [file for file in files if file.dtype == dtype]
        lowest, highest = min(alike, key=lambda f: f.values[0]), max(alike, key=lambda f: f.peak)
        white = evident_white(highest.peak, highest.floating)
        if white is None or lowest.values[0] < -OVERSHOOT * white:
            raise UserError(
                f"the predictions in {highest.path.parent} run from {min(lowest.tones):g} to"
                f" {highest.peak:g}; save them as probabilities from 0 to 1, to 255 or to 65535"
            )
        whites[dtype] = white
    ends = " or ".join(map(str, sorted(set(whites.values()))))
    return [partial(_read_levels, white=whites[file.dtype]) for file in files], f"levels from 0 to {ends}"


def _label_meaning(files: Sequence[Survey], truth: Meaning, choice: Choice) -> Meaning | None:
    tones = all_tones(files)
    labels = tones - WHITES - {0}
    if not labels or any(file.soft for file in files):
        return None
    if tones <= truth.tones and any(within(tone, choice.object) for tone in tones):
        return decide(files, choice)
    if any(file.has_colour for file in files):
        return decide(files)
    # Low levels are a faint probability, unless they can be the numbers of classes.
    if tones & WHITES:
        numbered = min(labels) == 1 or (max(labels) <= MAX_LABEL and any(file.outlined for file in files))
    else:
        numbered = truth.tones != {0} and (max(labels) <= MAX_LABEL or not evident_white(max(labels), False))
    if numbered or (truth.has_labels and labels <= truth.tones):
        try:
            return decide(files)
        except UserError:
            return None
    return None


def readers(files: Sequence[Survey], truth: Meaning, choice: Choice) -> tuple[list[Reader], str]:
    """A reader for each file, and what they do in words."""
    if meaning := _label_meaning(files, truth, choice):
        return [partial(_read_labels, rule=rule) for rule in meaning.rules], meaning.description
    return as_probabilities(files)
