"""Scores test sets on every core, while this process runs the model, if there is one."""

import heapq
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
import psutil

from owinca_train.data.audit import is_turned
from owinca_train.errors import UserError
from owinca_train.images import mask_from_logits, resize
from owinca_train.masks.files import VOID
from owinca_train.metrics import Record, score_image, summarize
from owinca_train.scoring.cases import Case, ScoredSet
from owinca_train.streams import cores, map_ahead, track

if TYPE_CHECKING:
    from owinca_train.predictor import Predictor

WORST_CASES = 8
THUMBNAIL = 256
IMAGES_WORTH_A_PROCESS = 32  # one takes about a second to start
BYTES_A_PIXEL = 40  # while an image is scored

Task = tuple[Case, tuple[int, ...], np.ndarray | None]  # with the photo's shape and the logits, from a model


class Scored(NamedTuple):
    case: Case
    record: Record
    thumbnail: np.ndarray  # of the prediction
    resized: bool


class Result(NamedTuple):
    name: str
    cases: list[Case]
    records: list[Record]
    scores: dict[str, float]
    worst: list[Scored]  # by S-measure, the lowest first


def evaluate(sets: list[ScoredSet], predictor: "Predictor | None", workers: int | None) -> list[Result]:
    workers = workers or default_workers([case.pixels for one in sets for case in one.cases])
    results = []
    with _pool(workers) as pool:
        for name, cases in sets:
            tasks: Iterable[Task] = ((case, (), None) for case in cases)
            if predictor:
                tasks = predictor.stream(cases, lambda case: case.pair.read_image())
            records, resized = [], 0
            worst: list[Scored] = []
            for scored in track(map_ahead(pool, _score, tasks, 4 * workers), len(cases), name):
                records.append(scored.record)
                resized += scored.resized
                worst = heapq.nsmallest(WORST_CASES, [*worst, scored], lambda x: x.record.values["s_measure"])
            if resized:
                print(f"{name}: {resized} of another size than their masks were scored at the mask's size")
            results.append(Result(name, cases, records, summarize(records), worst))
    return results


def default_workers(pixels: list[int]) -> int:
    """As many as pay, and as fit in memory with the largest images."""
    fitting = psutil.virtual_memory().available // (BYTES_A_PIXEL * max(pixels))
    return max(1, min(cores(), 1 + len(pixels) // IMAGES_WORTH_A_PROCESS, fitting))


@contextmanager
def _pool(workers: int) -> Iterator[Executor]:
    spawn = multiprocessing.get_context("spawn")  # a fork would copy the locks of other threads
    try:
        with (
            ProcessPoolExecutor(workers, spawn, _start_worker)
            if workers > 1
            else ThreadPoolExecutor(1) as pool
        ):
            yield pool
    except BrokenExecutor as error:
        raise UserError("a scoring process died, perhaps for lack of memory; try fewer --workers") from error


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A parent that is killed cannot tell its workers, which would wait for a task for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _score(task: Task) -> Scored:
    case, shape, logits = task
    mask = case.pair.read_mask()
    if logits is None:
        assert case.prediction and case.prediction_reader  # noqa: PT018
        prediction = case.prediction_reader(case.prediction)
        shape = prediction.shape
    else:
        prediction = mask_from_logits(logits, mask.shape)
    if is_turned(shape, mask.shape):
        raise UserError(
            f"{case.prediction or case.pair.image} is {shape[1]} × {shape[0]}, and {case.pair.mask} is"
            f" {mask.shape[1]} × {mask.shape[0]}: width and height are swapped; rotate one of them"
        )
    scale = THUMBNAIL / max(mask.shape)
    height, width = (max(round(side * scale), 1) for side in mask.shape)
    record = score_image(prediction, mask, mask == VOID)
    return Scored(case, record, resize(prediction, (height, width)), shape[:2] != mask.shape)
