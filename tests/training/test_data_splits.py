import shutil

import pytest
from PIL import Image
from training_helpers import write_pair, write_set

from owinca_train.data.audit import is_turned
from owinca_train.data.splits import Sources, make_splits
from owinca_train.errors import UserError


def split(*folders, val=(), fraction=0.2):
    return make_splits(Sources(folders), Sources(val), fraction, threads=2)


def names(pairs):
    return [pair.image.name for pair in pairs]


def test_every_kind_of_fault_is_in_one_report(tmp_path):
    root = write_set(tmp_path / "set", 4)
    (root / "masks/p0.png").unlink()
    (root / "images/p1.jpg").write_bytes((root / "images/p1.jpg").read_bytes()[:700])
    (root / "masks/p2.png").write_text("not a picture")
    write_pair(root / "images/turned.jpg", root / "masks/turned.png", (30, 50), (50, 30))
    write_pair(root / "images/p3.png", root / "masks/p3.png")
    with pytest.raises(UserError) as caught:
        split(root, tmp_path / "absent")
    for part in ("p0.jpg has no mask", "p1.jpg", "p2.png", "turned.png", "swapped", "same stem", "--data: "):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("image", "mask", "turned"),
    [
        ((750, 750), (688, 681), False),
        ((300, 400), (150, 200), False),
        ((500, 505), (253, 250), False),
        ((300, 400), (400, 300), True),
        ((300, 400), (200, 150), True),
        ((500, 501), (501, 500), True),
    ],
)
def test_swapped_sides_are_told_from_other_sizes(image, mask, turned):
    assert is_turned((*image, 3), mask) == turned


def test_a_mask_of_another_size_and_a_blank_one_are_used_and_counted(tmp_path):
    write_pair(tmp_path / "images/a.jpg", tmp_path / "masks/a.png", (750, 750), (688, 681))
    write_pair(tmp_path / "images/b.jpg", tmp_path / "masks/b.png", (20, 20))
    Image.new("L", (20, 20)).save(tmp_path / "masks/b.png")
    splits = split(tmp_path, fraction=0)
    assert (names(splits.train), splits.val) == (["a.jpg", "b.jpg"], [])
    assert sum(line.endswith(": 1") for line in splits.summary) == 2


def test_only_blank_masks_are_refused(tmp_path):
    write_set(tmp_path, 1)
    Image.new("L", (48, 40)).save(tmp_path / "masks/p0.png")
    with pytest.raises(UserError, match="every training mask is blank"):
        split(tmp_path)


def test_validation_is_held_out_of_training_and_survives_a_move(tmp_path):
    root = write_set(tmp_path / "set", 10, "Images/Train", "GT")
    write_set(root, 3, "Images/Test", "GT", prefix="test")
    splits = split(root)
    assert len(splits.val) == 2
    assert sorted(names(splits.train + splits.val)) == [f"p{index}.jpg" for index in range(10)]
    assert any("Left out" in line and "Test" in line for line in splits.summary)
    moved = split(root.rename(tmp_path / "moved"))
    assert (names(moved.val), moved.fingerprint) == (names(splits.val), splits.fingerprint)


def test_no_copy_of_a_validation_image_is_trained_on(tmp_path):
    root = write_set(tmp_path / "set", 5)
    twice = split(root, shutil.copytree(root, tmp_path / "bundle"))
    assert (len(twice.train), len(twice.val)) == (4, 1)

    for kind, suffix in (("images", "jpg"), ("masks", "png")):
        shutil.copy(root / kind / f"{twice.val[0].image.stem}.{suffix}", root / kind / f"renamed.{suffix}")
        (tmp_path / "val" / kind).mkdir(parents=True)
        shutil.copy(root / kind / f"renamed.{suffix}", tmp_path / "val" / kind)
    for splits in (split(root), split(root, val=[tmp_path / "val"])):
        trained_on = {pair.image.read_bytes() for pair in splits.train}
        assert [pair.image.read_bytes() in trained_on for pair in splits.val] == [False]
    with pytest.raises(UserError, match="takes every training image"):
        split(root, val=[root])


def test_a_val_folder_in_the_data_is_used(tmp_path):
    write_set(tmp_path / "train", 3)
    write_set(tmp_path / "val", 2, prefix="v")
    splits = split(tmp_path)
    assert (len(splits.train), names(splits.val)) == (3, ["v0.jpg", "v1.jpg"])
