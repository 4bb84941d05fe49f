"""The folders, photos and masks as a run with a checkpoint of format version 1 saw them.

Such a run goes on with the data that it had, so this file must not follow changes elsewhere.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from owinca_train.data.audit import Checked, digest
from owinca_train.data.pairs import images_by_stem, pair_folders, visible
from owinca_train.data.splits import Sources, Splits, divide
from owinca_train.decoding import opened, upright
from owinca_train.errors import UserError
from owinca_train.images import on_white
from owinca_train.masks.files import brightness

IMAGE_FOLDER = re.compile(r"(?:(.*)-)?(?:images?|imgs?|im)", re.IGNORECASE)
MASK_FOLDER = re.compile(r"(?:(.*)-)?(?:masks?|gts?|gt_object)", re.IGNORECASE)
SPLIT_FOLDER = re.compile(
    r"(?P<owner>.*[-_ ])?"
    r"(?:(?P<train>tr|train|training|trainval)|(?P<val>val|valid|validation)|(?P<test>te|test|testing))"
    r"[-_ ]?(?:dataset|data|set)?",
    re.IGNORECASE,
)


class _Place(NamedTuple):
    name: str
    images: Path
    masks: Path
    split: str | None


def make_splits(train: Sources, val: Sources, val_fraction: float) -> Splits:
    if val_fraction and not (val.folders or val.explicit):
        val = Sources([root for root in train.folders if any(p.split == "val" for p in _places(root))])
    training = _gather(train, "train")
    if not training:
        raise UserError(
            "found none of the run's images; give their folders as --data, or --images and --masks"
        )
    summary = ["This run began under format version 1, and keeps its folders and its reading of the files"]
    homes = [*train.folders, *(images.resolve().parent for images, _ in train.explicit)]
    return divide(
        training, _gather(val, "val"), val_fraction, summary, [home.resolve().name for home in homes]
    )


def training_digests(weights: Path) -> list[bytes]:
    """Such a run's weights record no images, but its config.json names folders that may still be there."""
    try:
        saved = json.loads(((weights if weights.is_dir() else weights.parent) / "config.json").read_bytes())
        train, val = (
            Sources(
                [*map(Path, saved[f"{prefix}data"])],
                [
                    (Path(a), Path(b))
                    for a, b in zip(saved[f"{prefix}images"], saved[f"{prefix}masks"], strict=True)
                ],
            )
            for prefix in ("", "val_")
        )
        splits = make_splits(train, val, saved["val_fraction"])
    except (OSError, ValueError, KeyError, TypeError):
        return []
    return [splits.digests[pair] for pair in splits.train]


def _gather(sources: Sources, split: str) -> list[Checked]:
    found = [(place.images, place.masks) for root in sources.folders for place in _choose(root, split)]
    pairs = [pair for folders in (*found, *sources.explicit) for pair in pair_folders(*folders).pairs]
    return [
        Checked(
            pair._replace(image_reader=read_image, mask_reader=read_mask),
            digest(pair.image),
            digest(pair.mask),
        )
        for pair in pairs
    ]


def _choose(root: Path, split: str) -> list[_Place]:
    places = _places(root)
    named = [place for place in places if place.split == split]
    others = [
        place
        for place in places
        if place.split is None
        and (place.name.lower() not in ("nc4k", "chameleon") or place.images.parent == root)
    ]
    return named + others if split == "train" else named or others


def _places(root: Path) -> list[_Place]:
    return list(_search(root, root.resolve().name, None, 4)) if root.is_dir() else []


def _search(folder: Path, name: str, split: str | None, depth: int) -> Iterator[_Place]:
    children = [path for path in visible(folder) if path.is_dir()]
    images, masks = (
        {(match[1] or "").lower(): child for child in children if (match := pattern.fullmatch(child.name))}
        for pattern in (IMAGE_FOLDER, MASK_FOLDER)
    )
    paired = sorted(images.keys() & masks.keys())
    for prefix in paired:
        own_split = _split_of(prefix) if len(paired) > 1 else None
        place = _Place(
            images[prefix].name[: len(prefix)] or name, images[prefix], masks[prefix], own_split or split
        )
        parts = [path for path in visible(place.images) if path.is_dir() and _split_of(path.name)]
        mask_parts = {path.name.lower(): path for path in visible(place.masks) if path.is_dir()}
        for part in parts:
            yield _Place(
                place.name, part, mask_parts.get(part.name.lower(), place.masks), _split_of(part.name)
            )
        if not parts or images_by_stem(place.images, []):
            yield place
    used = {group[prefix] for prefix in paired for group in (images, masks)}
    for child in children if depth else ():
        if child not in used and child.name != "synthetic-scenes":
            match = SPLIT_FOLDER.fullmatch(child.name)
            child_name = name if match and not match["owner"] else child.name
            yield from _search(child, child_name, _split_of(child.name) or split, depth - 1)


def _split_of(name: str) -> str | None:
    match = SPLIT_FOLDER.fullmatch(name)
    return match.lastgroup if match else None


def read_image(path: Path) -> np.ndarray:
    with opened(path) as file:
        image = upright(file)
        if image.mode == "F":
            image = Image.fromarray((np.asarray(image).clip(0, 1) * 255).round().astype(np.uint8))
        elif image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        return on_white(image)


def read_mask(path: Path) -> np.ndarray:
    with opened(path) as image:
        levels = _levels(upright(image), path)
    peak = levels.max().item()
    threshold = peak * 128 / 255 if levels.dtype.kind == "f" else 0 if peak <= 31 else peak * 128 // 255
    return (levels > threshold) * np.uint8(255)


def _levels(image: Image.Image, path: Path) -> np.ndarray:
    if len(image.getbands()) == 1 and image.mode not in ("1", "P"):
        return np.asarray(image)
    rgba = np.asarray(image.convert("RGBA"))
    levels, opaque = brightness(rgba), rgba[..., 3]
    if opaque.min() < opaque.max():
        shown = cv2.multiply(levels, np.ascontiguousarray(opaque), scale=1 / 255)
        return shown if shown.any() else opaque
    if not levels.any() and image.mode == "P":
        return np.asarray(image)
    if not levels.any() and image.mode == "RGB":
        deep = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
        return levels if deep is None else brightness(deep)
    return levels
