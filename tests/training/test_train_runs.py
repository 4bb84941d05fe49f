"""Whole runs through the command line's entry point."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import (
    SHARED,
    flags,
    same_weights,
    saved_state,
    scores,
    script,
    train,
    write_set,
)

from owinca_models import WeightsError, load
from owinca_train import cli, progress
from owinca_train.data import synthetic
from owinca_train.data.audit import digest
from owinca_train.errors import UserError
from owinca_train.metrics import KEYS
from owinca_train.provenance import Provenance
from owinca_train.training import gradients, loop
from owinca_train.training.command import main


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("runs") / "first")


def test_a_run_leaves_weights_scores_curves_and_a_picture(run):
    assert load(run / "model.safetensors").config.size == load(run / "last.safetensors").config.size == 64
    assert [set(epoch["validation"]) for epoch in scores(run)["epochs"]] == [{*KEYS, "images"}] * 2
    assert np.asarray(Image.open(run / "samples.png")).std() > 0
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events.Scalars("train/lr")] == pytest.approx(
        [1e-4] * 3 + [1e-4 * 0.5**0.9] * 3
    )
    assert len(events.Scalars("validation/s_measure")) == len(events.Images("samples")) == 2


def test_a_run_lists_the_images_that_it_held_out(data, run):
    listed = set(map(Path, (run / "held-out.txt").read_text().splitlines()))
    trained = Provenance.of(load(run).training_record)
    assert len(listed) == 1
    assert listed == {path for path in data.glob("images/*") if not trained.has_seen(digest(path))}


def test_weights_record_their_data_recipe_and_scores_and_no_path(data, run):
    record, saved = load(run / "last.safetensors").training_record, (run / "config.json").read_text()
    assert (record["data"], record["epoch"]) == (["blocks"], 2)
    assert record["scores"] == scores(run)["epochs"][1]["validation"]
    assert {"lr", "seed", "hflip", "precision"} <= record["recipe"].keys()
    assert record["recipe"].items() <= json.loads(saved).items()
    assert "/" not in json.dumps(record)


def test_fine_tuned_weights_name_the_earlier_data_but_never_the_home_folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := write_set(tmp_path / "alice", 2)))
    more = ("--init", run, "--data", write_set(tmp_path / "moths", 2), "--val-fraction", 0, "--epochs", 1)
    record = load(train(home, tmp_path / "out", *more)).training_record
    assert (record["data"], record["epoch"], record["scores"]) == (["blocks", "moths", "unnamed"], 1, None)


def test_a_run_repeats_from_its_file_but_not_with_another_seed(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main("owincanet", ["--config", str(run / "config.json")])
    assert same_weights(run / "last.safetensors", "runs/owincanet/last.safetensors")
    main("owincanet", ["--config", str(run / "config.json"), "--seed", "1"])
    assert not same_weights(run / "last.safetensors", "runs/owincanet-2/last.safetensors")


def test_validation_agrees_with_owinca_eval(data, tmp_path):
    val = write_set(tmp_path / "val", 3, prefix="v")
    out = train(
        data, tmp_path / "out", "--val-images", val / "images", "--val-masks", val / "masks", "--epochs", 1
    )
    cli.dispatch(
        ["predict", str(out / "model.safetensors"), str(val / "images"), "--out", str(tmp_path / "p")]
    )
    cli.dispatch(
        [
            "eval",
            "--pred",
            str(tmp_path / "p"),
            "--gt",
            str(val / "masks"),
            "--json",
            str(tmp_path / "s.json"),
        ]
    )
    wanted, found = json.loads((tmp_path / "s.json").read_text()), scores(out)["epochs"][0]["validation"]
    assert [found[key] for key in KEYS] == pytest.approx([wanted[key] for key in KEYS], abs=1e-6)


def test_the_best_epoch_is_kept_beside_the_last(data, run, tmp_path, monkeypatch):
    values = iter([0.9, 0.1])
    monkeypatch.setattr(loop, "validate", lambda *_: dict.fromkeys(KEYS, next(values)))
    out = train(data, tmp_path / "two")
    monkeypatch.undo()
    assert scores(out)["best_epoch"] == load(out).training_record["epoch"] == 1
    assert same_weights(out / "last.safetensors", run / "last.safetensors")
    assert same_weights(
        out / "model.safetensors", train(data, tmp_path / "one", "--epochs", 1) / "last.safetensors"
    )


@pytest.mark.parametrize(("score", "epoch"), [("mae", 1), ("boundary_iou", 2)])
def test_any_score_can_pick_the_best_epoch(data, tmp_path, monkeypatch, score, epoch):
    found = iter(dict.fromkeys(KEYS, epoch / 10) | {"s_measure": 0.5} for epoch in (1, 2))
    monkeypatch.setattr(loop, "validate", lambda *_: next(found))
    out = train(data, tmp_path, "--best-by", score, "--size", 32)
    assert scores(out)["best_epoch"] == load(out).training_record["epoch"] == epoch


def test_no_validation_a_batch_larger_than_the_data_and_plain_progress(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    out = train(data, tmp_path, "--val-fraction", 0, "--batch-size", 12, "--size", 32, model="fsel")
    assert same_weights(out / "model.safetensors", out / "last.safetensors")
    text = capsys.readouterr().out
    assert "Training on 10 images, validating on 0" in text
    assert any(
        "run 50%" in line and "images/s" in line and line.endswith("left") for line in text.split("\n")
    )
    assert "\x1b" not in text


def test_an_earlier_run_is_replaced_only_when_asked_and_by_a_good_command(data, tmp_path):
    out = train(data, tmp_path, "--epochs", 1)
    (out / "notes.txt").write_text("mine")
    before = (out / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="holds an earlier run"):
        train(data, out)
    with pytest.raises(UserError, match="backbone"):
        train(data, out, "--overwrite", "--backbone", "nothing")
    with pytest.raises(UserError, match="would delete --init"):
        train(data, out, "--overwrite", "--init", out / "model.safetensors")
    assert (out / "model.safetensors").read_bytes() == before
    train(data, out, "--overwrite", "--epochs", 1, "--seed", 1)
    assert (out / "model.safetensors").read_bytes() != before
    assert (out / "notes.txt").read_text() == "mine"


def test_fine_tuning_takes_the_network_and_weights_from_the_file(data, run, tmp_path, capsys):
    start = ["--data", str(data), "--init", str(run / "last.safetensors"), "--device", "cpu", "--epochs", "1"]
    main("owincanet", [*start, "--out", str(tmp_path / "a"), "--lr", "1e-9", "--size", "32", "--seed", "3"])
    said = capsys.readouterr().out
    assert "Fine-tuning with --preset finetune" in said
    assert "Learning rate 1e-09 (--lr), and 1e-11 in the backbone (--backbone-lr-scale 0.01)" in said
    source, tuned = load(run / "last.safetensors"), load(tmp_path / "a/model.safetensors")
    assert (tuned.config.backbone, tuned.config.width, tuned.config.size) == ("test_resnet", 16, 32)
    torch.testing.assert_close(list(tuned.parameters()), list(source.parameters()))
    with pytest.raises(UserError, match="another --width"):
        main("owincanet", [*start, "--out", str(tmp_path / "b"), "--width", "32"])
    with pytest.raises(UserError, match="holds owincanet, not fsel"):
        main("fsel", start)


@pytest.mark.parametrize(("model", "preset"), [("fsel", "quick"), ("owincanet", "best")])
def test_a_preset_trains_its_own_network_and_saves_its_length_in_epochs(
    data, tmp_path, monkeypatch, model, preset
):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options | {"depth": 3}))
    line = f"--data {data} --out {tmp_path} --no-pretrained --size 32 --steps 3 --device cpu"
    main(model, [*line.split(), "--preset", preset])
    assert load(tmp_path).config.backbone == "vit_base_patch14_dinov2.lvd142m"
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["epochs"], saved["steps"], saved_state(tmp_path)["trainer"]["step"]) == (1, None, 3)


def test_the_quick_preset_fine_tunes_the_files_network_and_resumes(data, run, tmp_path):
    line = (
        f"--data {data} --out {tmp_path} --preset quick --init {run}/last.safetensors --device cpu --resume"
    )
    for length, steps in (("--steps 4", 3), ("--steps 4", 3), ("--steps 5", 6), ("--epochs 3", 9)):
        main("owincanet", f"{line} {length}".split())
        assert saved_state(tmp_path)["trainer"]["step"] == steps
    assert load(tmp_path).config == load(run).config


def test_backbone_weights_come_from_a_file_when_the_download_fails(data, tmp_path, monkeypatch):
    def offline(*_args, **_options):
        raise OSError("no network")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", offline)
    with pytest.raises(WeightsError, match="--backbone-weights"):
        train(data, tmp_path / "out", "--pretrained")
    assert not (tmp_path / "out").exists()
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, tmp_path / "b.safetensors")
    out = train(
        data, tmp_path / "out", "--backbone-weights", tmp_path / "b.safetensors", "--lr", 1e-9, "--epochs", 1
    )
    torch.testing.assert_close(
        load_file(out / "model.safetensors")["backbone.conv1.0.weight"], state["conv1.0.weight"]
    )


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_run_that_turns_non_finite_stops_and_keeps_its_checkpoint(data, tmp_path, monkeypatch, fault):
    real, calls = gradients.structure_loss, iter(range(1, 99))

    def failing(outputs, mask):
        loss = real(outputs, mask)
        if next(calls) == 5:
            outputs[0].register_hook(lambda grad: grad * torch.nan)
            return loss * torch.inf if fault == "loss" else loss
        return loss

    monkeypatch.setattr(gradients, "structure_loss", failing)
    with pytest.raises(UserError, match=r"not finite.*last good state"):
        train(data, tmp_path, "--checkpoint-minutes", 0)
    state = saved_state(tmp_path)["trainer"]
    assert state["step"] == 4
    assert all(value.isfinite().all() for value in state["model"].values())


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--size", 32, "--batch-size", 1], "--batch-size"),
        (["--heads", 5], "heads"),
        (["--windows", 3, 3, 3], "window"),
        (["--backend", "triton"], "--backend triton"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_blocks_nothing(data, tmp_path, monkeypatch, more, message):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match=message):
        train(data, tmp_path, *more)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_the_script_reports_bad_input_without_a_traceback(data, tmp_path):
    result = subprocess.run(
        [*script("fsel"), *flags(data, tmp_path, "--size", 50)], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr == "error: --size must be a multiple of 32, up to 4096, not 50\n"


def test_a_second_demo_leaves_the_first_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(synthetic, "SCENES", {"train": 8, "val": 2, "test": 2})
    demo = ["--epochs", "1", "--device", "cpu"]
    main("fsel", demo)
    first = tmp_path / "runs/fsel-demo/model.safetensors"
    written = first.stat().st_mtime_ns
    main("fsel", demo)
    assert first.stat().st_mtime_ns == written
    assert set(scores(tmp_path / "runs/fsel-demo-2")["synthetic_test"]) == {"untrained", "trained"}
    assert "SYNTHETIC DEMO" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "args"),
    [
        ("owincanet", ["--epochs", "1"]),
        pytest.param("owincanet", [], marks=pytest.mark.slow),
        pytest.param("fsel", [], marks=pytest.mark.slow),
    ],
)
def test_the_demo_learns(tmp_path, model, args):
    main(model, [*args, "--out", str(tmp_path), "--device", "cpu"])
    results = scores(tmp_path)["synthetic_test"]
    assert results["untrained"]["iou"] < 0.25
    assert results["trained"]["iou"] > 0.5


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real data sets")
def test_real_photos_with_jpeg_masks(tmp_path):
    out = train(SHARED / "Kvasir-sample", tmp_path, "--epochs", 1)
    assert 0 < scores(out)["epochs"][0]["validation"]["s_measure"] < 1
