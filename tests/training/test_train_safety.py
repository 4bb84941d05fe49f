"""No run is lost, and none learns from or is scored on the wrong thing."""

import json
import os
import shutil
import signal
import subprocess

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from test_train_resume import assert_same_run, on_call
from training_helpers import flags, resolve, same_threads, saved_state, scores, script, train, write_set

from owinca_models import load
from owinca_train import cli
from owinca_train.data.augment import make_sample
from owinca_train.data.cache import Cache
from owinca_train.data.settings import Augmentation
from owinca_train.data.splits import Sources, make_splits
from owinca_train.errors import UserError
from owinca_train.training import gradients, loop
from owinca_train.training.command import main
from owinca_train.training.trainer import Trainer


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("runs") / "finished")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt():
    signal.raise_signal(signal.SIGINT)


def with_labels(root, count=6):
    """The object is 1, with a border of 255, and a corner is 2."""
    for path in (write_set(root, count) / "masks").iterdir():
        mask = np.array(Image.open(path))
        labels = mask // 255 + (cv2.dilate(mask, np.ones((5, 5), np.uint8)) - mask)
        labels[-5:, -5:] = 2
        Image.fromarray(labels).save(path)
    return root


def test_void_follows_the_object_through_every_augmentation(tmp_path):
    splits = make_splits(Sources([with_labels(tmp_path)]), Sources(), 0, 1)
    how = Augmentation(hflip=True, vflip=True, crop=0.2, mosaic=0.5, rotate=0.5, color_jitter=0.1)
    for seed in range(20):
        cache = Cache(splits.train, 64, how.crop, 0, splits.has_void)
        _, mask, void = make_sample(cache, 0, how, np.random.default_rng(seed))
        assert (mask.astype(int) + void).max() <= 257
        assert cv2.dilate(mask, np.ones((11, 11), np.uint8))[void > 127].all()
        assert (void > 127).any()


def test_chosen_labels_and_void_reach_the_loss_validation_and_eval(tmp_path, monkeypatch, capsys):
    real, seen = gradients.structure_loss, []
    monkeypatch.setattr(gradients, "structure_loss", lambda *args: seen.append(args[1:]) or real(*args))
    data = with_labels(tmp_path / os.fsdecode(b"donn\xe9es") / "train").parent
    with_labels(data / "val", 2)
    line = flags(data, tmp_path / "out", "--epochs", 1, "--mask-object", 1, "--mosaic", 0, "--no-hflip")
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["train", "owincanet", *line, "--no-vflip"])
    assert "the object is 1, and the background 0 2; 255 is void" in capsys.readouterr().out
    mask, valid = seen[0]
    assert 0.03 < 1 - valid.mean() < 0.2
    assert 0.12 < (mask * valid).mean() < 0.2
    assert not mask[..., -3:, -3:].any()
    out = tmp_path / "out"
    cli.dispatch(["eval", "--weights", str(out), "--data", str(data / "val"), "--json", str(tmp_path / "s")])
    found, expected = json.loads((tmp_path / "s").read_text()), scores(out)["epochs"][0]["validation"]
    assert [found[key] for key in ("mae", "dice")] == pytest.approx(
        [expected["mae"], expected["dice"]], abs=1e-4
    )
    with pytest.raises(UserError, match="--mask-object was"):
        main("owincanet", ["--resume", "--out", str(out), "--mask-object", "2"])


def test_training_images_are_scored_only_when_asked_for(data, finished, tmp_path, capsys):
    command = ["eval", "--weights", str(shutil.copy(finished / "model.safetensors", tmp_path / "w"))]
    with pytest.raises(UserError, match="trained on 9 of the 10") as caught:
        cli.dispatch([*command, "--data", str(shutil.copytree(data, tmp_path / "moved"))])
    cli.dispatch([*command, *str(caught.value).split()[-4:]])
    assert "10 images" in capsys.readouterr().out
    test = write_set(tmp_path / "set/test", 3, prefix="t")
    trained = make_splits(Sources([data]), Sources(), 0.05, 1).train[0]
    for kind, path in (("images", trained.image), ("masks", trained.mask)):
        shutil.copy(path, test / kind)
    cli.dispatch([*command, "--data", str(test.parent)])
    assert "left out 1 images that the weights were trained on" in capsys.readouterr().out
    with pytest.raises(UserError, match="replace these inputs"):
        cli.dispatch([*command, "--data", str(test.parent), "--json", command[-1]])


