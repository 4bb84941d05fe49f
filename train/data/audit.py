"""Reads every pair once before training, so that all of a data set's faults are reported together."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from owinca_train.data.pairs import ImageSet, Pair
from owinca_train.errors import UserError
from owinca_train.masks.choice import Choice
from owinca_train.masks.files import OBJECT, VOID
from owinca_train.masks.meaning import Meaning, decide_each
from owinca_train.masks.survey import Survey, survey
from owinca_train.streams import map_ahead

# Nearer to a square than this, swapped sides cannot be told from a slightly different scaling.
SQUARE_TOLERANCE = math.log(1.05)


class Checked(NamedTuple):
    pair: Pair
    image_digest: bytes
    mask_digest: bytes
    sizes_differ: bool = False
    blank: bool = False
    has_void: bool = False
    all_void: bool = False


def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def is_turned(image: tuple[int, ...], mask: tuple[int, ...]) -> bool:
    """Whether the mask has the image's shape with the width and height swapped, at any scale."""
    if image[0] != image[1] and mask[:2] == (image[1], image[0]):
        return True
    image_aspect, mask_aspect = math.log(image[0] / image[1]), math.log(mask[0] / mask[1])
    return image_aspect * mask_aspect < 0 and min(abs(image_aspect), abs(mask_aspect)) > SQUARE_TOLERANCE


def _check(pair: Pair) -> tuple[Checked, Survey] | list[str]:
    read: list[Any] = []
    problems = []
    for reader, path in ((pair.image_reader, pair.image), (survey, pair.mask)):
        try:
            read.append(reader(path))
        except UserError as error:
            problems.append(str(error))
    if problems:
        return problems
    image, mask = read
    if is_turned(image.shape, mask.shape):
        return [
            f"{pair.image} is {image.shape[1]} × {image.shape[0]} when upright, but {pair.mask} is "
            f"{mask.shape[1]} × {mask.shape[0]}: width and height are swapped; rotate the mask to match"
        ]
    return Checked(pair, digest(pair.image), digest(pair.mask), image.shape[:2] != mask.shape), mask


def audit(
    pairs: Sequence[Pair], problems: list[str], threads: int, advance: Callable[[], None]
) -> list[tuple[Checked, Survey]]:
    """The pairs that can be used. What is wrong with the others is added to `problems`."""
    usable = []
    with ThreadPoolExecutor(threads) as pool:
        for result in map_ahead(pool, _check, pairs, 4 * threads):
            if isinstance(result, tuple):
                usable.append(result)
            else:
                problems += result
            advance()
    return usable


def meanings(sets: Sequence[ImageSet], surveys: Sequence[list[Survey]], choice: Choice) -> list[Meaning]:
    """For each set, its share of the one decision that all splits of its data set have in common."""
    homes: dict[Path, list[Survey]] = defaultdict(list)
    for one, masks in zip(sets, surveys, strict=True):
        homes[one.home] += masks
    decided = dict(zip(homes, decide_each(list(homes.values()), choice), strict=True))
    rules = {home: iter(meaning.rules) for home, meaning in decided.items()}
    return [
        decided[one.home]._replace(rules=[next(rules[one.home]) for _ in masks])
        for one, masks in zip(sets, surveys, strict=True)
    ]


def with_meaning(items: list[tuple[Checked, Survey]], meaning: Meaning) -> list[Checked]:
    settled = []
    for (item, mask), rule in zip(items, meaning.rules, strict=True):
        marks = mask.marks(rule)
        pair = item.pair._replace(mask_reader=rule)
        settled.append(
            item._replace(
                pair=pair, blank=OBJECT not in marks, has_void=VOID in marks, all_void=marks == {VOID}
            )
        )
    return settled
