"""Matches every mask of the test sets with its photo and its prediction, before any is scored."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from owinca_train.data.audit import digest
from owinca_train.data.layouts import find_sets, left_out
from owinca_train.data.names import MASK_MARK, PREDICTION_MARK, is_generic, kind_of, stem_of, unmarked
from owinca_train.data.pairs import (
    ImageSet,
    Pair,
    images_by_stem,
    is_in_benchmark,
    match,
    outlines_among,
    pair_folders,
    separate,
)
from owinca_train.errors import UserError, listing
from owinca_train.provenance import Provenance


class MatchedSet(NamedTuple):
    found: ImageSet  # with no photos, each pair's image is its mask
    predictions: list[Path]  # one for each pair, or none
    trained_on: int  # of its images, in a set that was named by its folders


def match_sets(
    data: list[Path], gt: list[Path], images: list[Path], pred: list[Path], trained: Provenance
) -> list[MatchedSet]:
    found = [(one, root) for root in data for one in find_sets(root, "test")]
    explicit = [
        (pair_folders(photos, masks, _name(masks)) if images else _masks_alone(masks), photos)
        for photos, masks in zip(images or gt, gt, strict=True)
    ]
    for line in left_out(data, [one for one, _ in found + explicit], "test"):
        print(line)
    seen = [0] * len(found) + [len(_trained_on(one, trained)) for one, _ in explicit]
    found = [(_unseen(one, trained), root) for one, root in found] + explicit
    if len(pred) not in (0, 1, len(found)):
        names = ", ".join(one.name for one, _ in found)
        raise UserError(f"give one --pred folder, or one for each of the {len(found)} sets ({names})")
    sets, used = [], set()
    for index, (one, root) in enumerate(found):
        passed_over, predictions = dict(one.left_out), list[Path]()
        if pred:
            folder = _prediction_folder(pred[index % len(pred)], one, root, alone=len(pred) == len(found))
            predictions, passed_over["predictions with no mask"] = _match(one, folder)
        name = one.name if one.name not in used else f"{one.name} ({index + 1})"
        used.add(name)
        if seen[index]:
            print(f"{name}: the weights were trained on {seen[index]} of these images")
        sets.append(MatchedSet(replace(one, name=name, left_out=passed_over), predictions, seen[index]))
    return sets


def _trained_on(one: ImageSet, trained: Provenance) -> set[Pair]:
    return {pair for pair in one.pairs if trained.images and trained.has_seen(digest(pair.image))}


def _unseen(one: ImageSet, trained: Provenance) -> ImageSet:
    """What remains of a training set is its validation images, which are no test either."""
    seen = _trained_on(one, trained)
    flags = shlex.join(["--images", str(one.folder), "--gt", str(one.pairs[0].mask.parent)])
    if 2 * len(seen) > len(one.pairs):
        raise UserError(
            f"the weights were trained on {len(seen)} of the {len(one.pairs)} images in {one.folder}, so it"
            f" is no test set; to score it all the same, replace --data with {flags}"
        )
    note = {f"images that the weights were trained on ({flags} scores them too)": len(seen)}
    return replace(one, pairs=[pair for pair in one.pairs if pair not in seen], left_out=one.left_out | note)


def _masks_alone(folder: Path) -> ImageSet:
    files = images_by_stem(folder)
    if separate(files)[0]:
        return pair_folders(folder, folder, _name(folder))
    pairs = [Pair(path, path) for stem, path in files.items() if is_in_benchmark(stem)]
    if not pairs:
        raise UserError(outlines_among([folder]) or f"{folder} holds no images to use as masks; check --gt")
    outside = {"COD10K-NonCAM masks, which are outside the benchmark": len(files) - len(pairs)}
    return ImageSet(_name(folder), folder, pairs, outside, folder)


def _name(masks: Path) -> str:
    """The nearest folder that says more than "masks" or "test"."""
    parts = (part for part in reversed(masks.absolute().parts) if part != "..")
    return next(part for part in parts if not is_generic(part) and kind_of(part)[0] != "masks")


def _prediction_folder(pred: Path, one: ImageSet, root: Path, alone: bool) -> Path:
    """PRED itself, PRED/<set>, or where `owinca predict ROOT --out PRED` puts the set."""
    if alone and images_by_stem(pred):
        return pred
    if not pred.is_dir():
        raise UserError(f"--pred {pred} is not a folder; check the path")
    named = [path for path in sorted(pred.iterdir()) if path.name.casefold() == one.name.casefold()]
    for folder in (*named, pred / one.folder.relative_to(root)):
        if folder != pred and folder.is_dir() and images_by_stem(folder):
            return folder
    raise UserError(
        f"found no predictions for {one.name} in {pred if alone else pred / one.name}; check --pred"
    )


def _match(one: ImageSet, folder: Path) -> tuple[list[Path], int]:
    """The prediction for each pair, and how many are left over."""
    available = images_by_stem(folder)
    stems = [stem_of(pair.image) for pair in one.pairs]
    if one.pairs[0].image == one.pairs[0].mask:  # the prediction for x_mask.png is named after x.jpg
        photos = [unmarked(stem, MASK_MARK) for stem in stems]
        if len(set(photos)) == len(stems) and (
            available.keys() >= {*photos} or not available.keys() >= {*stems}
        ):
            stems = photos
    matches = match(stems, available, f"{PREDICTION_MARK}|{MASK_MARK}")
    missing = [pair.mask for pair, stem in zip(one.pairs, stems, strict=True) if len(matches[stem]) != 1]
    if missing:
        raise UserError(
            f"{folder} has no prediction for {len(missing)} of the {len(stems)} masks of {one.name}. Predict"
            " them, or check the folders; where one folder holds the masks of every split, as CAMO's does,"
            f" give the data set as --data. Missing:{listing(missing)}"
        )
    return [available[matches[stem][0]] for stem in stems], len(available) - len(stems)
