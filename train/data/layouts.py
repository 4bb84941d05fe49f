"""Finds the image and mask folders of a data set, and the split that each belongs to."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from owinca_train.data.names import Kind, Role, Split, is_generic, kind_of, role_of
from owinca_train.data.pairs import (
    ImageSet,
    images_by_stem,
    outlines_among,
    pair_folders,
    report,
    separate,
    visible,
)
from owinca_train.errors import UserError, listing

TEST_ONLY_SETS = ("nc4k", "chameleon")
DEMO_SCENES = "synthetic-scenes"  # a demo run under a data folder must not join the data
SEARCH_DEPTH = 4
FLAGS = {
    "train": ("--images", "--masks"),
    "val": ("--val-images", "--val-masks"),
    "test": ("--images", "--gt"),
}
ROLE_WORDS = {"train": "a training split", "val": "a validation split", "test": "a test split"}


class Place(NamedTuple):
    name: str
    images: Path
    masks: Path
    role: Role | None  # None where no folder's name tells
    home: Path

    def passed_over(self, split: Split) -> str:
        """Why it is not used for `split`, and how to use it."""
        images, masks = FLAGS[split]
        flags = shlex.join([images, str(self.images), masks, str(self.masks)])
        return (
            f"{self.images}, {ROLE_WORDS.get(self.role or '', 'whose role is not known')}; to use it: {flags}"
        )


def find_sets(folder: Path, split: Split, problems: list[str] | None = None) -> list[ImageSet]:
    """The sets under `folder` that belong to `split`. Faults are added to `problems`, or else raised."""
    places = find_places(folder, split)
    chosen = _choose(places, split, folder)
    if not chosen:
        raise UserError(
            f"{folder} holds no {split} split, only:{listing([place.passed_over(split) for place in places])}"
        )
    names = [place.name for place in chosen]
    wrong: list[str] = []
    sets = []
    for place in chosen:
        name = place.name if names.count(place.name) == 1 else place.images.relative_to(folder).as_posix()
        sets.append(pair_folders(place.images, place.masks, name, wrong, place.home))
    report(wrong, problems)
    return sets


def left_out(folders: list[Path], used: list[ImageSet], split: Split) -> list[str]:
    """A line for each pair of folders under `folders` that is not among `used`."""
    taken = {one.folder.resolve() for one in used}
    return [
        f"Left out: {place.passed_over(split)}"
        for folder in folders
        for place in find_places(folder, split)
        if place.images.resolve() not in taken
    ]


def _choose(places: list[Place], split: Split, folder: Path) -> list[Place]:
    """A folder with no role is used only where no split is named at all."""
    unnamed = [place for place in places if place.role is None]
    benchmarks = [p for p in unnamed if p.name.lower() in TEST_ONLY_SETS and p.home != folder]
    if len(unnamed) < len(places):
        return [place for place in places if place.role == split] + (benchmarks if split == "test" else [])
    return [place for place in unnamed if split == "test" or place not in benchmarks]


def find_places(folder: Path, split: Split = "train") -> list[Place]:
    """Every pair of folders under `folder`. `split` only words the advice."""
    advice = f"name the image and mask folders with {' and '.join(FLAGS[split])}"
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; check the path")
    search = _Search(advice)
    places = list(search.under(Place(folder.resolve().name, folder, folder, None, folder), SEARCH_DEPTH))
    if not places:
        raise UserError(
            outlines_among(search.visited.values())
            or f"found no images with masks under {folder}: expected a folder such as images, Image or Imgs"
            " beside one such as masks, Mask or GT, or files such as x.jpg beside x_mask.png; for another"
            f" layout, {advice}"
        )
    if search.unusable_training_split:
        return [place._replace(role=place.role or "aside") for place in places]
    return places


class _Search:
    def __init__(self, advice: str) -> None:
        self.advice = advice
        self.visited: dict[str, Path] = {}  # by real path, for a link may lead back up
        self.unusable_training_split = False

    def under(self, here: Place, depth: int) -> Iterator[Place]:
        folder = here.images
        if self.visited.setdefault(os.path.realpath(folder), folder) != folder:
            return
        children = [child for child in _subfolders(folder) if child.name != DEMO_SCENES]
        paired = _paired(children, self.advice)
        roles = {child: role_of(child.name) for child in children}
        if len(paired) == 1 and set(roles.values()) <= {None, role_of(folder.resolve().name)}:
            roles = dict.fromkeys(roles)  # DUTS-TE-Image adds nothing to DUTS-TE, which may be asked for
        # A split that is divided again hands its role down to none of its parts.
        inherited = "aside" if here.role and set(roles.values()) - {None, here.role} else here.role
        for images, masks in paired:
            own = re.sub(r"(?i)[-_ ]*(images?|imgs?|im)$", "", images.name)
            name = here.name if is_generic(images.name) else own
            yield from _divide(Place(name, images, masks, roles[images] or inherited, here.home))
        if not paired and separate(images_by_stem(folder, []))[0]:
            yield here._replace(role=inherited)
        for child in children if depth else ():
            if not any(child in pair for pair in paired):
                name = here.name if is_generic(child.name) else child.name
                home = here.home if roles[child] else child
                found = list(
                    self.under(Place(name, child, child, roles[child] or inherited, home), depth - 1)
                )
                self.unusable_training_split |= roles[child] == "train" and not found and _has_files(child)
                yield from found


def _has_files(folder: Path) -> bool:
    return any(images_by_stem(path, []) for path in (folder, *_subfolders(folder)))


def _paired(folders: list[Path], advice: str) -> list[tuple[Path, Path]]:
    """Image and mask folders whose names are otherwise the same. `train` goes with `train_masks`."""
    groups: dict[tuple[str, ...], dict[Kind | None, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for folder in folders:
        kind, rest = kind_of(folder.name)
        groups[rest][kind].append(folder)
    paired = []
    for kinds in groups.values():
        images = kinds["images"] or [folder for folder in kinds[None] if images_by_stem(folder, [])]
        masks = kinds["masks"] or [folder for folder in kinds["labels"] if _has_files(folder)]
        if images and masks:
            paired.append((_plainest(images, advice), _plainest(masks, advice)))
    return paired


def _plainest(rivals: list[Path], advice: str) -> Path:
    """`images`, beside `images_original`."""
    plain = [
        folder for folder in rivals if re.fullmatch(r"(?i)(.*-)?([a-z]+|gt_object)", folder.name)
    ] or rivals
    if len(plain) > 1:
        raise UserError(f"cannot choose between {' and '.join(map(str, plain))}; {advice}")
    return plain[0]


def _divide(place: Place) -> Iterator[Place]:
    """CAMO's form: Images/Train and Images/Test, with the masks flat or divided alike."""
    parts = _subfolders(place.images)
    if not any(role_of(part.name) for part in parts):
        yield place
        return
    mask_parts = {child.name.lower(): child for child in _subfolders(place.masks)}
    for part in parts:
        masks = mask_parts.get(part.name.lower(), place.masks)
        yield place._replace(images=part, masks=masks, role=role_of(part.name) or "aside")
    if images_by_stem(place.images, []):
        yield place._replace(role="aside")


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]
