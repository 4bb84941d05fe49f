"""From photos to masks."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from owinca_kernels import autotune
from owinca_kernels.tuning.report import Report
from owinca_models import Detector, GraphedModel, load
from owinca_models import graphs as replay
from owinca_train.decoding import check_pixels
from owinca_train.errors import UserError
from owinca_train.images import mask_from_logits, read_image, resize, to_rgb
from owinca_train.normalization import normalize
from owinca_train.precision import DTYPES
from owinca_train.streams import IO_THREADS, map_ahead
from owinca_train.tuning import create_progress, should_autotune

Photo = str | Path | np.ndarray | Image.Image


class Predictor:
    """`Predictor(weights)(photo)` is the object's probability as uint8 [H, W], at the photo's own size.

    `weights` is whatever `owinca_models.load` takes, or a model, which is put in eval mode on `device`.
    On a GPU its kernels are autotuned at the first call, and it is replayed as a CUDA graph unless `graphs`
    is False. `photo_range` is the value of white in photos of more than 8 bits.
    """

    def __init__(
        self,
        weights: str | Path | Detector,
        *,
        device: str = "auto",
        precision: str = "fp32",
        flip: bool = False,
        batch_size: int | None = None,
        graphs: bool = True,
        photo_range: float | None = None,
    ) -> None:
        if precision not in DTYPES:
            raise UserError(f"precision must be one of {', '.join(DTYPES)}, got {precision!r}")
        if batch_size is not None and batch_size < 1:
            raise UserError(f"the batch size must be at least 1, got {batch_size}")
        self.device, self.dtype, self.flip = usable_device(device), DTYPES[precision], flip
        self.photo_range = photo_range
        self.batch_size = batch_size or (2 if self.device.type == "cpu" else 8)
        model = load(weights) if isinstance(weights, (str, os.PathLike)) else weights
        self.model = model.eval().to(self.device, torch.float32)
        self.model.set_channels_last_weights()
        self.size = self.model.config.size
        self._replays = graphs and replay.can_capture(self.device)
        self._forward = GraphedModel(self.model) if self._replays else self.model
        self._tuned_batch_sizes: set[int] = set()

    def autotune(self, batch_size: int, *, shown: bool = True, synchronize_ranks: bool = False) -> Report:
        """Run `owinca_kernels.autotune` on the pass that `logits` makes for `batch_size` images."""
        images = torch.zeros(batch_size, *self.model.config.shape, 3, dtype=torch.uint8, device=self.device)
        self._tuned_batch_sizes.add(batch_size)
        with self._autocast(), replay.timed_convolutions() if self._replays else nullcontext():
            return autotune(
                self.model.eval(),
                normalize(images),
                progress=create_progress(shown),
                synchronize_ranks=synchronize_ranks,
            )

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def __call__(self, photo: Photo) -> np.ndarray:
        """`photo` is a path, a PIL image, or a uint8 array that is RGB, RGBA or grey."""
        image = _as_rgb(photo, self.photo_range)
        return mask_from_logits(self.logits([resize(image, self.size)])[0], image.shape)

    def masks(self, photos: Iterable[Photo]) -> Iterator[np.ndarray]:
        """The mask of each photo in turn, computed in batches."""
        for _, shape, logits in self.stream(photos, lambda photo: _as_rgb(photo, self.photo_range)):
            yield mask_from_logits(logits, shape)

    def stream[Item](
        self, items: Iterable[Item], read: Callable[[Item], np.ndarray | None]
    ) -> Iterator[tuple[Item, tuple[int, ...], np.ndarray]]:
        """Each item with its photo's shape and its logits. Threads read ahead; None from `read` skips one."""

        def prepare(item: Item) -> tuple[Item, tuple[int, ...], np.ndarray] | None:
            image = read(item)
            return None if image is None else (item, image.shape, resize(image, self.size))

        with ThreadPoolExecutor(IO_THREADS) as pool:
            prepared = filter(None, map_ahead(pool, prepare, items, self.batch_size + IO_THREADS))
            while batch := list(islice(prepared, self.batch_size)):
                taken, shapes, images = zip(*batch, strict=True)
                if self._replays:  # filling a short batch costs less than capturing a graph for it
                    images += images[-1:] * (self.batch_size - len(images))
                yield from zip(taken, shapes, self.logits(images)[: len(taken)], strict=True)

    @torch.inference_mode()
    def logits(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """uint8 RGB images at the model's size -> float32 [B, H, W]."""
        if self.model.training:  # it is being trained between calls
            self.model.eval()
        batch = normalize(torch.from_numpy(np.stack(list(images))).to(self.device))
        # Each batch size has its own graph. Without graphs, a short last batch is not worth measuring.
        is_tuned = len(batch) in self._tuned_batch_sizes if self._replays else bool(self._tuned_batch_sizes)
        if not is_tuned and should_autotune(self.device):
            self.autotune(len(batch), shown=False)
        with self._autocast():
            logits = self._forward(batch).float()
            if self.flip:
                logits = (logits + self._forward(batch.flip(3)).float().flip(3)) / 2
        found = logits[:, 0].cpu().numpy()
        if not np.isfinite(found).all():
            cure = "the weights are damaged" if self.dtype == torch.float32 else "use the precision fp32"
            raise UserError(f"the model's output is not finite: {cure}")
        return found


def usable_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"the device {name!r} cannot be used ({str(error).splitlines()[0]})") from error


def _as_rgb(photo: Photo, photo_range: float | None) -> np.ndarray:
    if isinstance(photo, (str, os.PathLike)):
        return read_image(photo, photo_range)
    if isinstance(photo, np.ndarray):
        if (
            photo.dtype != np.uint8
            or not photo.size
            or photo.ndim < 2
            or photo.shape[2:] not in ((), (3,), (4,))
        ):
            raise UserError(
                f"a photo must be uint8 [H, W, 3] (RGB), [H, W, 4] or [H, W],"
                f" got {photo.dtype} {list(photo.shape)}"
            )
        photo = Image.fromarray(photo)
    if not isinstance(photo, Image.Image):
        raise TypeError(f"a photo must be a path, a NumPy array or a PIL image, got {type(photo).__name__}")
    check_pixels("the photo", *photo.size)
    return to_rgb(photo, photo_range)
