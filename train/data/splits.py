"""From the folders that a user names to checked training and validation pairs."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from owinca_train.data.audit import Checked, audit, meanings, with_meaning
from owinca_train.data.layouts import FLAGS, find_places, find_sets, left_out
from owinca_train.data.names import Split
from owinca_train.data.pairs import ImageSet, Pair, pair_folders, refuse
from owinca_train.errors import UserError
from owinca_train.images import read_image
from owinca_train.masks.choice import Choice
from owinca_train.progress import progress


@dataclass(frozen=True)
class Sources:
    """Folders in a known layout, and explicit image and mask folders."""

    folders: Sequence[Path] = ()
    explicit: Sequence[tuple[Path, Path]] = ()


@dataclass(frozen=True)
class Splits:
    train: list[Pair]
    val: list[Pair]
    fingerprint: str  # of the files' contents and order, so that moving the data does not change it
    summary: list[str]
    digests: dict[Pair, bytes]  # of each image
    has_void: bool  # whether any training mask has
    names: list[str]  # of the training sets


@dataclass(frozen=True)
class Reading:
    """What the user has said about the files' values."""

    choice: Choice = Choice()  # noqa: RUF009 (it is frozen)
    photo_range: float | None = None


def make_splits(
    train: Sources,
    val: Sources,
    val_fraction: float,
    threads: int,
    shown: bool = True,
    reading: Reading | None = None,
) -> Splits:
    """Raises one error with every problem found. With no validation set, `val_fraction` is held out."""
    problems: list[str] = []
    reading = reading or Reading()
    train_sets = _gather(train, "train", problems)
    if train_sets and val_fraction and not (val.folders or val.explicit):
        val = Sources([folder for folder in train.folders if _has_val_split(folder)])
    val_sets = _gather(val, "val", problems)
    sets, reader = train_sets + val_sets, partial(read_image, photo_range=reading.photo_range)
    with progress(sum(len(one.pairs) for one in sets), "Checking the data", shown=shown) as advance:
        surveyed = [
            audit([pair._replace(image_reader=reader) for pair in one.pairs], problems, threads, advance)
            for one in sets
        ]
    refuse(problems)
    decided = meanings(sets, [[mask for _, mask in items] for items in surveyed], reading.choice)
    checked = list(map(with_meaning, surveyed, decided))

    summary = []
    for index, (one, meaning) in enumerate(zip(sets, decided, strict=True)):
        role = "Training" if index < len(train_sets) else "Validation"
        summary += [f"{role} set {one.name}: {len(one.pairs)} pairs in {one.folder}"]
        summary += [f"  masks: {meaning.description}"]
        summary += [f"  left out: {count} {why}" for why, count in one.left_out.items()]
    summary += left_out([*train.folders], sets, "train")
    summary += left_out([folder for folder in val.folders if folder not in train.folders], sets, "val")
    if all_void := sum(item.all_void for items in checked for item in items):
        summary.append(f"Left out, their masks being all void: {all_void}")
    training, validation = (
        [item for items in part for item in items if not item.all_void]
        for part in (checked[: len(train_sets)], checked[len(train_sets) :])
    )
    return divide(training, validation, val_fraction, summary, [one.name for one in train_sets])


def divide(
    all_training: list[Checked],
    all_validation: list[Checked],
    val_fraction: float,
    summary: list[str],
    names: list[str],
) -> Splits:
    """Leaves no image in both parts, and adds its counts to the summary."""
    training, validation = _without_repeats(all_training), _without_repeats(all_validation)
    if not training:
        raise UserError("every training mask is all void; check --mask-void")
    if all(item.blank for item in training):
        raise UserError(
            f"every training mask is blank, such as {training[0].pair.mask}; check the mask folder"
        )
    counts = {
        "Repeated pairs, used once": len(all_training + all_validation) - len(training + validation),
        "Masks of another size than their image, scaled to it": sum(
            i.sizes_differ for i in training + validation
        ),
        "Blank masks": sum(item.blank for item in training + validation),
    }
    if all_validation:
        seen = {item.image_digest for item in validation}
        unseen = [item for item in training if item.image_digest not in seen]
        counts["Left out of training, being validation images too"] = len(training) - len(unseen)
        training = unseen
    elif val_fraction:
        training, validation = _hold_out(training, val_fraction)
    if not training:
        raise UserError(
            "validation takes every training image; add images, or set --val-fraction 0 with no --val-data"
        )

    summary += [f"{what}: {count}" for what, count in counts.items() if count]
    held_out = ", held out of the training set" if validation and not all_validation else ""
    summary.append(f"Training on {len(training)} images, validating on {len(validation)}{held_out}")
    contents = b"|".join(
        b"".join(i.image_digest + i.mask_digest for i in part) for part in (training, validation)
    )
    fingerprint = hashlib.sha256(contents).hexdigest()
    return Splits(
        [item.pair for item in training],
        [item.pair for item in validation],
        fingerprint,
        summary,
        {item.pair: item.image_digest for item in training + validation},
        any(item.has_void for item in training),
        names,
    )


def _gather(sources: Sources, split: Split, problems: list[str]) -> list[ImageSet]:
    flag, explicit = "--val-data" if split == "val" else "--data", " and ".join(FLAGS[split])
    sets = []
    for folder in sources.folders:
        try:
            sets += find_sets(folder, split, problems)
        except UserError as error:
            problems.append(f"{flag}: {error}")
    for images, masks in sources.explicit:
        try:
            sets.append(pair_folders(images, masks, problems=problems))
        except UserError as error:
            problems.append(f"{explicit}: {error}")
    return sets


def _has_val_split(folder: Path) -> bool:
    try:
        return any(place.role == "val" for place in find_places(folder))
    except UserError:  # it is among the problems already
        return False


def _without_repeats(items: list[Checked]) -> list[Checked]:
    """The bundles repeat the sets that they were made from, under the same names."""
    return list(
        {(item.pair.image.stem, item.image_digest, item.mask_digest): item for item in items}.values()
    )


def _hold_out(items: list[Checked], fraction: float) -> tuple[list[Checked], list[Checked]]:
    """Chosen by content, so that every seed and model gets the same images, and no copy stays in training."""
    copies = Counter(item.image_digest for item in items)
    ranked = sorted(items, key=lambda item: (copies[item.image_digest], item.image_digest))
    held = {item.pair for item in ranked[: max(1, round(fraction * len(items)))]}
    return [item for item in items if item.pair not in held], [item for item in items if item.pair in held]
