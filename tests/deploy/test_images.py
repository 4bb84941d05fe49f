import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from tiny import photo, write
from torchvision import transforms

from owinca_train.errors import UserError
from owinca_train.images import mask_from_logits, read_image, resize
from owinca_train.masks.meaning import read_mask
from owinca_train.normalization import MEAN, STD, normalize

PHOTO = photo()
GREY = np.array(Image.fromarray(PHOTO).convert("L"))
OBJECT = cv2.circle(np.zeros((50, 70), np.uint8), (30, 20), 14, 1, -1)
MASK = OBJECT * 255


def with_palette(colours):
    image = Image.fromarray(OBJECT).convert("P")
    image.putpalette(colours)
    return image


def channels(*planes):
    return Image.fromarray(np.dstack([plane + 0 * OBJECT for plane in planes]))


@pytest.mark.parametrize(
    ("name", "image", "expected", "tolerance"),
    [
        ("é b.c.PNG", Image.fromarray(PHOTO), PHOTO, 0),
        ("grey.png", Image.fromarray(GREY), GREY[..., None], 0),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None], 0),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY[..., None], 0),
        ("opaque.png", Image.fromarray(PHOTO).convert("RGBA"), PHOTO, 0),
        ("clear.png", Image.fromarray(np.dstack([PHOTO, MASK])), np.where(OBJECT[..., None], PHOTO, 255), 0),
        ("cmyk.jpg", Image.fromarray(PHOTO).convert("CMYK"), PHOTO, 3),
    ],
)
def test_photos_are_read_as_a_viewer_shows_them(tmp_path, name, image, expected, tolerance):
    image.save(tmp_path / name, quality=95) if name.endswith("jpg") else image.save(tmp_path / name)
    found = read_image(tmp_path / name)
    assert (found.shape, found.dtype) == (PHOTO.shape, np.uint8)
    assert np.abs(found.astype(int) - expected).mean() <= tolerance


def saved_deep(path, values):
    # Older OpenCV stores a colour TIFF of floats with loss, unless it is told not to compress.
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if path.suffix == ".tif" else []
    cv2.imwrite(path, values[..., ::-1] if values.ndim == 3 else values, options)
    return path


@pytest.mark.parametrize("picture", [GREY, PHOTO], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        *((".tif", dtype, white) for dtype in (np.float32, np.float64) for white in (1, 255, 65535)),
        (".tif", np.int32, 255),
        *((suffix, np.uint16, white) for suffix in (".png", ".tif") for white in (255, 65280)),
    ],
)
def test_a_photos_range_comes_from_its_values(tmp_path, picture, suffix, dtype, white):
    found = read_image(saved_deep(tmp_path / f"a{suffix}", (picture * (white / 255)).astype(dtype)))
    assert np.abs(found - np.atleast_3d(picture).astype(int)).max() <= 1


@pytest.mark.parametrize("picture", [GREY, PHOTO], ids=["grey", "colour"])
@pytest.mark.parametrize("white", [1023, 4095])
def test_a_range_that_is_not_evident_is_asked_for(tmp_path, picture, white):
    path = saved_deep(tmp_path / "a.png", (picture * (white / 255)).round().astype(np.uint16))
    with pytest.raises(UserError, match=rf"values from \d+ to \d+.*--photo-range {white}$"):
        read_image(path)
    assert (read_image(path, white) == np.atleast_3d(picture)).all()
    with pytest.raises(UserError, match="past 255"):
        read_image(path, 255)


def test_dark_inverted_and_impossible_deep_photos(tmp_path):
    dark = GREY // 16
    assert (read_image(saved_deep(tmp_path / "a.png", dark * np.uint16(257)))[..., 0] == dark).all()
    Image.fromarray(~GREY * np.uint16(257)).save(tmp_path / "a.tif", tiffinfo={262: 0})
    assert (read_image(tmp_path / "a.tif")[..., 0] == GREY).all()
    for values, message in ((GREY - np.float32(128), "starts at 0"), (GREY * np.float32("nan"), "NaN")):
        with pytest.raises(UserError, match=message):
            read_image(saved_deep(tmp_path / "a.tif", values))


def test_a_deep_colour_tiff_is_turned_upright_and_never_scrambled(tmp_path):
    deep, path = PHOTO * np.uint16(257), tmp_path / "a.tif"
    tifffile.imwrite(path, np.rot90(deep), photometric="rgb", extratags=[(274, "H", 1, 6)])
    assert np.array_equal(read_image(path), PHOTO)
    tifffile.imwrite(path, deep.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    with pytest.raises(UserError, match="separate planes"):
        read_image(path)
    for content in (b"", b"II*\0", b"II*\0\x08\0\0\0\x09", b"text, not a picture"):
        path.write_bytes(content)
        with pytest.raises(UserError, match="cannot be read"):
            read_image(path)


def test_sixteen_bit_colour(tmp_path):
    cv2.imwrite(tmp_path / "photo.png", PHOTO[..., ::-1].astype(np.uint16) * 257)
    cv2.imwrite(tmp_path / "mask.png", np.dstack([OBJECT] * 3).astype(np.uint16))
    assert np.array_equal(read_image(tmp_path / "photo.png"), PHOTO)
    assert np.array_equal(read_mask(tmp_path / "mask.png"), MASK)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PHOTO)).save(tmp_path / f"a{suffix}", exif=exif)
    assert np.abs(read_image(tmp_path / f"a{suffix}").astype(int) - PHOTO).mean() < 8


