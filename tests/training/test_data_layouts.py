import random
import shlex
import unicodedata
from pathlib import Path

import pytest
from training_helpers import SHARED

from owinca_train.data.layouts import find_sets, left_out
from owinca_train.data.pairs import Pair, pair_folders
from owinca_train.errors import UserError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def found(root, split):
    sets = find_sets(root, split)
    assert all(pair.image.stem == pair.mask.stem for one in sets for pair in one.pairs)
    assert not any("edge" in pair.mask.parent.name.lower() for one in sets for pair in one.pairs)
    return {one.name.lower(): [pair.image.stem for pair in one.pairs] for one in sets}


# Folders of images, with the folders beside them and the stem that all hold; then the training and test sets.
LAYOUTS = {
    "camo": ({"Images/Train GT": "a", "Images/Test GT": "b"}, {"camo": ["a"]}, {"camo": ["b"]}),
    "cod10k-v3": (
        {
            "Train/Image Train/GT_Object Train/GT_Edge Train/GT_Instance": "a COD10K-NonCAM-1-Sky-1",
            "Test/Image Test/GT_Object Test/GT_Edge Test/GT_Instance": "b COD10K-NonCAM-1-Sky-2",
        },
        {"cod10k-v3": ["a"]},
        {"cod10k-v3": ["b"]},
    ),
    "nc4k": ({"Imgs GT Edge": "a"}, {"nc4k": ["a"]}, {"nc4k": ["a"]}),
    "sinet": (
        {
            "TrainValDataset/Imgs TrainValDataset/GT TrainValDataset/Edge": "a",
            "TestDataset/CAMO/Imgs TestDataset/CAMO/GT": "b",
            "TestDataset/NC4K/Image TestDataset/NC4K/GT": "c",
        },
        {"sinet": ["a"]},
        {"camo": ["b"], "nc4k": ["c"]},
    ),
    "pranet": (
        {
            "TrainDataset/image TrainDataset/masks": "a",
            "TestDataset/Kvasir/images TestDataset/Kvasir/masks": "b",
        },
        {"pranet": ["a"]},
        {"kvasir": ["b"]},
    ),
    "duts": (
        {
            "DUTS-TR/DUTS-TR-Image DUTS-TR/DUTS-TR-Mask": "a",
            "DUTS-TE/DUTS-TE-Image DUTS-TE/DUTS-TE-Mask": "b",
        },
        {"duts-tr": ["a"]},
        {"duts-te": ["b"]},
    ),
    "duts-flat": (
        {"DUTS-TR-Image DUTS-TR-Mask": "a", "DUTS-TE-Image DUTS-TE-Mask": "b"},
        {"duts-tr": ["a"]},
        {"duts-te": ["b"]},
    ),
    "repackaged": ({"Image Mask": "a"}, {"repackaged": ["a"]}, {"repackaged": ["a"]}),
    "short": ({"im gt": "a"}, {"short": ["a"]}, {"short": ["a"]}),
    "divided": (
        {"images/train masks/train": "a", "images/test masks/test": "b"},
        {"divided": ["a"]},
        {"divided": ["b"]},
    ),
    "downloads": (
        {
            "CAMO/Images/Train CAMO/GT": "a",
            "CAMO/Images/Test CAMO/GT": "b",
            "NC4K/Imgs NC4K/GT": "c",
            "runs/demo/synthetic-scenes/train/images runs/demo/synthetic-scenes/train/masks": "d",
        },
        {"camo": ["a"]},
        {"camo": ["b"], "nc4k": ["c"]},
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_found_in_any_letter_case(tmp_path, name, seed):
    folders, train, test = LAYOUTS[name]

    def recase(part):
        change = random.Random(f"{seed}{part}").choice([str.upper, str.lower, str.swapcase])
        return change(part) if seed and part != "synthetic-scenes" else part

    for group, stems in folders.items():
        for index, folder in enumerate(group.split()):
            path = "/".join(map(recase, folder.split("/")))
            touch(tmp_path / name, *(f"{path}/{stem}.{'png' if index else 'jpg'}" for stem in stems.split()))
    assert found(tmp_path / name, "train") == train
    assert found(tmp_path / name, "test") == test


def test_pairs_go_by_stem_and_the_rest_is_counted(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é crab")
    images = ["a.b.JPG", "a.jpeg", "é crab.jpg", "notes.txt", "._a.jpeg", "COD10K-NonCAM-1.jpg"]
    touch(tmp_path / "images", *images)
    touch(tmp_path / "masks", "0 extra.png", "a.tif", "a.b.png", f"{decomposed}.PNG")
    (one,) = find_sets(tmp_path, "train")
    assert [(pair.image.name, pair.mask.suffix) for pair in one.pairs] == [
        ("a.jpeg", ".tif"),
        ("a.b.JPG", ".png"),
        ("é crab.jpg", ".PNG"),
    ]
    assert list(one.left_out.values()) == [1, 1, 1]


def test_missing_masks_and_shared_stems_are_named_together(tmp_path):
    touch(tmp_path, "x/a.jpg", "x/a.png", "x/lonely.jpg", "y/a.png")
    with pytest.raises(UserError, match=r"(?s)2 problems.*a\.jpg and .*a\.png.*lonely\.jpg has no mask"):
        pair_folders(tmp_path / "x", tmp_path / "y")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "not a folder"),
        (["in/a.jpg", "out/a.png"], "found no images with masks"),
        (["Test/images/a.jpg", "Test/masks/a.png"], "no train split"),
        (["images/a.jpg", "GT/a.png", "masks/a.png"], "cannot choose between"),
        (["images/a.txt", "masks/a.png"], "holds no images"),
    ],
)
def test_folders_that_cannot_be_trained_on(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        find_sets(touch(tmp_path / "set", *files), "train")


def test_a_test_split_is_never_taken_for_validation(tmp_path):
    touch(tmp_path, "Images/Train/a.jpg", "Images/Test/b.jpg", "GT/a.png", "GT/b.png")
    with pytest.raises(UserError, match="no val split"):
        find_sets(tmp_path, "val")


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real data sets")
@pytest.mark.parametrize(
    ("name", "split", "count"),
    [("CAMO", "train", 996), ("CAMO", "test", 124), ("Kvasir-sample", "train", 16)],
)
def test_real_sets(name, split, count):
    assert [(one.name, len(one.pairs)) for one in find_sets(SHARED / name, split)] == [(name, count)]


SPELLINGS = {
    "train": [
        "train",
        "Training",
        "DIS-TR",
        "TrainDataset",
        "train2017",
        "train_A",
        "my train set",
        "TrainImages",
    ],
    "val": ["val", "Valid", "DIS-VD", "validation_set", "val2017", "ValData"],
    "test": [
        "test",
        "DIS-TE1",
        "DIS-TE4",
        "test_A",
        "testB",
        "TestImages",
        "Testing",
        "test (hard)",
        "cropTest",
    ],
    None: [
        "holdout",
        "extra",
        "COD10K",
        "latest",
        "terrain",
        "contest",
        "unlabelled",
        "train_test",
        "not_train",
    ],
}
FOLDERS = ["im gt", "images masks", "Imgs GT", "images ground_truth_mask", "JPEGImages Annotations", ". ."]


@pytest.mark.parametrize("seed", range(40))
def test_no_folder_is_used_outside_the_split_that_its_name_gives(tmp_path, seed):
    rng = random.Random(seed)
    names = {role: rng.sample(spellings, rng.randint(1, 3)) for role, spellings in SPELLINGS.items()}
    images, masks = rng.choice(FOLDERS).split()
    above, inside = rng.choice([".", "set", "train_data"]), images != masks and rng.random() < 0.3
    recase = rng.choice([str, str.upper, str.lower])
    for name in (name for group in names.values() for name in group):
        folder = name if name == "cropTest" else recase(name)
        for kind, file in ((images, f"{name}.jpg"), (masks, f"{name}{'_mask' * (images == masks)}.png")):
            touch(tmp_path / above, f"{kind}/{folder}/{file}" if inside else f"{folder}/{kind}/{file}")
    for split in ("train", "val", "test"):
        sets = find_sets(tmp_path, split)
        assert sorted(pair.image.stem for one in sets for pair in one.pairs) == sorted(names[split])
        lines = left_out([tmp_path], sets, split)
        offered = [
            pair_folders(*map(Path, shlex.split(line.partition("use it: ")[2])[1::2])) for line in lines
        ]
        others = [name for role, group in names.items() if role != split for name in group]
        assert sorted(one.pairs[0].image.stem for one in offered) == sorted(others)


def test_a_folder_beside_a_split_is_not_trained_on_for_want_of_another(tmp_path):
    touch(tmp_path / "a", "images/a.jpg", "masks/a.png", "test/images/b.jpg", "test/masks/b.png")
    touch(tmp_path / "b", "train/a.jpg", "more/images/b.jpg", "more/masks/b.png")
    for root in "ab":
        with pytest.raises(UserError, match=r"(?s)no train split.*role is not known; to use it: --images"):
            find_sets(tmp_path / root, "train")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        *(("images/x.jpg", f"masks/x{mark}.png") for mark in ("_mask", "-GT", "_segmentation", ".label")),
        ("images/x_sat.jpg", "masks/x_mask.png"),
        ("images/x.jpg", "masks/mask_x.png"),
        ("train/x_jpg.rf.0f.jpg", "train/x_jpg.rf.0f_mask.png"),
        ("train/x.jpg", "train_masks/x_mask.gif"),
        ("train_images/x.jpg", "train_masks/x.png"),
        ("images/x.jpg", "Ground Truth/x.png"),
    ],
)
def test_marked_names_pair(tmp_path, image, mask):
    (touch(tmp_path, image, mask) / "loop").symlink_to(tmp_path)
    assert [one.pairs for one in find_sets(tmp_path, "train")] == [[Pair(tmp_path / image, tmp_path / mask)]]


def test_two_marked_masks_for_one_image_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"x_gt\.png and x_mask\.png"):
        find_sets(touch(tmp_path, "images/x.jpg", "masks/x_mask.png", "masks/x_gt.png"), "train")


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("annotations/all.json", '{"images": [], "annotations": []}', "COCO"),
        ("images/x.json", '{"shapes": []}', "labelme"),
    ],
)
def test_polygons_are_named_with_what_is_needed(tmp_path, file, content, name):
    (touch(tmp_path, "images/x.jpg", file) / file).write_text(content)
    for attempt in (
        lambda: find_sets(tmp_path, "train"),
        lambda: pair_folders(tmp_path / "images", (tmp_path / file).parent),
    ):
        with pytest.raises(UserError, match=f"holds {name} JSON.*a PNG for each image"):
            attempt()
