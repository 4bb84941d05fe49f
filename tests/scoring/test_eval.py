import csv
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from owinca_models import create_model, save
from owinca_train.cli import main
from owinca_train.data.synthetic import make_scene
from owinca_train.metrics import KEYS, score_image, summarize
from owinca_train.scoring import evaluate
from owinca_train.scoring.papers import published


def owinca(*args):
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    return stop.value.code


def scores(*args):
    assert owinca("eval", *args, "--json", "scores.json") == 0
    return json.loads(Path("scores.json").read_text())


def write(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


def make_set(images, masks, predictions, stems=("a", "b.c", "é d")):
    """Returns the scores that the set should get. Later predictions are worse."""
    records = []
    for seed, stem in enumerate(stems):
        image, mask = (array[:80] for array in make_scene(np.random.default_rng(seed)))
        prediction = cv2.blur(np.roll(mask > 0, 9 * seed, 1).astype(np.uint8) * 200, (7, 7))
        for path, array in ((f"{images}/{stem}.jpg", image), (f"{masks}/{stem}.png", mask)):
            write(path, array)
        write(f"{predictions}/{stem}.png", prediction)
        records.append(score_image(prediction, (mask > 0).astype(np.uint8) * 255))
    return summarize(records)


def only_scores(found):
    return {key: found[key] for key in KEYS}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_scores_worked_out_by_hand():
    mask, prediction = np.zeros((2, 10, 10), np.uint8)
    mask[:4], prediction[2:5] = 255, 255  # 20 pixels right, 10 too many and 20 missed
    found = summarize([score_image(prediction, mask)])
    f = 1.3 * (2 / 3) * 0.5 / (0.3 * 2 / 3 + 0.5)
    expected = {"mae": 0.3, "dice": 40 / 70, "iou": 20 / 50, "adaptive_f": f, "max_f": f}
    assert {key: found[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("where", [np.s_[:0], np.s_[:], np.s_[-1], np.s_[:, -1], np.s_[-1, -1]])
def test_odd_masks_have_finite_scores(where):
    mask = np.zeros((9, 9), np.uint8)
    mask[where] = 255
    assert summarize([score_image(mask, mask)])["s_measure"] == pytest.approx(1)
    assert np.isfinite(list(summarize([score_image(255 - mask, mask)]).values())).all()


def test_processes_give_the_same_scores_and_extra_files_are_counted(capsys):
    expected = make_set("set/images", "set/GT", "pred")
    write("pred/0-extra.png", np.zeros((5, 5), np.uint8))
    write("set/GT/COD10K-NonCAM-1.png", np.zeros((5, 5), np.uint8))
    found = scores("--pred", "pred", "--gt", "set/GT", "--workers", 2)
    assert only_scores(found) == only_scores(found["sets"]["set"]) == expected
    assert "1 predictions with no mask" in capsys.readouterr().out


def test_a_prediction_is_scored_at_the_masks_size():
    expected = make_set("images", "GT", "pred")
    for path in Path("pred").iterdir():
        Image.open(path).resize((192, 160), Image.Resampling.NEAREST).convert("RGB").save(path)
    assert only_scores(scores("--pred", "pred", "--gt", "GT")) == expected


def test_several_sets_and_the_whole_report():
    odd = "=1+1 & $x_^$ <b>|"
    first = make_set(f"Test/{odd}/Imgs", f"Test/{odd}/GT", f"pred/{odd}", ("$\\c$", "@cmd", "b"))
    second = make_set("Test/NC4K/Imgs", "Test/NC4K/GT", "pred/nc4k", ("a", "b"))
    found = scores("--pred", "pred", "--data", "Test", "--out", "report")
    assert {name: only_scores(one) for name, one in found["sets"].items()} == {odd: first, "NC4K": second}
    explicit = ("--pred", f"pred/{odd}", "--pred", "pred/nc4k", "--gt", f"Test/{odd}/GT", "Test/NC4K/GT")
    assert scores(*explicit) == found == json.loads(Path("report/results.json").read_text())
    totals, each = (
        list(csv.DictReader(Path(f"report/{name}.csv").read_text().splitlines()))
        for name in ("results", "per_image")
    )
    assert [row["set"] for row in totals] == [f"'{odd}", "NC4K"]
    assert [row["image"] for row in each] == ["$\\c$", "'@cmd", "b", "a", "b"]
    assert np.mean([float(row["mae"]) for row in each[3:]]) == pytest.approx(float(totals[1]["mae"]))
    assert r"=1+1 \& \$x\_\textasciicircum{}\$ \textless{}" in Path("report/results.tex").read_text()
    assert r"| =1+1 \& \$x\_^\$ \<b\>\| | 3 |" in Path("report/results.md").read_text()
    assert len([Image.open(path).load() for path in Path("report").glob("*.png")]) == 3


def test_weights_score_as_their_predictions_do():
    make_set("CAMO/Images/Train", "CAMO/GT", "unused", ("t",))
    make_set("CAMO/Images/Test", "CAMO/GT", "unused")
    torch.manual_seed(0)
    model = create_model("owincanet", backbone="test_resnet", pretrained=False, size=64, width=16, heads=2)
    model.classifier.logits.weight.data *= 100
    save(model, "model.safetensors")
    assert owinca("predict", "model.safetensors", "CAMO/Images/Test", "--out", "pred/Images/Test") == 0
    found = scores("--weights", "model.safetensors", "--data", "CAMO")
    assert found["sets"]["CAMO"]["images"] == 3
    weights = Path("model.safetensors").absolute()
    assert found == scores("--pred", "pred", "--data", "CAMO") | {
        "weights": {"path": str(weights), "sha256": hashlib.sha256(weights.read_bytes()).hexdigest()},
        "precision": "fp32",
        "flip": False,
    }
    assert only_scores(found) == only_scores(
        scores("--weights", "model.safetensors", "--images", "CAMO/Images/Test", "--gt", "CAMO/GT")
    )


def test_papers_stand_beside_a_complete_standard_set_only(capsys):
    mask = np.eye(8, dtype=np.uint8) * 255
    for index in range(250):
        write(f"CAMO/GT/{index}.png", mask)
    found = scores("--pred", "CAMO/GT", "--gt", "CAMO/GT", "--workers", 1)
    assert found["sets"]["CAMO"]["papers"]["FSEL paper, PVTv2"]["adaptive_e"] == 0.942
    assert "OWinCANet paper" in capsys.readouterr().out
    assert published("COD10K-v3", 2026)
    assert not any([published("CAMO", 124), published("camouflage", 250)])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--pred few --gt GT", "no prediction for 2 of the 3"),
        ("--pred empty --gt GT", "no predictions"),
        ("--pred absent --gt GT", "absent is not a folder"),
        ("--pred pred --gt empty", "empty holds no images"),
        ("--pred images --gt GT", "in colour"),
        ("--pred pred --gt images", "looks like a photo"),
        ("--pred turned --gt GT", "swapped"),
        ("--pred broken --gt GT", "broken/a.png cannot be read"),
        ("--pred pred --gt GT GT", "no predictions"),
        ("--pred pred", "--data"),
        ("--gt GT", "--weights"),
        ("--weights model.safetensors --gt GT", "--images"),
        ("--pred pred --gt GT --flip", "--weights"),
    ],
)
def test_mistakes_give_a_message_and_no_scores(args, message, capsys):
    for folder in ("pred", "turned", "broken"):
        make_set("images", "GT", folder)
    write("turned/a.png", np.zeros((96, 80), np.uint8))
    write("few/a.png", np.zeros((80, 96), np.uint8))
    Path("broken/a.png").write_text("no image")
    Path("empty").mkdir()
    assert owinca("eval", *args.split(), "--json", "scores.json") == 1
    assert message in capsys.readouterr().err
    assert not Path("scores.json").exists()


def scene(seed=0):
    mask = make_scene(np.random.default_rng(seed))[1]
    return cv2.blur(np.roll(mask, 5, 1), (15, 15)), mask


def test_void_is_scored_as_if_it_were_not_there():
    prediction, mask = scene()
    padded = [
        np.pad(array, (0, 20), constant_values=fill) for array, fill in ((prediction // 2, 255), (mask, 0))
    ]
    void = np.pad(np.zeros(mask.shape, bool), (0, 20), constant_values=True)
    found, expected = summarize([score_image(*padded, void)]), summarize([score_image(prediction // 2, mask)])
    assert found == pytest.approx(expected, abs=1e-9)


def test_a_border_of_void_costs_a_perfect_prediction_nothing(capsys):
    mask = scene()[1]
    border = cv2.dilate(mask, np.ones((7, 7), np.uint8)) - mask
    write("gt/a_mask.png", mask // 255 + border)
    write("pred/a.png", mask + border * (np.arange(96) % 2).astype(np.uint8))
    found = scores("--pred", "pred", "--gt", "gt")
    assert found["mae"] == 0
    assert [found[key] for key in ("s_measure", "weighted_f", "dice", *KEYS[-2:])] == pytest.approx([1] * 5)
    assert "the object is 1, and the background 0; 255 is void" in capsys.readouterr().out


def test_on_a_blank_mask_the_right_prediction_scores_better(capsys):
    write("gt/a.png", np.zeros((96, 96), np.uint8))
    write("false/a.png", scene()[1])
    for faint in (scene()[1] // 63, scene()[0] // 63):
        write("faint/a.png", faint)
        right, wrong = (scores("--pred", name, "--gt", "gt") for name in ("faint", "false"))
        assert right["mae"] == pytest.approx(faint.mean() / 255)
        assert all(right[key] > wrong[key] for key in KEYS[1:] if key != "max_e")
        assert (right["dice"], right["sets"].popitem()[1]["blank_masks"]) == (1, 1)
    assert "blank masks, scored as images with no object: 1" in capsys.readouterr().out


def test_one_soft_prediction_has_one_score_in_every_encoding(capsys):
    prediction, mask = scene()
    write("gt/a.png", mask)
    forms = [prediction.astype(dtype) for dtype in (np.uint8, np.uint16, np.int32, np.float32)]
    forms += [
        prediction * np.uint16(257),
        prediction / np.float32(255),
        *(np.dstack([prediction] * n) for n in (3, 4)),
    ]
    for form in forms:
        write("pred/a.tif", form)
        assert only_scores(scores("--pred", "pred", "--gt", "gt")) == summarize(
            [score_image(prediction, mask)]
        )
    write("pred/a.tif", prediction / np.float32(16) - 8)
    assert owinca("eval", "--pred", "pred", "--gt", "gt") == 1
    assert "run from -8 to" in capsys.readouterr().err


def test_what_lies_beside_a_test_split_is_named_with_its_flags(capsys):
    make_set("data/test/images", "data/test/masks", "pred")
    make_set("data/COD10K/Imgs", "data/COD10K/GT", "other", ("x",))
    assert scores("--pred", "pred", "--data", "data")["sets"].keys() == {"data"}
    flags = capsys.readouterr().out.partition("to use it: ")[2].splitlines()[0].split()
    assert scores("--pred", "pred", "other", "--data", "data", *flags)["sets"].keys() == {"data", "COD10K"}


def test_photos_and_masks_in_one_folder_with_latin_1_names():
    name = os.fsdecode(b"caf\xe9")
    expected = make_set(f"{name}/test", "masks", "pred", (name, "b"))
    for path in Path("masks").iterdir():
        path.rename(f"{name}/test/{path.stem}_mask.png")
    for flags in (("--data", name, "--out", "report"), ("--gt", f"{name}/test")):
        assert only_scores(scores("--pred", "pred", *flags)) == pytest.approx(expected)


def test_scores_replace_only_scores(capsys):
    make_set("images", "GT", "pred")
    kept = [Path("GT/a.png"), Path("config.json"), Path("notes/results.md")]
    Path("notes").mkdir()
    for path in kept[1:]:
        path.write_text('{"mine": 1}')
    before = [path.read_bytes() for path in kept]
    for flags in (("--json", kept[0]), ("--json", kept[1]), ("--out", "notes"), ("--out", "GT")):
        assert owinca("eval", "--pred", "pred", "--gt", "GT", *flags) == 1
        assert f"choose another {flags[0]}" in capsys.readouterr().err
    assert [path.read_bytes() for path in kept] == before


def test_json_with_a_pysodmetrics_version_is_replaced():
    expected = make_set("images", "GT", "pred")
    previous = {"sets": {"old": {"images": 1, **dict.fromkeys(KEYS, 0.5)}}, "pysodmetrics": "1.6.2"}
    Path("scores.json").write_text(json.dumps(previous))
    assert only_scores(scores("--pred", "pred", "--gt", "GT")) == expected


@pytest.mark.parametrize(
    "content",
    [[], {"sets": {}}, {"sets": ["a"]}, {"sets": {"a": {"images": 3, "mae": 0.1}}}, {"groups": [1]}],
)
def test_unrelated_json_is_not_replaced(content, capsys):
    make_set("images", "GT", "pred")
    Path("other.json").write_text(json.dumps(content))
    assert owinca("eval", "--pred", "pred", "--gt", "GT", "--json", "other.json") == 1
    assert "choose another --json" in capsys.readouterr().err
    assert json.loads(Path("other.json").read_text()) == content


def test_large_images_get_fewer_workers(monkeypatch):
    monkeypatch.setattr(evaluate, "cores", lambda: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=15 * 10**9))
    assert [evaluate.default_workers([pixels] * 999) for pixels in (10**6, 16 * 10**7, 10**9)] == [16, 2, 1]


def test_workers_end_with_their_parent():
    code = """
import os, time
from owinca_train.scoring.evaluate import _pool
with _pool(2) as pool:
    print(pool.submit(os.getpid).result(), flush=True)
    time.sleep(99)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""  # the pipe closes once no worker holds it
