"""Decides once, from all of a data set's masks, which values are the object and which are void."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from owinca_train.errors import UserError, listing
from owinca_train.images import OVERSHOOT
from owinca_train.masks.choice import COLOUR, Choice, Spans, colour, level, spell, spell_all, within
from owinca_train.masks.files import MAX_LABEL, OBJECT, Rule
from owinca_train.masks.survey import WHITES, Survey, survey

VOC_VOID = colour(224, 224, 192)  # the colour of index 255 in PASCAL VOC's palette
NEAR = 1 / 8  # of the range: a tone this near to black or white is that
GRADES = 4  # this many greys in one mask are degrees of agreement, as in PASCAL-S, and not classes
STRAYS = 0.01  # the share of masks in a set of two tones that may have a grey patch as well


class Meaning(NamedTuple):
    rules: list[Rule]  # for each mask: the one decision, at that file's depth
    description: str
    tones: frozenset[float]

    @property
    def has_labels(self) -> bool:
        return not all(rule.by_brightness for rule in self.rules)


def read_mask(path: str | Path) -> np.ndarray:
    """A mask that is a set by itself."""
    return decide([survey(Path(path))]).rules[0](path)


def decide(masks: Sequence[Survey], choice: Choice | None = None) -> Meaning:
    if photos := [mask.path for mask in masks if mask.like_photo]:
        raise UserError(
            f"{photos[0]} looks like a photo, not a mask: most of it is mid-tones; check the folder"
            + listing(photos[1:])
        )
    if choice and choice.object:
        return _as_chosen(masks, choice)
    return _as_two_tones(masks) or _as_labels(masks)


def decide_each(sets: Sequence[Sequence[Survey]], choice: Choice) -> list[Meaning]:
    """Black-and-white sets can stand beside those whose labels are chosen."""
    about_white = any(within(value, choice.object + (choice.void or ())) for value in (0, 255))
    applies = [about_white or not is_black_and_white(masks) for masks in sets]
    return [
        decide(masks, choice if chosen or not any(applies) else None)
        for masks, chosen in zip(sets, applies, strict=True)
    ]


def is_black_and_white(masks: Sequence[Survey]) -> bool:
    return max(mask.peak for mask in masks) in WHITES and _two_tones(masks) is not None


def all_tones(masks: Iterable[Survey]) -> frozenset[float]:
    return frozenset().union(*(mask.tones for mask in masks))


def are_numbered(labels: frozenset[float]) -> bool:
    """Whether these count classes, unlike greys such as 128, beside which 255 is one more class."""
    return bool(labels) and (
        max(labels) <= MAX_LABEL or (1 in labels and not any(200 < x < 255 for x in labels))
    )


def _whites(masks: Sequence[Survey]) -> list[float]:
    """For each mask, the brightest value among the set's files of its depth."""
    depths = [0 if mask.floating and mask.peak <= 1 + OVERSHOOT else 1 + (mask.peak > 255) for mask in masks]
    peaks: dict[int, float] = {0: 1}
    for depth, mask in zip(depths, masks, strict=True):
        peaks[depth] = 1 if depth == 0 else max(peaks.get(depth, 0), mask.peak)
    return [peaks[depth] for depth in depths]


def _two_tones(masks: Sequence[Survey]) -> tuple[float, list[float], int] | None:
    """Black, each mask's white and the count of masks with greys too; None if there are more tones."""
    whites, tones = _whites(masks), all_tones(masks)
    black, top = min(map(level, tones)), max(whites)
    if len(tones) == 1 and (top in WHITES or (top == black == 1 and masks[0].floating)):
        return 0, whites, 0
    noisy = any(mask.soft for mask in masks) and black >= -OVERSHOOT * top
    if black and not (black < top / 4 and (noisy or (black > 1 and top >= 192))):
        return None
    crisp = all_tones(mask for mask in masks if not mask.soft)
    if max(tones) >= COLOUR and (len(crisp - {0}) > 1 or black):
        return None
    plain = graded = stray = 0
    for mask, white in zip(masks, whites, strict=True):
        if mask.soft and white <= MAX_LABEL and not (mask.floating and white == 1):
            return None
        dark = max(black, 0) + (NEAR * white if mask.soft or black else 0)
        greys = sum(dark < level(tone) < (1 - NEAR) * white for tone in mask.tones - {mask.peak})
        reaches_white = mask.peak >= (1 - NEAR) * white
        if not reaches_white and (greys or (mask.peak > dark and not mask.soft)):
            return None
        numbered = are_numbered(mask.tones - WHITES - {0})
        plain += reaches_white and not greys
        graded += greys >= GRADES and not numbered
        stray += greys > 0 and (greys < GRADES or numbered)
    return (black, whites, graded + stray) if graded <= plain and stray <= STRAYS * plain else None


def _as_two_tones(masks: Sequence[Survey]) -> Meaning | None:
    if not (found := _two_tones(masks)):
        return None
    black, whites, with_greys = found
    # For 0 and 255, this is the field's threshold of 128.
    halves = {white: max(black, 0) + (white - max(black, 0)) * 128 / 255 for white in whites}
    rules = {
        white: Rule(((math.nextafter(half, math.inf), math.inf),), by_brightness=True)
        for white, half in halves.items()
    }
    outlined = [
        mask.frame > halves[white]
        for mask, white in zip(masks, whites, strict=True)
        if min(map(level, mask.tones)) <= halves[white] < mask.peak
    ]
    if outlined and sum(outlined) > 0.9 * len(outlined):
        _refuse(masks, "the bright tone surrounds the dark one, so either may be the object", black)
    description = (
        f"two tones: the object is {spell_all(set(whites) - {0} or {255})}, and the background {spell(black)}"
    )
    if any(mask.soft for mask in masks):
        description += "; soft edges are cut halfway"
    if with_greys:
        description += f"; greys, in {with_greys} of the masks, go to the nearer tone"
    return Meaning([rules[white] for white in whites], description, all_tones(masks))


