import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from tiny import owinca, photo, read, tiny_model, write

from owinca_models import load
from owinca_train import Predictor
from owinca_train.deploy.edges import sharp_mask
from owinca_train.errors import UserError
from owinca_train.images import mask_from_logits, resize
from owinca_train.normalization import normalize


def close(a, b, levels=1):
    return a.shape == b.shape and np.abs(a.astype(int) - b).max() <= levels


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def predictor(weights):
    return Predictor(weights)


def test_a_path_an_array_and_a_pil_image_give_the_models_mask(predictor, weights, tmp_path):
    with torch.no_grad():
        logits = load(weights)(normalize(torch.from_numpy(resize(photo(), 64)))[None])
    expected = mask_from_logits(logits[0, 0].numpy(), (50, 70))
    assert np.ptp(expected) > 30
    path = write(tmp_path / "a.png", photo())
    photos = [path, str(path), photo(), Image.fromarray(photo()), np.asfortranarray(photo())]
    assert all(close(predictor(one), expected) for one in photos)
    assert [close(mask, expected) for mask in predictor.masks(photos)] == [True] * 5


def test_bad_arguments_say_what_is_wanted(predictor, weights):
    for array in (photo() / 255, photo().transpose(2, 0, 1), photo()[:0]):
        with pytest.raises(UserError, match="uint8"):
            predictor(array)
    with pytest.raises(TypeError, match="Tensor"):
        predictor(torch.zeros(3, 8, 8))
    for options, word in (
        ({"device": "gpu"}, "gpu"),
        ({"precision": "int8"}, "fp32"),
        ({"batch_size": 0}, "1"),
    ):
        with pytest.raises(UserError, match=word):
            Predictor(weights, **options)


def test_flip_averaging_commutes_with_mirroring(predictor, weights):
    image, averaged = photo(64, 64), Predictor(weights, flip=True)
    assert close(averaged(image), averaged(image[:, ::-1])[:, ::-1])
    assert not close(predictor(image), predictor(image[:, ::-1])[:, ::-1])


def test_lower_precision_is_near(predictor, weights):
    assert (
        0 < np.abs(Predictor(weights, precision="bf16")(photo()).astype(int) - predictor(photo())).mean() < 4
    )


def test_no_object_gives_a_dark_mask_and_damaged_weights_an_error():
    model = tiny_model("owincanet")
    model.classifier.logits.bias.data -= 8
    assert Predictor(model)(photo()).max() < 5
    model.classifier.logits.bias.data += torch.nan
    with pytest.raises(UserError, match="not finite"):
        Predictor(model)(photo())


def test_reading_stays_a_few_images_ahead(predictor):
    taken = []
    for done, _ in enumerate(predictor.masks(taken.append(index) or photo() for index in range(60))):
        assert len(taken) - done < 30
    assert done == 59


def test_a_folder_keeps_its_shape_and_survives_a_broken_file(predictor, weights, tmp_path, capsys):
    source, out = tmp_path / "in", tmp_path / "out"
    shapes = {"a.b.JPG": (20, 20), "sub/é x.png": (90, 41), "sub/deep/[z].bmp": (300, 33)}
    for seed, (name, shape) in enumerate(shapes.items()):
        write(source / name, photo(*shape, seed))
    for name in ("broken.jpg", "notes.txt", "._a.jpg"):
        (source / name).write_text("no image")
    (source / "sub/loop").symlink_to(source)
    assert owinca("predict", weights, source, "--out", out) == 1
    printed = capsys.readouterr()
    assert "broken.jpg" in printed.err
    assert "1 × .txt" in printed.out
    assert files(out) == ["a.b.png", "sub/deep/[z].png", "sub/é x.png"]
    assert all(close(read((out / name).with_suffix(".png")), predictor(source / name)) for name in shapes)


def test_binary_overlay_and_cutout(weights, predictor, tmp_path):
    mask, path = predictor(photo()), write(tmp_path / "a.png", photo())
    level, flags = int(np.median(mask)) + 0.5, ("--binary", "--overlay", "--cutout")
    assert (
        owinca("predict", weights, path, "--out", tmp_path / "out", *flags, "--threshold", level / 255) == 0
    )
    inside = sharp_mask(mask, photo(), level / 255)
    assert not np.array_equal(inside, sharp_mask(mask, photo(), (level + 1) / 255))
    assert np.array_equal(read(tmp_path / "out/a.png"), mask)
    assert np.array_equal(read(tmp_path / "out/a_binary.png"), inside)
    cutout = read(tmp_path / "out/a_cutout.png")
    assert np.array_equal(cutout[..., :3], photo())
    assert np.array_equal(cutout[..., 3] > 127, inside > 0)
    assert np.array_equal((read(tmp_path / "out/a_overlay.png") != photo()).any(2), inside > 0)


def test_two_inputs_never_share_an_output(weights, predictor, tmp_path):
    names = ["a.jpg", "a.png", "a.jpg.bmp", "b.png", "b_binary.png", "c.png"]
    paths = [write(tmp_path / "in" / name, photo(20 + index, 30)) for index, name in enumerate(names)]
    assert owinca("predict", weights, tmp_path / "in", "--out", tmp_path / "out", "--binary") == 0
    heights = sorted(len(read(path)) for path in (tmp_path / "out").iterdir())
    assert heights == sorted(2 * [len(read(path)) for path in paths])
    assert close(read(tmp_path / "out/c.png"), predictor(paths[-1]))


def test_inputs_are_never_replaced(weights, tmp_path, capsys):
    before = write(tmp_path / "in/a.png", photo()).read_bytes()
    (tmp_path / "link").symlink_to(tmp_path / "in")
    for source, out in (("in", "in"), ("in/a.png", "in"), ("in", "link")):
        assert owinca("predict", weights, tmp_path / source, "--out", tmp_path / out, "--overwrite") == 1
        assert "replace these inputs" in capsys.readouterr().err
    assert (tmp_path / "in/a.png").read_bytes() == before


