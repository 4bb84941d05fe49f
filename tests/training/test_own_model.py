"""Registered models, a loss of one's own, and training from Python."""

import json
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
import torch
from PIL import Image
from test_train_safety import with_labels
from training_helpers import resolve, same_weights, scores, write_set

import owinca_train
from owinca_models import (
    FSEL,
    Detector,
    DetectorConfig,
    OWinCANet,
    OWinCANetConfig,
    WeightsError,
    create_model,
    load,
    register_model,
    save,
)
from owinca_models.config import CONFIGS
from owinca_models.factory import MODELS
from owinca_train import cli
from owinca_train.data.synthetic import SCENES
from owinca_train.errors import UserError
from owinca_train.training import recipes

SMALL = {"backbone": "test_resnet", "size": 64, "width": 16, "heads": 2}
SHORT = SMALL | {"pretrained": False, "device": "cpu", "batch_size": 4, "epochs": 1, "precision": "fp32"}


@pytest.fixture(autouse=True)
def forget_registrations():
    known = set(MODELS)
    yield
    for name in MODELS.keys() - known:
        del MODELS[name], CONFIGS[name]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    yield import_module("own_model")
    del sys.modules["own_model"]


class Plain(Detector):
    """It has no use for `width`."""

    def __init__(self, config, pretrained=False):
        super().__init__(config, pretrained)
        self.attention = torch.nn.Conv2d(self.channels[0], 2, 1)

    def decode(self, features):
        return list(self.attention(features[0]).split(1, 1))


def test_the_example_trains_resumes_and_serves_every_command_at_an_oblong_size(
    example, data, tmp_path, skip_onnx
):
    settings = SHORT | {"data": str(data), "size": (64, 96), "schedule": "constant", "guidance": [[4, 3]]}
    whole = example.demonstrate(**settings | {"epochs": 2}, out=tmp_path / "whole")
    weights = example.demonstrate(**settings, out=str(out := tmp_path / "parts"))
    assert weights == out / "model.safetensors"
    with pytest.raises(UserError, match="its own loss, structure_and_distance"):
        cli.dispatch(["train", "refined", "--resume", "--out", str(out)])
    with pytest.raises(UserError, match="loss was structure_and_distance, not <lambda>"):
        owinca_train.train("refined", resume=True, out=out, loss=lambda outputs, mask: 0)
    example.demonstrate(resume=True, out=out, epochs=2)
    assert same_weights(out / "last.safetensors", whole.with_name("last.safetensors"))

    model = load(weights)
    assert (type(model), model.config.refiner_width, model.config.size) == (example.Refined, 4, (64, 96))
    photo, test = data / "images/p0.jpg", write_set(tmp_path / "test", 2, prefix="t")
    for command in (
        ["predict", weights, photo, "--out", tmp_path],
        ["visualize", weights, photo, "--out", tmp_path],
        ["eval", "--weights", weights, "--data", test, "--json", tmp_path / "scores.json"],
    ):
        assert not cli.dispatch(list(map(str, command)))
    assert Image.open(tmp_path / "p0.png").size == Image.open(photo).size
    assert (tmp_path / "p0_attention.png").exists()
    assert 0 < json.loads((tmp_path / "scores.json").read_text())["mae"] < 1
    if not skip_onnx:
        import onnx

        assert not cli.dispatch(["export", str(weights), "--out", str(tmp_path / "model.onnx")])
        sides = onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim[2:]
        assert [side.dim_value for side in sides] == [64, 96]

    del MODELS["refined"], CONFIGS["refined"]
    with pytest.raises(WeightsError, match=r"'refined', which is not registered.*owinca_train.cli.main"):
        load(weights)


def test_a_model_from_scratch_trains_on_the_given_loss_and_is_drawn(tmp_path, monkeypatch):
    register_model("plain")(Plain)
    for split in SCENES:
        monkeypatch.setitem(SCENES, split, 2)
    weights = owinca_train.train(
        "plain", out=tmp_path, epochs=1, width=20, device="cpu", loss=lambda maps, mask: 0 * maps[1].sum() + 7
    )
    assert scores(tmp_path)["epochs"][0]["loss"] == 7
    assert load(weights).training_record["recipe"]["loss"] == "<lambda>"
    cli.dispatch(["visualize", str(weights), str(tmp_path / "samples.png"), "--out", str(tmp_path)])
    assert (tmp_path / "samples_stages.png").exists()


