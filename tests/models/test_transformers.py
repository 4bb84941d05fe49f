import pytest
import timm
import torch
from safetensors.torch import save_file

from owinca_models import WeightsError, create_model, load, save

DINOV2, DINOV3 = "vit_small_patch14_reg4_dinov2", "vit_small_patch16_dinov3"


@pytest.fixture(autouse=True)
def shallow(monkeypatch):
    """The real architectures, with three blocks in place of twelve."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **{"depth": 3} | options))


def small(backbone, model="owincanet", **options):
    torch.manual_seed(0)
    return create_model(model, backbone, **{"size": 64, "width": 16, "heads": 2} | options)


def gradients(model, images):
    model.zero_grad()
    torch.manual_seed(0)  # some have dropout
    sum(x.square().mean() for x in model(images, aux=True)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("backbone", "model"),
    [
        (DINOV2, "owincanet"),
        (DINOV3, "fsel"),
        ("test_vit3", "fsel"),  # pools by attention
        ("eva02_tiny_patch14_224", "owincanet"),
        ("deit_tiny_distilled_patch16_224", "owincanet"),
        ("vit_relpos_small_patch16_224", "owincanet"),  # is built for one size
    ],
)
def test_every_parameter_trains_and_checkpointing_changes_nothing(backbone, model):
    network, images = small(backbone, model), torch.randn(2, 3, 64, 64)
    plain = gradients(network, images)
    assert [name for name, gradient in plain.items() if gradient is None] == []
    network.set_grad_checkpointing()
    assert all("forward" in vars(block) for block in network.backbone.transformer.blocks)
    torch.testing.assert_close(gradients(network, images), plain)


@pytest.mark.parametrize("backbone", [DINOV2, DINOV3])
def test_a_token_covers_16_pixels_at_any_size(backbone):
    model = small(backbone).eval()
    for height, width in ((32, 32), (96, 160), (224, 64)):
        maps = model.encode(torch.randn(1, 3, height, width))
        wanted = [(c, height // s, width // s) for c, s in zip(model.channels, (4, 8, 16, 32), strict=True)]
        assert [x.shape[1:] for x in maps] == wanted


def test_level_3_ends_with_timms_own_tokens(tmp_path):
    source = timm.create_model(DINOV2, dynamic_img_size=True, num_classes=5).eval()
    save_file(source.state_dict(), tmp_path / "b.safetensors")
    model = small(DINOV2, pretrained=tmp_path / "b.safetensors").eval()
    images = torch.randn(1, 3, 64, 96)
    tokens = source.forward_features(torch.nn.functional.interpolate(images, (56, 84), mode="bilinear"))
    torch.testing.assert_close(model.encode(images)[2][:, 384:].flatten(2).mT, tokens[:, 5:])


@pytest.mark.parametrize("depth", [2, 4])
def test_a_file_of_another_depth_is_refused(tmp_path, depth):
    save_file(timm.create_model("test_vit", depth=depth).state_dict(), tmp_path / "b.safetensors")
    with pytest.raises(WeightsError, match="does not hold weights"):
        small("test_vit", pretrained=tmp_path / "b.safetensors")


def test_weights_load_and_fit_a_model_of_another_size(tmp_path):
    model, images = small(DINOV2, "fsel", drop_path=0.2).eval(), torch.randn(1, 3, 64, 64)
    save(model, tmp_path / "model.safetensors")
    larger = small(DINOV2, "fsel", size=128).eval()
    larger.load_state_dict(load(tmp_path / "model.safetensors").state_dict())
    assert torch.equal(larger(images), model(images))


def test_plain_attention_equals_the_fused_kernel():
    model, images = small(DINOV3), torch.randn(2, 3, 64, 64)
    fused = model.encode(images)
    model.backbone.set_fused_attention(False)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(model.encode(images), fused, rtol=1e-4, atol=1e-4)
    assert not [event for event in profile.events() if "scaled_dot_product" in event.name]


def test_drop_path_acts_in_training_alone():
    model, images = small("test_vit", drop_path=0.9), torch.randn(8, 3, 64, 64)
    assert not torch.equal(model(images), model(images))
    assert torch.equal(model.eval()(images), model(images))


@pytest.mark.onnx
@pytest.mark.parametrize("backbone", [DINOV2, pytest.param(DINOV3, marks=pytest.mark.slow)])
def test_export(tmp_path, backbone):
    from owinca_train.deploy.export import export_onnx

    assert export_onnx(small(backbone, guidance=((3, 1),)), tmp_path / "model.onnx") < 1e-4