def test_only_earlier_results_are_replaced_unasked(weights, tmp_path):
    write(tmp_path / "a.jpg", photo())
    for _ in range(2):
        assert owinca("predict", weights, tmp_path, "--out", tmp_path / "out") == 0
    assert files(tmp_path) == ["a.jpg", "out/a.png"]
    truth = write(tmp_path / "GT/a.png", np.zeros((5, 5), np.uint8))
    command = ("predict", weights, tmp_path / "a.jpg", "--out", truth.parent)
    assert (owinca(*command), read(truth).shape) == (1, (5, 5))
    assert (owinca(*command, "--overwrite"), read(truth).shape) == (0, (50, 70))


def test_bad_commands_name_the_cause(weights, tmp_path, capsys):
    image, out = write(tmp_path / "a.jpg", photo()), tmp_path / "out"
    (tmp_path / "empty").mkdir()
    for args, word in [
        ((weights, tmp_path / "absent", "--out", out), "absent"),
        ((weights, tmp_path / "empty", "--out", out), "no images"),
        ((weights, image, "--out", image), "--out"),
        ((weights, image, "--out", out, "--threshold", 128), "--threshold"),
        ((image, image, "--out", out), "weights file"),
    ]:
        assert owinca("predict", *args) == 1
        assert word in capsys.readouterr().err
    assert not out.exists()


def test_several_inputs_odd_names_and_a_link_to_itself(weights, tmp_path, capsys):
    latin = os.fsdecode(b"caf\xe9")
    inputs = [write(tmp_path / name, photo()) for name in ("a.jpg", "b.jpg", f"{latin}/{latin}.jpg")]
    (tmp_path / latin / "self.jpg").symlink_to("self.jpg")
    copy = shutil.copy(weights, tmp_path / f"{latin}.safetensors")
    assert owinca("predict", copy, *inputs[:2], inputs[0], tmp_path / latin, "--out", tmp_path / "out") == 1
    assert "self.jpg" in capsys.readouterr().err
    assert files(tmp_path / "out") == ["a.png", "b.png", f"{latin}.png"]


def test_a_cutout_keeps_its_photos_colour_profile(weights, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(photo()).save(tmp_path / "a.jpg", icc_profile=profile)
    assert owinca("predict", weights, tmp_path / "a.jpg", "--out", tmp_path, "--cutout", "--overlay") == 0
    found = [
        Image.open(tmp_path / f"a{kind}.png").info.get("icc_profile") for kind in ("", "_cutout", "_overlay")
    ]
    assert found == [None, profile, profile]


def test_a_grey_profile_is_converted_for_a_cutout(weights, tmp_path):
    """The profile says that the levels are linear, and half of the light is 188 in sRGB."""
    header = struct.pack(">I4xI4s4s4s12x4s88x", 168, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp")
    linear = header + struct.pack(">I4sII4s20x", 1, b"kTRC", 144, 12, b"curv")
    Image.new("L", (20, 20), 128).save(tmp_path / "a.tif", icc_profile=linear)
    assert owinca("predict", weights, tmp_path / "a.tif", "--out", tmp_path, "--cutout") == 0
    assert (read(tmp_path / "a_cutout.png")[..., :3] == 188).all()


def test_a_deep_photo_is_predicted_once_its_range_is_given(weights, predictor, tmp_path, capsys):
    grey = photo()[..., 0]
    command = ("predict", weights, write(tmp_path / "a.tif", (grey * (4095 / 255)).round().astype(np.uint16)))
    assert owinca(*command, "--out", tmp_path) == 1
    assert "--photo-range 4095" in capsys.readouterr().err
    assert owinca(*command, "--out", tmp_path, "--photo-range", 4095) == 0
    assert close(read(tmp_path / "a.png"), predictor(grey))


def test_no_command_replaces_an_input_or_a_file_of_another_kind(weights, tmp_path, capsys, skip_onnx):
    image = write(tmp_path / "a.png", photo())
    kept = [shutil.copy(weights, tmp_path / "w.onnx"), write(tmp_path / "a_features.png", photo())]
    before = [path.read_bytes() for path in kept]
    commands = [("visualize", weights, image, "--out", tmp_path)]
    if not skip_onnx:
        commands += [("export", source, "--out", kept[0]) for source in (kept[0], weights)]
    for command in commands:
        assert owinca(*command) == 1
        assert "would replace" in capsys.readouterr().err
    assert [path.read_bytes() for path in kept] == before


@pytest.mark.slow
def test_an_image_of_8000_pixels_a_side(weights, tmp_path):
    assert owinca("predict", weights, write(tmp_path / "a.jpg", photo(8000, 8000)), "--out", tmp_path) == 0
    assert read(tmp_path / "a.png").shape == (8000, 8000)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_ten_thousand_images(weights, tmp_path):
    script = "import sys; from owinca_train.cli import dispatch; dispatch(sys.argv[1:])\n"
    script += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    content, peaks = write(tmp_path / "a.jpg", photo(120, 160)).read_bytes(), []
    for count in (200, 10_000):
        (folder := tmp_path / str(count)).mkdir()
        for index in range(count):
            (folder / f"{index}.jpg").write_bytes(content)
        command = [sys.executable, "-c", script, "predict", weights, folder, "--out", f"{folder}-out"]
        peaks.append(int(subprocess.check_output(command).split()[-1]) / 1024)
    print(f"peak MB: {peaks}")
    assert peaks[1] - peaks[0] < 40  # the photos are 550 MB, and their masks 180 MB
