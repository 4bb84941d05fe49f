import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from owinca_models import WeightsError, create_model, load, save, weights

OPTIONS = {
    "fsel": {"inverse": "spatial", "ssa": False},
    "owincanet": {"guidance": ((4, 3), (3, 2)), "windows": (4, 6, 2), "reduce": "sum"},
}


def small(name="owincanet"):
    return create_model(name, "test_resnet", size=96, width=16, heads=2, **OPTIONS[name])


@pytest.fixture
def saved(tmp_path):
    save(small(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", OPTIONS)
def test_round_trip(name, tmp_path):
    model, images = small(name), torch.randn(2, 3, 64, 64)
    model(images)  # moves the running statistics
    save(torch.nn.DataParallel(model), tmp_path / "new folder" / "model.safetensors")
    random_state = torch.get_rng_state()
    loaded = load(tmp_path / "new folder")
    assert torch.equal(random_state, torch.get_rng_state())
    assert (loaded.config, loaded.training) == (model.config, False)
    assert torch.equal(loaded(images), model.cpu().eval()(images))


def test_a_failed_save_leaves_the_older_file(saved, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save(small("fsel"), saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert saved.read_bytes() == before


def test_a_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesFolder()}, tmp_path / "model.pth")
    with pytest.raises(WeightsError, match="holds code"):
        load(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def rewrite(path, drop=0, **changes):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["owinca"]) | changes
    state = {name: x.clone() for name, x in list(load_file(path).items())[drop:]}
    save_file(state, path, {"owinca": json.dumps(header)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "no weights file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged or incomplete"),
        (lambda path: save_file({"x": torch.ones(1)}, path), "names no model"),
        (lambda path: torch.save({"x": torch.ones(1)}, path), "neither"),
        (lambda path: rewrite(path, format_version=weights.FORMAT_VERSION + 1), "upgrade"),
        (lambda path: rewrite(path, drop=40), "does not match"),
        (lambda path: rewrite(path, config={"size": 320000}), "size must be at most"),
        (lambda path: rewrite(path, config={"width": 320000}), "no tensor has its width"),
        (lambda path: rewrite(path, config={"backbone": None}), "backbone must be"),
        (lambda path: rewrite(path, config={"std": [0, 1, 1]}), "std must be"),
        (lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch"), "ONNX"),
        (lambda path: rewrite(path, config={"backbone": "hf-hub:a/b", "width": 16}), "timm model name"),
    ],
)
def test_a_bad_file_is_named(saved, spoil, message):
    spoil(saved)
    with pytest.raises(WeightsError, match=message) as caught:
        load(saved)
    assert str(saved) in str(caught.value)


def test_only_a_prefixed_name_goes_to_the_hub(saved, monkeypatch):
    asked = []
    monkeypatch.setattr(weights, "hf_hub_download", lambda *names: asked.append(names) or saved)
    monkeypatch.chdir(saved.parent)
    assert load("hf-hub:someone/detector").name == "owincanet"
    for mistyped in (
        "runs/fsel",
        "someone/detector",
        "other/model.safetensors",
        "other/weights.pth",
        "a/b/c",
    ):
        with pytest.raises(WeightsError, match="no weights file"):
            load(mistyped)
    assert asked == [("someone/detector", "model.safetensors")]
