"""`owinca predict`: decoding, the model and encoding run at the same time, a few images apart."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import numpy as np

from owinca_train.deploy.outputs import SHOW_PHOTO, photo_with_profile, render, write_png
from owinca_train.deploy.planning import Job, Plan
from owinca_train.errors import UserError, listing
from owinca_train.images import mask_from_logits, read_image
from owinca_train.streams import IO_THREADS, map_ahead, prefetch, track

if TYPE_CHECKING:
    from owinca_train.predictor import Predictor


def predict(predictor: "Predictor", plan: Plan, threshold: float) -> None:
    """Does every job that it can, and then raises if any input was unreadable."""
    failures = list(plan.failures)

    def fail(error: UserError) -> None:
        failures.append(str(error))
        print(f"warning: {error}", file=sys.stderr)

    done = _predict_images(predictor, plan.images, threshold, fail)
    for job in plan.videos:
        try:
            _predict_video(predictor, job, threshold)
            done += 1
        except UserError as error:
            fail(error)
    print(f"wrote the results for {done} of {len(plan.images) + len(plan.videos)} inputs")
    if failures:
        raise UserError(f"{len(failures)} could not be read:{listing(failures)}")


def _predict_images(
    predictor: "Predictor", jobs: list[Job], threshold: float, fail: Callable[[UserError], None]
) -> int:
    def read(job: Job) -> np.ndarray | None:
        try:
            return read_image(job.source, predictor.photo_range)
        except UserError as error:
            fail(error)
            return None

    def write(result: tuple[Job, tuple[int, ...], np.ndarray]) -> None:
        job, shape, logits = result
        mask = mask_from_logits(logits, shape)
        # Decoding again costs less than keeping every photo that is under way at its full size.
        photo, profile = None, None
        if job.outputs.keys() - {"mask"}:
            photo, profile = photo_with_profile(job.source, predictor.photo_range)
        for kind, picture in render(job.outputs, mask, photo, threshold):
            write_png(job.outputs[kind], picture, profile if kind in SHOW_PHOTO else None)

    with ThreadPoolExecutor(IO_THREADS) as pool:
        written = map_ahead(pool, write, predictor.stream(jobs, read), predictor.batch_size + IO_THREADS)
        return sum(1 for _ in track(written, len(jobs), "Predicting"))


def _predict_video(predictor: "Predictor", job: Job, threshold: float) -> None:
    try:  # images must not need PyAV, which GPU images often lack
        from owinca_train.deploy.video import Frame, Video, writing
    except ModuleNotFoundError as error:
        raise UserError(f"{job.source} is a video, which needs PyAV: pip install av ({error})") from error
    with ExitStack() as stack:
        video = stack.enter_context(closing(Video(job.source)))
        writers = {kind: stack.enter_context(writing(path, video)) for kind, path in job.outputs.items()}
        decoder, encoder = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))

        def write(result: tuple[Frame, tuple[int, ...], np.ndarray]) -> None:
            frame, shape, logits = result
            mask = mask_from_logits(logits, shape)
            for kind, picture in render(writers, mask, frame.pixels, threshold):
                writers[kind](frame._replace(pixels=picture))

        frames = prefetch(decoder, video.frames(), predictor.batch_size)
        predicted = predictor.stream(frames, lambda frame: frame.pixels)
        written = map_ahead(encoder, write, predicted, predictor.batch_size)
        if not sum(1 for _ in track(written, video.estimated_length, job.source.name)):
            raise UserError(f"{job.source} has no frame that can be decoded; replace or remove it")
    if video.fault:
        raise UserError(f"{job.source} {video.fault}; the frames that could be read were written")
