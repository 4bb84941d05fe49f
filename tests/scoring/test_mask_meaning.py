"""Seeded sets of masks, saved in every encoding, and read back as truths and as predictions."""

import json
import re
from contextlib import suppress

import cv2
import numpy as np
import pytest
from PIL import Image
from test_eval import owinca

from owinca_train.errors import UserError
from owinca_train.masks.choice import Choice
from owinca_train.masks.files import OBJECT, VOID
from owinca_train.masks.meaning import decide, decide_each, read_mask
from owinca_train.masks.survey import survey


def scenes(seed, count=4):
    """Class maps: 0 is the background, 1 and 2 are objects, 3 is their border. Some lack 2, or all."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        classes = np.zeros((60, 80), np.uint8)
        for label, x in ((1, 20), (2, 58))[: 0 if index == 3 else 2 - index % 2]:
            centre, radius = (x + rng.integers(-2, 3), rng.integers(22, 38)), rng.integers(8, 13)
            cv2.circle(classes, centre, radius + rng.integers(2, 5), 3, -1)
            cv2.circle(classes, centre, radius, label, -1)
        yield classes


def table(*values, dtype=np.uint8):
    return lambda classes: Image.fromarray(np.array(values, dtype)[classes])


def palette(indices, colours):
    def encode(classes):
        image = table(*indices)(classes).convert("P")
        entries = np.zeros((256, 3), np.uint8)
        entries[list(indices)] = colours
        image.putpalette(entries.tobytes())
        return image

    return encode


def blurred(dtype, white):
    def encode(classes):
        soft = cv2.GaussianBlur(np.isin(classes, (1, 2)).astype(np.float32), (0, 0), 1)
        return Image.fromarray((soft * white).astype(dtype))

    return encode


SHIFT = np.array([[1, 0, 0.2], [0, 1, 0.2]])
BLACK, WHITE, RED, GREEN, CREAM = (0, 0, 0), (255, 255, 255), (128, 0, 0), (0, 128, 0), (224, 224, 192)
PLAIN = {
    "255.png": table(0, 255, 255, 0),
    "255.jpg": table(0, 255, 255, 0),
    "1.png": table(0, 1, 1, 0),
    "labels.png": table(0, 1, 2, 0),
    "instances.png": table(0, 1000, 2000, 0, dtype=np.uint16),
    "bit.tif": table(0, 1, 1, 0, dtype=bool),
    "deep.png": table(0, 65535, 65535, 0, dtype=np.uint16),
    "float.tif": table(0, 1, 1, 0, dtype=np.float32),
    "off-black.png": table(16, 235, 235, 16),
    "soft.png": blurred(np.uint8, 255),
    "soft-deep.png": blurred(np.uint16, 65535),
    "soft-float.tif": blurred(np.float32, 1),
    "soft-ringing.tif": lambda classes: Image.fromarray(
        cv2.warpAffine(np.isin(classes, (1, 2)).astype(np.float32), SHIFT, (80, 60), flags=cv2.INTER_CUBIC)
    ),
    "red.jpg": table(BLACK, (255, 0, 0), (255, 0, 0), BLACK),
    "colours.png": table(BLACK, (0, 0, 40), (250, 250, 0), BLACK),
    "dark-clothes.png": table((90, 200, 40, 0), (5, 5, 5, 255), (250, 240, 200, 255), (0, 0, 0, 0)),
    "dark-palette.png": palette((0, 1, 2, 0), (BLACK, (0, 0, 20), WHITE, BLACK)),
    "white-palette.png": palette((0, 1, 1, 0), (WHITE, RED, RED, WHITE)),
    "reordered.png": palette((1, 0, 0, 1), (BLACK, WHITE, WHITE, BLACK)),
}
WITH_VOID = {
    "void.png": table(0, 1, 1, 255),
    "void-labels.png": table(0, 7, 15, 255),
    "void-float.tif": table(0, 1, 2, 255, dtype=np.float32),
    "void-deep.png": table(0, 1, 300, 65535, dtype=np.uint16),
    "voc.png": palette((0, 1, 2, 255), (BLACK, RED, GREEN, CREAM)),
    "voc-colours.png": table(BLACK, RED, GREEN, CREAM),
}
# Each with the values that its refusal lists, and the --mask-object that chooses classes 1 and 2.
AMBIGUOUS = {
    "no-zero.png": (table(1, 2, 3, 1), "1 2 3", "2-3"),
    "greys.png": (table(0, 128, 255, 0), "0 128 255", "128 255"),
    "greys.jpg": (table(0, 128, 255, 0), "128", "64-255"),
    "inverted.png": (table(255, 0, 0, 255), "0 255", "0"),
    "inverted.jpg": (table(255, 0, 0, 255), "255", "0"),
    "negative.tif": (table(-1, 1, 1, -1, dtype=np.int32), "-1 1", "1"),
    "viridis.png": (table((68, 1, 84), (253, 231, 36), (253, 231, 36), (68, 1, 84)), "68,1,84", "253,231,36"),
}


def saved(folder, name, encode, classes):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{index}-{name}" for index in range(len(classes))]
    for path, one in zip(paths, classes, strict=True):
        encode(one).save(path, **{"quality": 95} if name.endswith("jpg") else {})
    return paths


def read_all(paths, objects="", voids=""):
    meaning = decide([*map(survey, paths)], Choice.parse(objects.split(), voids.split()))
    return np.stack([rule(path) for rule, path in zip(meaning.rules, paths, strict=True)])


def assert_reads(found, classes, name, void=False):
    expected = np.array([0, OBJECT, OBJECT, VOID * void])[np.stack(classes)]
    inexact = name.startswith("soft") or name.endswith("jpg")
    assert (found != expected).mean() <= (0.003 if inexact else 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", PLAIN | WITH_VOID)
def test_every_encoding_gives_the_same_masks(tmp_path, name, seed):
    classes = list(scenes(seed))
    paths = saved(tmp_path, name, (PLAIN | WITH_VOID)[name], classes)
    assert_reads(read_all(paths), classes, name, name in WITH_VOID)


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_values_are_listed_and_the_flag_chooses(tmp_path, name):
    classes, (encode, listed, objects) = list(scenes(0)), AMBIGUOUS[name]
    paths = saved(tmp_path, name, encode, classes)
    with pytest.raises(UserError, match=f"hold the values .*{listed}.*--mask-object") as caught:
        read_all(paths)
    assert read_all(paths, re.search(r"--mask-object (.*) \(", str(caught.value))[1]).any()
    assert_reads(read_all(paths, objects), classes, name)


@pytest.mark.parametrize("name", PLAIN | WITH_VOID)
def test_whatever_is_read_as_a_mask_is_read_as_a_prediction(tmp_path, name):
    classes = list(scenes(1))
    saved(tmp_path / "pred", name, (PLAIN | WITH_VOID)[name], classes)
    saved(tmp_path / "gt", name[:-3] + "png", PLAIN["255.png"], classes)
    assert owinca("eval", "--pred", tmp_path / "pred", "--gt", tmp_path / "gt", "--json", tmp_path / "s") == 0
    inexact = name.startswith("soft") or name.endswith("jpg")
    assert json.loads((tmp_path / "s").read_text())["dice"] >= (0.98 if inexact else 1)


def test_one_file_takes_its_meaning_from_the_set(tmp_path):
    classes = list(scenes(0))
    classes[3][:9] = 3
    assert_reads(read_all(saved(tmp_path, "a.png", WITH_VOID["void.png"], classes)), classes, "", void=True)
    paths = saved(tmp_path, "b.png", PLAIN["255.png"], classes)
    Image.fromarray(np.random.default_rng(0).integers(0, 4, (60, 80), np.uint8)).save(paths[3])
    assert_reads(read_all(paths), classes, "")


def test_depths_may_be_mixed_but_1_beside_255_is_asked_about(tmp_path):
    classes = list(scenes(0, 2))
    names = ["255.png", "255.jpg", "bit.tif", "deep.png", "float.tif", "soft.png", "dark-clothes.png"]
    paths = [path for name in names for path in saved(tmp_path, name, PLAIN[name], classes)]
    assert_reads(read_all(paths), classes * len(names), "soft")
    paths = paths[:2] + saved(tmp_path, "1.png", PLAIN["1.png"], classes)
    with pytest.raises(UserError, match="--mask-object 1 255"):
        read_all(paths)
    assert_reads(read_all(paths, "1 255"), classes * 2, "")


def test_an_enlarged_soft_edge_is_not_taken_for_labels(tmp_path):
    soft = cv2.GaussianBlur(cv2.circle(np.zeros((90, 90), np.uint8), (45, 45), 20, 255, -1), (0, 0), 1)
    Image.fromarray(large := soft.repeat(4, 0).repeat(4, 1)).save(tmp_path / "a.png")
    assert np.array_equal(read_all([tmp_path / "a.png"], "129-255")[0], (large > 128) * 255)
    with suppress(UserError):
        assert np.array_equal(read_mask(tmp_path / "a.png"), (large > 128) * 255)


def test_labels_one_pixel_thin_beside_void(tmp_path):
    classes = np.zeros((40, 40), np.uint8)
    classes[20, 5:35], classes[:3] = 1, 3
    assert_reads(read_all(saved(tmp_path, "a.png", WITH_VOID["void.png"], [classes])), [classes], "", True)


def test_a_choice_of_class_and_of_void(tmp_path):
    classes = np.stack(list(scenes(0)))
    paths = saved(tmp_path, "a.png", table(0, 1, 2, 255), classes)
    for voids, marks in (
        ("", [0, 0, OBJECT, VOID]),
        ("none", [0, 0, OBJECT, 0]),
        ("1", [0, VOID, OBJECT, 0]),
    ):
        assert np.array_equal(read_all(paths, "2", voids), np.array(marks)[classes])
    with pytest.raises(UserError, match=r"no mask .* they hold 0 1 2 255"):
        read_all(paths, "9")
    plain = saved(tmp_path, "b.png", PLAIN["255.png"], classes)
    meanings = decide_each([[*map(survey, files)] for files in (paths, plain)], Choice.parse(["2"], []))
    assert [re.search(r"object is (\d+)", meaning.description)[1] for meaning in meanings] == ["2", "255"]


@pytest.mark.parametrize(
    ("objects", "voids"), [("red", ""), ("5-2", ""), ("1,2", ""), ("", "3"), ("1-5", "3")]
)
def test_flags_that_cannot_be_meant(objects, voids):
    with pytest.raises(UserError, match="--mask-"):
        Choice.parse(objects.split(), voids.split())


def test_a_nan_is_refused_by_name(tmp_path):
    table(0, 1, 1, np.nan, dtype=np.float32)(next(scenes(0))).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match=r"a\.tif holds NaN"):
        read_mask(tmp_path / "a.tif")
