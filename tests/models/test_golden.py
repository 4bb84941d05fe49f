"""FSEL against the recorded outputs of its authors' code."""

import copy

import pytest
import torch
from golden_cases import golden_case

from owinca_kernels import native, use_backend
from owinca_models import load
from owinca_models.fsel import authors
from owinca_train.losses import structure_loss

BACKBONES = {
    "resnet50_current": "resnet50",
    "res2net50_released": "res2net50d",
    "pvt_v2_b4_released": "pvt_v2_b4",
}
TAPS = {
    "JDPM": "locate",
    "ETB_5": "blocks.3",
    "ETB_4.conv1": "blocks.2.entry",
    "ETB_4.Module1.attn_F": "blocks.2.fsa",
    "ETB_4.Module1.attn_S": "blocks.2.ssa",
    "ETB_4.Module1.ffn": "blocks.2.ffn",
    "ETB_4": "blocks.2",
    "ETB_3": "blocks.1",
    "ETB_2": "blocks.0",
    "DRP_1": "parsers.2",
    "DRP_2": "parsers.1",
    "DRP_3": "parsers.0",
}
cpu = pytest.param(
    "cpu", torch.float32, marks=pytest.mark.skipif(bool(native.UNAVAILABLE), reason="not built")
)
each_backend = pytest.mark.parametrize(
    ("backend", "dtype"),
    [("reference", torch.float64), ("torch", torch.float64), ("torch", torch.float32), cpu],
)


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    models = {}

    def get(name, dtype):
        if name not in models:
            prefix = "module." if name.startswith("res2net") else ""
            path = tmp_path_factory.mktemp("golden") / "authors.pth"
            torch.save({prefix + key: value for key, value in golden_case(name).state.items()}, path)
            models[name] = load(path)
            path.unlink()
        return copy.deepcopy(models[name]).to(dtype)

    yield get
    golden_case.cache_clear()


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def sampled(maps):
    return torch.cat(maps[::-1], 1)[..., ::4, ::4]


@each_backend
@pytest.mark.parametrize("name", BACKBONES)
def test_inference(imported, name, backend, dtype):
    case, model, taps = golden_case(name), imported(name, dtype), {}
    assert (model.config.backbone, model.config.size, model.training) == (BACKBONES[name], 416, False)
    for theirs, ours in TAPS.items():
        hook = lambda _, __, out, key=f"tap/{theirs}": taps.update({key: taps.get(key, out[0, :4].clone())})  # noqa: E731
        model.get_submodule(ours).register_forward_hook(hook)
    with use_backend(backend), torch.no_grad():
        results = {"eval/logits": sampled(model(case.images.to(dtype), aux=True)), **taps}
    for key in (key for key in case.recorded if key.startswith(("eval/", "tap/"))):
        assert error(results[key], case.recorded[key]) < (1e-9 if dtype == torch.float64 else 2e-4), key


@each_backend
def test_training(imported, backend, dtype):
    case, model = golden_case("resnet50_current"), imported("resnet50_current", dtype).train()
    with use_backend(backend):
        maps = model(case.images.to(dtype), aux=True)
        loss = structure_loss(maps, case.masks.to(dtype))
        loss.backward()
    tolerance = 1e-9 if dtype == torch.float64 else 2e-4
    assert error(sampled(maps), case.recorded["train/logits"]) < tolerance
    assert error(loss, case.recorded["train/loss"]) < tolerance

    norms = dict(zip(case.state, case.recorded["train/grad_norms"][:, None], strict=True))
    expected = {key: norm for key, norm in authors.convert(norms)[1].items() if not norm.isnan()}
    parameters = dict(model.named_parameters())
    assert parameters.keys() == expected.keys()
    actual = torch.stack([parameters[key].grad.norm() for key in expected])
    wanted = torch.cat(list(expected.values()))
    if dtype == torch.float64:
        torch.testing.assert_close(actual, wanted, rtol=1e-9, atol=1e-11)
    assert error(actual, wanted) < (1e-9 if dtype == torch.float64 else 3e-3)

    after = {key.removeprefix("train/after/"): x for key, x in case.recorded.items() if "/after/" in key}
    assert len(after) == 16
    for key, variance in authors.convert(after)[1].items():
        assert error(model.get_buffer(key), variance) < tolerance, key