def test_an_overwritten_run_stays_until_its_replacement_has_finished(data, finished, tmp_path, monkeypatch):
    out = shutil.copytree(finished, tmp_path / "out")
    with pytest.raises(UserError, match="batch norm"):
        train(data, out, "--overwrite", "--size", 32, "--batch-size", 1)
    assert contents(out) == contents(finished)
    on_call(monkeypatch, Trainer, "accumulate", 4, interrupt)
    with pytest.raises(SystemExit, match="130"):
        train(data, out, "--overwrite", "--width", 8)
    assert contents(out).items() > contents(finished).items()
    main("owincanet", ["--resume", "--out", str(out)])
    assert load(out).config.width == json.loads((out / "config.json").read_text())["width"] == 8
    assert (sorted(os.listdir(out)), saved_state(out)["settings"]["width"]) == (
        sorted(os.listdir(finished)),
        8,
    )


def test_a_second_run_in_one_folder_is_refused(data, finished, tmp_path, monkeypatch):
    def intrude():
        for more in ([], ["--resume"], ["--overwrite"]):
            with pytest.raises(UserError, match="another run is writing"):
                train(data, tmp_path, *more)

    on_call(monkeypatch, Trainer, "accumulate", 1, intrude)
    assert_same_run(train(data, tmp_path), finished)


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_photo_damaged_during_the_run_costs_no_step(data, finished, tmp_path, monkeypatch, ahead):
    copy, out = shutil.copytree(data, tmp_path / "data"), tmp_path / "out"
    photo = make_splits(Sources([copy]), Sources(), 0.05, 1).train[2].image
    monkeypatch.setitem(loop.STEPS_AHEAD, "cpu", ahead)
    on_call(monkeypatch, Trainer, "accumulate", 1, lambda: photo.write_bytes(b"damaged"))
    with pytest.raises(
        UserError, match=rf"(?s){photo.name} cannot be read.*saved at step.*--accept-changed-data"
    ):
        train(copy, out, "--cache-gb", 0, "--epochs", 9, "--workers", 1)
    saved = saved_state(out)
    assert saved["trainer"]["step"] > 0
    photo.unlink()
    resume = ["--resume", "--out", str(out), "--epochs", str(len(saved["history"]["epochs"]) + 1)]
    with pytest.raises(UserError, match="--accept-changed-data"):
        main("owincanet", resume)
    main("owincanet", [*resume, "--accept-changed-data"])
    assert saved_state(out)["trainer"]["step"] == 2 * len(scores(out)["epochs"])


@pytest.mark.parametrize(
    ("owner", "name", "call", "step"), [(Trainer, "accumulate", 3, 2), (loop, "validate", 2, 6)]
)
def test_any_failure_saves_first(data, finished, tmp_path, monkeypatch, owner, name, call, step):
    on_call(monkeypatch, owner, name, call, lambda: torch.empty(2**58))
    with pytest.raises(UserError, match=f"(?s)out of memory; lower --micro-batch-size.*saved at step {step}"):
        train(data, tmp_path)
    assert_same_run(train(data, tmp_path, "--resume"), finished)


def test_ctrl_c_that_also_ends_the_reader_of_the_output(data, tmp_path):
    command = [*script("owincanet"), *flags(data, tmp_path, "--epochs", 999)]
    with subprocess.Popen(
        command, env=same_threads(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        next(line for line in run.stdout if line.startswith(b"Epoch 1/"))
        run.stdout.close()
        run.send_signal(signal.SIGINT)
    assert run.returncode == 130
    assert saved_state(tmp_path)["trainer"]["step"] >= 3
    assert (tmp_path / "config.json").exists()


def test_a_device_by_its_name(data, tmp_path):
    assert resolve("fsel", ["--device", "cuda:1"])[1].running.device == "cuda:1"
    with pytest.raises(UserError, match="'cuda:99' cannot be used"):
        train(data, tmp_path, "--device", "cuda:99")


def test_a_list_of_folders_may_be_given_in_parts():
    line = "--images a --masks b --seed 1 --images=c d --masks e f"
    found = resolve("fsel", line.split())[1].data
    assert ["".join(map(str, paths)) for paths in (found.images, found.masks)] == ["acd", "bef"]
