"""Settles how each set's masks and predictions are read, from all of its files, and says so."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from owinca_train.data.audit import meanings
from owinca_train.data.pairs import Pair, refuse
from owinca_train.deploy.outputs import is_ours
from owinca_train.errors import UserError
from owinca_train.images import read_image
from owinca_train.masks import predictions
from owinca_train.masks.choice import Choice
from owinca_train.masks.files import OBJECT, VOID
from owinca_train.masks.meaning import Meaning, is_black_and_white
from owinca_train.masks.survey import Survey, survey
from owinca_train.scoring.sets import MatchedSet
from owinca_train.streams import IO_THREADS, map_ahead, track


class Case(NamedTuple):
    pair: Pair
    pixels: int
    blank: bool
    prediction: Path | None = None
    prediction_reader: predictions.Reader | None = None

    @property
    def has_photo(self) -> bool:
        return self.pair.image != self.pair.mask


class ScoredSet(NamedTuple):
    name: str
    cases: list[Case]


def _survey_all(paths: Sequence[Path]) -> list[Survey]:
    problems: list[str] = []

    def attempt(path: Path) -> Survey | None:
        try:
            return survey(path)
        except UserError as error:
            problems.append(str(error))
            return None

    with ThreadPoolExecutor(IO_THREADS) as pool:
        found = list(track(map_ahead(pool, attempt, paths, IO_THREADS), len(paths), "Checking the files"))
    refuse(sorted(problems))
    return [one for one in found if one]


def settle(
    sets: list[MatchedSet], choice: Choice, trained_with: Choice, photo_range: float | None
) -> list[ScoredSet]:
    """With no `choice`, labels mean what they did when the weights were trained."""
    surveys = [_survey_all([pair.mask for pair in one.found.pairs]) for one in sets]
    if not choice.object and not all(map(is_black_and_white, surveys)):
        choice = trained_with
    decided = meanings([one.found for one in sets], surveys, choice)
    return [_settle(*parts, choice, photo_range) for parts in zip(sets, surveys, decided, strict=True)]


def _settle(
    one: MatchedSet, masks: list[Survey], meaning: Meaning, choice: Choice, photo_range: float | None
) -> ScoredSet:
    photo_reader = partial(read_image, photo_range=photo_range)
    marks = [mask.marks(rule) for mask, rule in zip(masks, meaning.rules, strict=True)]
    cases = [
        Case(
            Pair(pair.image, pair.mask, photo_reader, rule),
            mask.shape[0] * mask.shape[1],
            OBJECT not in found,
        )
        for pair, mask, rule, found in zip(one.found.pairs, masks, meaning.rules, marks, strict=True)
    ]
    notes = [f"masks: {meaning.description}"]
    if one.predictions:
        files = _survey_all(one.predictions)
        ours = all(map(is_ours, one.predictions))
        readers, how = (
            predictions.as_probabilities(files) if ours else predictions.readers(files, meaning, choice)
        )
        notes.append(f"predictions: {how}")
        cases = [
            case._replace(prediction=path, prediction_reader=reader)
            for case, path, reader in zip(cases, one.predictions, readers, strict=True)
        ]
    cases = [case for case, found in zip(cases, marks, strict=True) if found != {VOID}]
    if blank := sum(case.blank for case in cases):
        notes.append(f"blank masks, scored as images with no object: {blank}")
    left_out = one.found.left_out | {"masks that are all void": len(masks) - len(cases)}
    notes += [f"left out {number} {why}" for why, number in left_out.items() if number]
    print(f"{one.found.name}: {len(cases)} images", *notes, sep="\n  ")
    if not cases:
        raise UserError(f"every mask of {one.found.name} is all void; check --mask-void")
    return ScoredSet(one.found.name, cases)