def _is_exact(mask: Survey) -> bool:
    """Whether each value can be taken as a label. Labels of a few pixels look like noise."""
    small = (
        value == int(value) and (value <= MAX_LABEL or value in WHITES) for value in mask.values.tolist()
    )
    return not mask.soft or (not mask.lossy and all(small))


def _labels(masks: Sequence[Survey]) -> frozenset[float]:
    return frozenset().union(*(mask.values.tolist() if _is_exact(mask) else mask.tones for mask in masks))


def _conventional_void(tones: frozenset[float]) -> frozenset[float]:
    whites = {max(tones)} & WHITES if are_numbered(tones - WHITES - {0}) else set()
    return frozenset(whites | {VOC_VOID} & tones)


def _as_labels(masks: Sequence[Survey]) -> Meaning:
    tones = _labels(masks)
    if max(map(level, tones)) <= MAX_LABEL and (lossy := [m for m in masks if m.lossy and m.peak]):
        raise UserError(
            f"{lossy[0].path} is a JPEG whose brightest value is {lossy[0].peak}, so its object cannot be"
            " told from compression noise; save the masks as PNGs"
        )
    void = _conventional_void(tones)
    labels = tones - void - {0}
    if min(tones) != 0:
        _refuse(masks, "the background is not evident, for the lowest is not 0")
    if not all(map(_is_exact, masks)) or any(label != int(label) for label in labels):
        _refuse(masks, "they are neither two tones nor labels")
    if max((tone for tone in tones if tone < COLOUR), default=0) in WHITES - void:
        _refuse(masks, "white may be the object, one more class, or void")
    with_void = [found for mask in masks if (found := _labels([mask])) & void]
    if 2 * sum(bool(found & labels) for found in with_void) < len(with_void):
        _refuse(
            masks,
            f"{spell_all(void)} may be void, but mostly it stands alone, like an object",
            *labels,
            *void,
        )
    rule = Rule(((1, math.inf),), _each(void))
    return Meaning([rule] * len(masks), _describe(tones, rule), tones)


def _each(values: Iterable[float]) -> Spans:
    return tuple((value, value) for value in sorted(values))


def _as_chosen(masks: Sequence[Survey], choice: Choice) -> Meaning:
    tones = _labels(masks)
    unchosen = frozenset(tone for tone in tones if not within(tone, choice.object))
    conventional = (
        _conventional_void(tones) & unchosen if len(unchosen) > 1 and all(map(_is_exact, masks)) else ()
    )
    exact = Rule(choice.object, _each(conventional) if choice.void is None else choice.void)
    levels = frozenset(map(level, tones))
    whites = _whites(masks)
    widened = {
        white: Rule(_widen(exact.object, levels, white), _widen(choice.void or (), levels, white), True)
        for white in set(whites)
    }
    rules = [exact if _is_exact(m) else widened[white] for m, white in zip(masks, whites, strict=True)]
    if not any(OBJECT in mask.marks(rule) for mask, rule in zip(masks, rules, strict=True)):
        raise UserError(
            f"no mask in {masks[0].path.parent} has a value that --mask-object names; they hold"
            f" {spell_all(tones)}"
        )
    return Meaning(rules, _describe(tones, exact), tones)


def _widen(spans: Spans, tones: frozenset[float], white: float) -> Spans:
    """In a soft mask, a single value stands for all that are nearer to it than to another tone."""
    widened = [span for span in spans if span[0] < span[1]]
    for value in (level(low) for low, high in spans if low == high):
        if 0 < value < NEAR * white and min(tones) == 0:  # a label of the set's crisp masks, and noise here
            continue
        below = max((tone for tone in tones if tone < value - NEAR * white), default=-math.inf)
        above = min((tone for tone in tones if tone > value + NEAR * white), default=math.inf)
        widened.append(((below + value) / 2, (value + above) / 2))
    return tuple(widened)


def _describe(tones: frozenset[float], rule: Rule) -> str:
    void = {tone for tone in tones if within(tone, rule.void)}
    objects = {tone for tone in tones - void if within(tone, rule.object)}
    text = (
        f"labels: the object is {spell_all(objects)}, and the background {spell_all(tones - objects - void)}"
    )
    return text + (f"; {spell_all(void)} is void, and does not count" if void else "")


def _refuse(masks: Sequence[Survey], reason: str, *example: float) -> NoReturn:
    tones = _labels(masks)
    richest = max(masks, key=lambda mask: len(mask.tones))
    raise UserError(
        f"the masks in {richest.path.parent}, such as {richest.path.name}, hold the values"
        f" {spell_all(tones)}, and {reason}. Name the object's values, ranges or colours, as in"
        f" --mask-object {' '.join(map(spell, sorted(example or [max(tones)])))} (--mask-void names any"
        " that do not count)"
    )