def test_own_options_are_flags_and_the_recipe_is_the_parents(example, capsys):
    config = resolve("refined", ["--data", "x", "--refiner-width", "3"]).config
    assert (config.network.refiner_width, config.recipe) == (3, recipes.PAPERS["owincanet"].recipe)
    with pytest.raises(SystemExit, match="0"):
        cli.dispatch(["train", "refined", "--help"])
    assert "--refiner-width" in capsys.readouterr().out
    register_model("wider")(type("Wider", (FSEL,), {}))
    assert resolve("wider", ["--data", "x"]).config.recipe == recipes.PAPERS["fsel"].recipe


def test_what_could_not_be_loaded_is_not_saved(example, tmp_path):
    class Mine(OWinCANet):
        pass

    model, path = Mine(OWinCANetConfig(**SMALL)), tmp_path / "model.safetensors"
    with pytest.raises(TypeError, match=r"Mine is not registered.*register_model"):
        save(model, path)
    with pytest.raises(TypeError, match="without the options refiner_width"):
        save(OWinCANet(example.RefinedConfig(**SMALL)), path)
    assert not path.exists()
    register_model("mine")(Mine)
    save(model, path)
    assert type(load(path)) is Mine


def test_a_definition_can_be_run_again():
    first, second = (register_model("again")(type("Again", (Plain,), {})) for _ in range(2))
    assert type(create_model("again", **SMALL)) is second is not first


class Undecorated(DetectorConfig):
    depth: int = 1


@dataclass(frozen=True)
class WithPath(DetectorConfig):
    table: Path | None = None


@pytest.mark.parametrize(
    ("name", "config", "parent", "message"),
    [
        ("fsel", None, Plain, "taken by owinca_models.fsel"),
        ("../up", None, Plain, "name must be"),
        (Plain, None, Plain, "name must be"),
        ("mine", None, torch.nn.Module, "subclass of Detector"),
        ("mine", DetectorConfig, FSEL, "subclass of FSELConfig"),
        ("mine", Undecorated, Plain, "@dataclass"),
        ("mine", WithPath, Plain, "cannot hold the option table"),
    ],
)
def test_a_bad_registration_says_why(name, config, parent, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_model(name, config)(type("Mine", (parent,), {}))
    assert MODELS["fsel"] is FSEL
    assert "mine" not in MODELS | CONFIGS


def test_an_option_cannot_take_a_training_flags_name():
    @dataclass(frozen=True)
    class Clashing(DetectorConfig):
        crop: float = 0.5

    register_model("clashing", Clashing)(type("Mine", (Plain,), {}))
    with pytest.raises(UserError, match="named like training's own: crop"):
        owinca_train.train("clashing")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "do not exist: epoch; did you mean epochs"),
        ({"epochs": "3"}, "epochs must be a whole number, got '3'"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"lr": True}, "lr must be a number"),
        ({"hflip": "no"}, "hflip must be True or False"),
        ({"size": (64, 64, 64)}, "size must be"),
        ({"preset": "fast"}, "preset must be one of 'paper'"),
        ({"data": [3]}, "data must be"),
        ({"data": []}, "--data needs a folder"),
        ({"epochs": 0}, "--epochs must be 1 or more"),
        ({"steps": 5}, "either --epochs or --steps"),
        ({"loss": "bce"}, "loss must be a function"),
        ({"loss": lambda outputs: 0}, "arguments outputs, mask$"),
        ({"loss": lambda outputs, mask: outputs[0] - mask}, "one number"),
    ],
)
def test_a_bad_keyword_is_named_and_leaves_nothing(data, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        owinca_train.train("owincanet", **SHORT | {"data": data, "out": tmp_path / "out"} | settings)
    assert not (tmp_path / "out").exists()


def test_an_unknown_model_and_a_loss_that_would_learn_from_void_are_refused(tmp_path):
    with pytest.raises(UserError, match="one of fsel, owincanet, got 'unet'"):
        owinca_train.train("unet")
    settings = SHORT | {"data": with_labels(tmp_path / "data"), "mask_object": 1, "out": tmp_path / "out"}
    with pytest.raises(UserError, match="outputs, mask, valid, since the masks have void"):
        owinca_train.train("fsel", **settings, loss=lambda outputs, mask: 0)
