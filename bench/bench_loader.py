"""Images a second that the training loader delivers under each recipe, from files and from its cache.

python bench/bench_loader.py [--data DIR] [--size 512] [--threads 1]
"""

import argparse
import itertools
import os
import platform
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import PIL
import torch
from PIL import Image

from owinca_train.allocator import keep_freed_memory
from owinca_train.data.cache import Cache
from owinca_train.data.loader import Loader
from owinca_train.data.splits import Sources, make_splits
from owinca_train.data.synthetic import make_scene
from owinca_train.training.recipes import PAPERS, PRESETS

BATCH, STEPS, ROUNDS = 8, 25, 5
BUDGET = 5e9
RECIPES = {
    "fsel": PAPERS["fsel"],
    "fsel --preset authors": PAPERS["fsel"].updated(PRESETS["authors"]["fsel"]),
    "owincanet": PAPERS["owincanet"],
}


def write_photos(folder: Path, width: int, height: int, count: int = 32) -> None:
    """Noisy JPEGs, which are as slow to decode as photographs."""
    rng = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (folder / kind).mkdir()
    for index in range(count):
        image, mask = (cv2.resize(array, (width, height)) for array in make_scene(rng))
        image = (image + rng.normal(0, 8, image.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(image).save(folder / "images" / f"{index}.jpg", quality=85)
        Image.fromarray((mask > 127) * np.uint8(255)).save(folder / "masks" / f"{index}.png")


def measure(folder: Path, size: int, threads: int) -> None:
    pairs = make_splits(Sources([folder]), Sources(), 0, threads, shown=False).train
    print(f"{len(pairs)} pairs to {size} px on {threads} thread(s), median (min to max) of {ROUNDS} rounds")
    print(f"{'recipe':<24}{'images/s from files':<28}{'images/s from the cache':<28}MB cached for each pair")
    for name, config in RECIPES.items():
        spreads = []
        for budget in (0, BUDGET):
            cache = Cache(pairs, size, config.augmentation.crop, budget)
            for index in range(len(cache) if budget else 0):  # as the first epoch does
                cache[index]
            loader = Loader(cache, config.augmentation, BATCH, [range(BATCH)], seed=0, threads=threads)
            steps, rates = loader.steps(0, 10**6), []
            for _ in range(ROUNDS):
                started = time.perf_counter()
                count = BATCH * sum(1 for _ in itertools.islice(steps, STEPS if budget else STEPS // 5))
                rates.append(count / (time.perf_counter() - started))
            steps.close()
            spreads.append(f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})")
        print(f"{name:<24}{spreads[0]:<28}{spreads[1]:<28}{(BUDGET - cache.room) / len(pairs) / 1e6:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a data set; without one, generated JPEGs")
    parser.add_argument("--photo", type=int, nargs=2, default=(1000, 750), help="their width and height")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    keep_freed_memory()  # as the training command does
    cv2.setNumThreads(1)  # so that a thread is a core
    torch.set_num_threads(1)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    print(f"{platform.platform()}, OpenCV {cv2.__version__}, Pillow {PIL.__version__}")
    with tempfile.TemporaryDirectory() as generated:
        if args.data is None:
            write_photos(Path(generated), *args.photo)
        measure(args.data or Path(generated), args.size, args.threads)


if __name__ == "__main__":
    main()
