"""Pairs each image with its mask, by name."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from owinca_train.data.names import MASK_MARK, PHOTO_MARK, stem_of, unmarked
from owinca_train.decoding import IMAGE_SUFFIXES
from owinca_train.errors import UserError, listing
from owinca_train.images import read_image
from owinca_train.masks.meaning import read_mask

OUTLINE_FORMATS = {b'"shapes"': "labelme", b'"annotations"': "COCO", b'"categories"': "COCO"}


class Pair(NamedTuple):
    """The readers are those that the pair's whole data set calls for, once it has been checked."""

    image: Path
    mask: Path
    image_reader: Callable[[Path], np.ndarray] = read_image
    mask_reader: Callable[[Path], np.ndarray] = read_mask

    def read_image(self) -> np.ndarray:
        return self.image_reader(self.image)

    def read_mask(self) -> np.ndarray:
        return self.mask_reader(self.mask)


@dataclass(frozen=True)
class ImageSet:
    name: str
    folder: Path  # of the images
    pairs: list[Pair]  # sorted by stem
    left_out: dict[str, int]  # what was passed over, and how many files
    home: Path  # the same for all splits of a data set


def refuse(problems: list[str]) -> None:
    """Raises one error that lists the problems, if there are any."""
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        raise UserError(f"the data has {len(problems)} problems:{listing(problems)}")


def report(found: list[str], problems: list[str] | None) -> None:
    if problems is None:
        refuse(found)
    else:
        problems += found


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def images_by_stem(folder: Path, problems: list[str] | None = None) -> dict[str, Path]:
    """The folder's image files by sorted stem. Two with one stem are added to `problems`, or else raised."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; check the path")
    found: dict[str, list[Path]] = defaultdict(list)
    for path in visible(folder):
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir():
            found[stem_of(path)].append(path)
    clashes = [
        f"{' and '.join(map(str, paths))} have the same stem; rename or remove one"
        for paths in found.values()
        if len(paths) > 1
    ]
    report(clashes, problems)
    return {stem: found[stem][0] for stem in sorted(found)}


def match(stems: Iterable[str], others: Collection[str], marks: str) -> dict[str, list[str]]:
    """For each stem, the same among `others`; or else those that differ from it only by a mark."""
    marked, stems = defaultdict(list), list(stems)
    for other in sorted(set(others).difference(stems)):
        marked[unmarked(other, marks)].append(other)
    return {
        stem: [stem] if stem in others else marked.get(stem) or marked.get(unmarked(stem, PHOTO_MARK), [])
        for stem in stems
    }


def separate(files: dict[str, Path]) -> tuple[dict[str, Path], dict[str, Path]]:
    """The photos and the masks of a folder that holds both, as x.jpg and x_mask.png; or two empty sets."""
    masks = {stem: path for stem, path in files.items() if unmarked(stem, MASK_MARK) != stem}
    photos = {stem: path for stem, path in files.items() if stem not in masks}
    return (photos, masks) if any(match(photos, masks, MASK_MARK).values()) else ({}, {})


def outlines_among(folders: Iterable[Path]) -> str:
    """What to tell someone whose labels are polygons, if a file in these folders shows that they are."""
    for folder in folders:
        for path in [path for path in visible(folder) if path.suffix.lower() == ".json"][:3]:
            content = path.read_bytes() if path.is_file() else b""
            if name := next((name for key, name in OUTLINE_FORMATS.items() if key in content), None):
                tool = "pycocotools' annToMask" if name == "COCO" else "labelme.utils.shapes_to_label"
                return (
                    f"{path} holds {name} JSON annotations, and masks are needed: a PNG for each image, with"
                    f" its stem, that is 0 on the background. Draw them with {tool} into a folder named"
                    " masks, beside one named images"
                )
    return ""


def pair_folders(
    images: Path, masks: Path, name: str = "", problems: list[str] | None = None, home: Path | None = None
) -> ImageSet:
    """Pairs the files of two folders, or of one. What is wrong is added to `problems`, or else raised."""
    wrong: list[str] = []
    files = images_by_stem(images, wrong)
    together = masks.is_dir() and os.path.samefile(images, masks)
    photos, truths = separate(files) if together else (files, images_by_stem(masks, wrong))
    if not truths and (outlines := outlines_among([masks, images])):
        raise UserError(outlines)
    if together and files and not photos:
        raise UserError(f"{images} is to hold both images and masks, so name them like x.jpg and x_mask.png")
    wanted = {stem: path for stem, path in photos.items() if is_in_benchmark(stem)}
    if not wanted:
        wrong.append(f"{images} holds no images to use ({', '.join(sorted(IMAGE_SUFFIXES))})")
    matches = match(photos, truths, MASK_MARK)
    owners: dict[str, Path] = {}
    for stem, path in wanted.items():
        if not (found := matches[stem]):
            wrong.append(
                f"{path} has no mask: add {masks / stem}{'_mask' * together}.png, or remove the image"
            )
        elif len(found) > 1:
            wrong.append(
                f"{path} has the masks {' and '.join(truths[s].name for s in found)}; remove all but one"
            )
        elif owners.setdefault(found[0], path) != path:
            wrong.append(f"{owners[found[0]]} and {path} have the one mask {truths[found[0]]}; rename one")
    report(wrong, problems)
    left_out = {
        "COD10K-NonCAM images, which are outside the benchmark": len(photos) - len(wanted),
        "masks with no image in this folder": len(set(truths).difference(*matches.values())),
        "entries that are not image files": len(visible(images)) - len(files),
    }
    return ImageSet(
        name or (images.resolve() if together else images.resolve().parent).name,
        images,
        [Pair(path, truths[stem]) for stem, path in owners.items()],
        {why: count for why, count in left_out.items() if count},
        home or masks,
    )


def is_in_benchmark(stem: str) -> bool:
    return not stem.upper().startswith("COD10K-NONCAM-")
