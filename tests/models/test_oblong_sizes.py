import pytest
import torch

from owinca_models import create_model, load, save


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        ("fsel", "test_resnet"),
        ("fsel", "test_vit"),
        ("owincanet", "swin_tiny_patch4_window7_224"),
        ("owincanet", "vit_relpos_small_patch16_224"),  # is built for one size
    ],
)
def test_a_model_learns_saves_and_loads_at_a_height_and_a_width(name, backbone, tmp_path):
    model, images = create_model(name, backbone, size=[64, 96], width=16, heads=2), torch.randn(2, 3, 64, 96)
    (logits := model(images)).sum().backward()
    assert logits.shape == (2, 1, 64, 96)
    assert next(model.backbone.parameters()).grad.isfinite().all()
    save(model, tmp_path / "model.safetensors")
    loaded = load(tmp_path)
    assert loaded.config.size == loaded.config.shape == (64, 96)
    assert torch.equal(loaded(images), model.eval()(images))


def test_a_square_has_one_number():
    config = create_model("owincanet", "test_resnet", size=(64, 64), width=16).config
    assert (config.size, config.shape) == (64, (64, 64))


@pytest.mark.parametrize("size", [(64, 70), (0, 64), (64,), (64, 64, 64), 64.0, (64, 16384)])
def test_a_bad_size_is_named(size):
    with pytest.raises(ValueError, match="size must be"):
        create_model("fsel", "test_resnet", size=size)
