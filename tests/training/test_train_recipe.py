"""AdamW, rates by layer, frozen blocks and weight averaging."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from test_train_resume import Killed, assert_same_run, kill, on_call
from test_train_step import prepare
from training_helpers import saved_state, scores, train, write_set

from owinca_train import Predictor
from owinca_train.data.layouts import find_sets
from owinca_train.errors import UserError
from owinca_train.training.team import Team
from owinca_train.training.trainer import Trainer
from owinca_train.training.validation import validate


def after_a_step(data, line):
    trainer, batches = prepare(data, "owincanet", line)
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.model.eval()  # as validation leaves it
    trainer.accumulate(batches)
    trainer.update()
    return trainer, before, trainer.model.state_dict()


def test_rates_fall_by_layer_and_new_layers_take_the_whole_rate(data):
    _, before, after = after_a_step(
        data, "--backbone test_vit --lr 0.01 --backbone-lr-scale 0.4 --layer-decay 0.5"
    )
    rates = {
        "to_level1.0.conv": 0.01,
        "transformer.norm": 0.004,
        "transformer.blocks.5.mlp.fc1": 0.004,
        "transformer.blocks.4.mlp.fc1": 0.002,
        "transformer.patch_embed.proj": 0.004 / 2**6,
    }
    for layer, rate in rates.items():  # Adam's first step moves a weight by the learning rate
        name = f"backbone.{layer}.weight"
        assert (after[name] - before[name]).abs().max() == pytest.approx(rate, rel=1e-2), name


def test_weight_decay_shrinks_matrices_alone(data):
    _, before, plain = after_a_step(data, "--lr 0.01")
    _, _, decayed = after_a_step(data, "--lr 0.01 --weight-decay 2")
    for name, value in before.items():
        torch.testing.assert_close(decayed[name], plain[name] - (0.02 * value if value.ndim > 1 else 0))


def test_frozen_blocks_keep_their_weights_and_statistics(data):
    _, before, after = after_a_step(data, "--frozen-blocks 2 --weight-decay 1")
    changed = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert changed >= {"layer3", "layer4"}
    assert not changed & {"conv1", "bn1", "layer1", "layer2"}
    with pytest.raises(UserError, match="--frozen-blocks must be at most 4 for test_resnet"):
        prepare(data, "owincanet", "--frozen-blocks 5")


@pytest.mark.parametrize(("ema", "kept"), [(0.99, 0.1), (0.05, 0.05)])
def test_the_average_is_the_written_formula(data, ema, kept):
    trainer, before, after = after_a_step(data, f"--lr 0.01 --ema {ema}")
    for name, value in trainer.result.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(value, kept * before[name] + (1 - kept) * after[name])


def test_a_run_with_every_part_resumes_and_saves_the_average_that_it_scored(data, tmp_path, monkeypatch):
    flags = ("--backbone", "test_vit", "--frozen-blocks", 2, "--layer-decay", 0.8, "--weight-decay", 0.1)
    flags += ("--ema", 0.9, "--drop-path", 0.3, "--lr", 0.01, "--val-data", val := tmp_path / "val")
    write_set(val, 2, prefix="v")
    whole = train(data, tmp_path / "whole", *flags)
    with monkeypatch.context() as patch:
        on_call(patch, Trainer, "update", 5, kill)
        with pytest.raises(Killed):
            train(data, tmp_path / "cut", *flags)
    assert_same_run(train(data, tmp_path / "cut", *flags, "--resume"), whole)

    name, last = "classifier.logits.weight", whole / "last.safetensors"
    assert not torch.equal(load_file(last)[name], saved_state(whole)["trainer"]["model"][name])
    found = validate(Predictor(last, device="cpu"), find_sets(val, "val")[0].pairs, Team("cpu"), threads=1)
    assert scores(whole)["epochs"][-1]["validation"] == pytest.approx(found, abs=1e-4)
