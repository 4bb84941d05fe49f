"""Each archive in tests/formats holds a one-epoch run of both models, its generated data, and its logits.

Their tensors were overwritten with repeats of their first values, so that they compress.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from training_helpers import saved_state, scores, train, write_set

from owinca_models import load, save, weights
from owinca_models.config import IMAGENET
from owinca_train import cli
from owinca_train.data import version1
from owinca_train.errors import UserError
from owinca_train.training import checkpoint, session
from owinca_train.training.command import main


@pytest.mark.parametrize("name", ["fsel", "owincanet"])
@pytest.mark.parametrize("version", range(1, max(weights.FORMAT_VERSION, checkpoint.FORMAT_VERSION) + 1))
def test_a_released_run_loads_and_resumes(version, name, tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "formats" / f"{version}.tar.xz", tmp_path, filter="data"
    )
    run, recorded = tmp_path / name, torch.load(tmp_path / f"{name}.pt")
    torch.testing.assert_close(load(run).double()(recorded["images"].double()), recorded["logits"])

    before = saved_state(run)["trainer"]
    resume = ["--resume", "--out", str(run), "--data", str(tmp_path / "data"), "--epochs", "2"]
    with pytest.raises(UserError, match="--warmup was"):  # a setting that version 1 did not always hold
        main(name, [*resume, "--warmup", "0.5"])
    main(name, resume)
    after = saved_state(run)["trainer"]
    assert [epoch["epoch"] for epoch in scores(run)["epochs"]] == [1, 2]
    assert {int(state["step"]) for state in after["optimizer"].values()} == {2 * before["step"]}
    # Adam's state is matched to the parameters by position.
    assert list(after["model"]) == list(before["model"])
    shapes = [parameter.shape for parameter in load(run).parameters()]
    for state in (before, after):
        moments = [state["optimizer"][index]["exp_avg"] for index in range(len(shapes))]
        assert [torch.atleast_1d(x).shape for x in moments] == shapes  # version 1 had a scalar α


def test_a_run_of_version_1_keeps_its_folders_masks_photos_and_normalisation(tmp_path, monkeypatch):
    """It trained on `holdout` too, took 255 for the object, and clipped a float photo to 1."""
    data, out = write_set(tmp_path / "data/train", 3).parent, tmp_path / "out"
    write_set(data / "holdout", 1, prefix="h")
    (data / "holdout/images/h0.jpg").unlink()
    Image.fromarray(np.full((40, 48), 90, np.float32)).save(data / "holdout/images/h0.tif")
    labels = np.resize(np.array([0, 1, 255], np.uint8).repeat(16), (40, 48))
    Image.fromarray(labels).save(data / "holdout/masks/h0.png")
    with monkeypatch.context() as patch:
        patch.setattr(session, "make_splits", lambda *args: version1.make_splits(*args[:3]))
        train(data, out, "--epochs", 1, "--val-fraction", 0)
    state = {
        name: value for name, value in saved_state(out).items() if name not in ("origin", "steps_per_epoch")
    }
    torch.save(state | {"format_version": 1}, out / "checkpoint.pt")

    model = load(out)
    model.training_record = {}
    save(model, out / "model.safetensors")
    with pytest.raises(UserError, match="trained on 1 of the 1"):
        cli.dispatch(["eval", "--weights", str(out), "--data", str(data / "holdout")])

    used, cache = [], session.Cache
    monkeypatch.setattr(session, "Cache", lambda pairs, *rest: used.append(pairs) or cache(pairs, *rest))
    for epochs in ("2", "3"):  # the second time, from a checkpoint of today's format
        main("owincanet", ["--resume", "--out", str(out), "--epochs", epochs])
        (odd,) = (pair for pair in used.pop() if pair.image.stem == "h0")
        assert np.array_equal(odd.read_mask(), (labels == 255) * 255)
        assert (odd.read_image() == 255).all()
        assert load(out).config.std == IMAGENET["std"]
