"""Tiny data sets and runs for the training tests."""

import json
import os
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from owinca_train.training.command import main
from owinca_train.training.flags import parse
from owinca_train.training.merge import merge

SCRIPTS = Path(__file__).parents[2] / "train"
SHARED = Path(__file__).parents[3] / "shared" / "data"
TINY = "--backbone test_resnet --no-pretrained --size 64 --width 16 --heads 2 --device cpu".split()  # noqa: SIM905


def write_pair(image_path, mask_path, size=(40, 48), mask_size=None):
    """A bright block on dark noise, and its mask. Each path gets a picture of its own."""
    rng = np.random.default_rng(zlib.crc32("/".join(image_path.parts[-3:]).encode()))
    mask = np.zeros(size, np.uint8)
    top, left = (rng.integers(side // 2) for side in size)
    mask[top : top + size[0] // 2, left : left + size[1] // 3] = 255
    image = rng.integers(0, 40, (*size, 3), np.uint8) + mask[..., None] // 255 * np.uint8(200)
    for path, picture in ((image_path, image), (mask_path, mask)):
        path.parent.mkdir(parents=True, exist_ok=True)
        resized = path is mask_path and mask_size
        Image.fromarray(picture).resize(mask_size[::-1] if resized else size[::-1], 0).save(path)


def write_set(root, count, images="images", masks="masks", prefix="p"):
    for index in range(count):
        write_pair(root / images / f"{prefix}{index}.jpg", root / masks / f"{prefix}{index}.png")
    return root


def flags(data, out, *more):
    return [
        *TINY,
        "--data",
        str(data),
        "--out",
        str(out),
        "--epochs",
        "2",
        "--batch-size",
        "4",
        *map(str, more),
    ]


def train(data, out, *more, model="owincanet"):
    main(model, flags(data, out, *more))
    return out


def resolve(model, args):
    return merge(model, parse(model, args))


def script(model):
    return [sys.executable, str(SCRIPTS / f"train_{model}.py")]


def same_threads():
    """An environment in which another process adds numbers in the same order as this one."""
    return os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}


def scores(out):
    return json.loads((out / "scores.json").read_text())


def saved_state(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)


def same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
