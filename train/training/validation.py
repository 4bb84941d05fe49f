"""Scores a model by the same steps as `owinca eval`, with each image on exactly one process."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import numpy as np

from owinca_train.data.pairs import Pair
from owinca_train.images import mask_from_logits
from owinca_train.masks.files import VOID
from owinca_train.metrics import Record, score_image, summarize
from owinca_train.predictor import Predictor
from owinca_train.progress import progress
from owinca_train.streams import map_ahead
from owinca_train.training.team import Team


def _score(predicted: tuple[Pair, tuple[int, ...], np.ndarray]) -> Record:
    pair, _, logits = predicted
    mask = pair.read_mask()
    return score_image(mask_from_logits(logits, mask.shape), mask, mask == VOID)


def validate(
    predictor: Predictor, pairs: Sequence[Pair], team: Team, threads: int
) -> dict[str, float] | None:
    """The scores and the count of images, or None if a signal cut it short."""
    share = pairs[team.rank :: team.size]

    def score_share() -> list[Record]:
        records = []
        predicted = predictor.stream(takewhile(lambda _: not team.signal, share), Pair.read_image)
        with (
            ThreadPoolExecutor(threads) as pool,
            progress(len(pairs), "Scoring", shown=team.is_main) as advance,
        ):
            for record in map_ahead(pool, _score, predicted, threads):
                records.append(record)
                advance(min(team.size, len(pairs) - (len(records) - 1) * team.size))
        return records

    records = [record for part in team.on_each(score_share) for record in part]
    return summarize(records) | {"images": len(records)} if len(records) == len(pairs) else None