@pytest.mark.parametrize("orientation", range(1, 9))
def test_rotation_survives_a_tag_of_the_wrong_type(tmp_path, orientation):
    def saved(*tags):
        entries = b"".join(
            struct.pack("<HHI4s", *tag) for tag in ((0x0112, 3, 1, bytes([orientation])), *tags)
        )
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 1 + len(tags)) + entries + bytes(4)
        Image.fromarray(PHOTO).save(tmp_path / "a.jpg", exif=exif)
        return tmp_path / "a.jpg"

    expected = np.array(ImageOps.exif_transpose(Image.open(saved())))
    assert np.array_equal(read_image(saved((0x011A, 2, 3, b"72"))), expected)  # a resolution as text


MASKS = {
    "255.png": Image.fromarray(MASK),
    "one.png": Image.fromarray(OBJECT),
    "bit.png": Image.fromarray(OBJECT > 0),
    "bit.tif": Image.fromarray(OBJECT > 0),
    "deep.png": Image.fromarray(OBJECT.astype(np.uint16) * 65535),
    "deep-255.png": Image.fromarray(MASK.astype(np.uint16)),
    "deep-one.png": Image.fromarray(OBJECT.astype(np.uint16)),
    "float.tif": Image.fromarray(OBJECT.astype(np.float32)),
    "labels.png": Image.fromarray(OBJECT * (1 + np.arange(70, dtype=np.uint8) // 15)),
    "rgb.png": channels(MASK, MASK, MASK),
    "blue.png": channels(0, 0, MASK),
    "opaque.png": channels(MASK, MASK, MASK, 255),
    "white-on-clear.png": channels(255, 255, 255, MASK),
    "black-on-clear.png": channels(0, 0, 0, MASK),
    "voc.png": with_palette([0, 0, 0, 128, 0, 0]),
    "colourless.png": with_palette([0] * 6),
    "noisy.jpg": channels(MASK, MASK, MASK),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_way_to_save_a_mask_gives_the_same_mask(tmp_path, name):
    MASKS[name].save(tmp_path / name)
    found = read_mask(tmp_path / name)
    assert found.dtype == np.uint8
    assert np.array_equal(found, MASK)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_blank_and_full_masks(tmp_path, suffix):
    for value in (0, 255):
        assert (read_mask(write(tmp_path / f"a{suffix}", np.full((9, 9, 3), value, np.uint8))) == value).all()


def test_doubtful_masks_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"faint\.jpg.*PNG"):
        read_mask(write(tmp_path / "faint.jpg", OBJECT))
    with pytest.raises(UserError, match=r"photo\.png looks like a photo"):
        read_mask(write(tmp_path / "photo.png", photo(200, 200)))


@pytest.mark.parametrize("reader", [read_image, read_mask])
def test_broken_files_are_named(tmp_path, reader):
    whole = write(tmp_path / "whole.jpg", PHOTO).read_bytes()
    for content in (b"", b"text", whole[: len(whole) * 3 // 4]):
        (tmp_path / "broken.jpg").write_bytes(content)
        with pytest.raises(UserError, match=r"broken\.jpg cannot be read"):
            reader(tmp_path / "broken.jpg")


@pytest.mark.parametrize("side", [9000, 60000])
def test_past_the_pixel_limit_the_header_alone_is_refused(tmp_path, side):
    small = write(tmp_path / "huge.png", MASK).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    (tmp_path / "huge.png").write_bytes(
        small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    )
    with pytest.raises(UserError, match="limit of 80,000,000 pixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize("shape", [(20, 20), (50, 64), (40, 200), (333, 500)])
def test_preprocessing_is_torchvisions(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    steps = [transforms.Resize((64, 64)), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    expected = transforms.Compose(steps)(Image.fromarray(image))
    one_level = 1.001 / 255 / min(STD)
    torch.testing.assert_close(
        normalize(torch.from_numpy(resize(image, 64))), expected, atol=one_level, rtol=0
    )


def test_masks_are_probabilities_and_are_not_stretched():
    logits = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)) - 4
    expected = torch.nn.functional.interpolate(logits[None, None], (37, 50), mode="bilinear").sigmoid() * 255
    assert np.abs(mask_from_logits(logits.numpy(), (37, 50, 3)) - expected[0, 0].numpy()).max() < 0.501
    assert mask_from_logits(np.array([[-1e4, 1e4]], np.float32), (1, 2)).tolist() == [[0, 255]]
