import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from test_weights import rewrite

from owinca_models import WeightsError, create_model, load, save
from owinca_models.config import IMAGENET


def small(backbone, **options):
    return create_model("owincanet", backbone, **{"size": 64, "width": 16, "heads": 2} | options)


def saved(path, network):
    save_file(network.state_dict(), path)
    return path


@pytest.mark.parametrize("options", [{}, {"num_classes": 0}, {"features_only": True}])
@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet"])
def test_a_backbone_loads_whole_with_or_without_its_classifier(tmp_path, name, options):
    source = timm.create_model(name, **options)
    values = {tensor.sum().item() for tensor in (p.data.normal_() for p in source.parameters())}
    backbone = small(name, pretrained=saved(tmp_path / "b.safetensors", source)).backbone
    assert {parameter.contiguous().sum().item() for parameter in backbone.parameters()} <= values


@pytest.mark.parametrize(("depths", "message"), [((1, 2, 1, 2), "lacks"), ((1, 2, 5, 2), "too many")])
def test_a_file_of_another_depth_is_refused(tmp_path, depths, message):
    path = saved(tmp_path / "b.safetensors", timm.create_model("test_convnext", depths=depths))
    with pytest.raises(WeightsError, match=rf"b\.safetensors does not hold.*{message}"):
        small("test_convnext", pretrained=path)


def test_a_file_with_nothing_of_the_backbone_is_refused(tmp_path):
    torch.save({}, tmp_path / "none.pth")
    saved(tmp_path / "other.safetensors", torch.nn.Linear(2, 2))
    (tmp_path / "empty.pth").touch()
    for name, message in (
        ("none.pth", "lacks"),
        ("other.safetensors", "lacks"),
        ("empty.pth", "an empty file"),
    ):
        with pytest.raises(WeightsError, match=message):
            small("test_resnet", pretrained=tmp_path / name)


def backbone_input(model, photo):
    mean, std = torch.tensor([*IMAGENET.values()])[..., None, None]
    seen = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.eval()((photo - mean) / std)
    return seen[0], (photo - mean) / std


def test_a_backbone_gets_its_own_normalisation_and_version_1_keeps_imagenets(tmp_path):
    photo, path = torch.rand(1, 3, 64, 64), tmp_path / "model.safetensors"
    torch.testing.assert_close(backbone_input(small("mobilevit_xxs"), photo)[0], photo)
    save(small("test_resnet"), path)
    torch.testing.assert_close(backbone_input(load(path), photo)[0], 2 * photo - 1)
    rewrite(path, format_version=1, config={"backbone": "test_resnet", "size": 64, "width": 16, "heads": 2})
    save(load(path), path)
    assert torch.equal(*backbone_input(load(path), photo))


def test_shared_tensors_are_saved(tmp_path):
    model = small("coat_lite_tiny")
    save(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("name", "message"),
    [("legacy_xception", "103"), ("inception_v3", "decoder needs"), ("halonet50ts", "made for size 256")],
)
def test_a_backbone_whose_maps_do_not_fit_is_refused_at_once(name, message):
    with pytest.raises(ValueError, match=f"backbone {name}.*{message}"):
        small(name, size=416, pretrained=True)
