"""Both whole networks: their shortcuts, precisions and modes against their literal forms."""

import copy
import sys
from pathlib import Path

import pytest
import torch

from owinca_kernels import use_backend
from owinca_models import GraphedModel, create_model
from owinca_train.losses import structure_loss

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from bench_memory import peak_activations
from literal import LiteralNetwork, literal_loss

each_model = pytest.mark.parametrize("name", ["fsel", "owincanet"])


def small(name, backbone="test_resnet"):
    """Its batch norms have seen a batch, so that folding them changes something."""
    torch.manual_seed(0)
    model = create_model(name, backbone, size=64, width=16, heads=2)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.9
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
            torch.nn.init.normal_(module.bias, std=0.3)
    with torch.no_grad():
        model(torch.randn(4, 3, 64, 64))
    return model


def without_kinks(model):
    """One ReLU that rounding flips in a small map would move every earlier gradient by about 1%."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ReLU):
            module.__class__ = torch.nn.SiLU
        elif isinstance(module, torch.nn.BatchNorm2d) and not name.startswith("backbone"):
            torch.nn.init.constant_(module.weight, 0.2)
            torch.nn.init.constant_(module.bias, 1.5)
    return model


def batch(height=64, width=96):
    images = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(1))
    return images, (torch.nn.functional.avg_pool2d(images[:, :1], 9, 1, 4) > 0).float()


def step(model, images, mask, loss=structure_loss):
    """The loss, all gradients as one vector, and all running statistics as another."""
    model.zero_grad()
    value = loss(model(images, aux=True), mask)
    value.backward()
    grads = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return value.detach(), grads, torch.cat([buffer.flatten().double() for buffer in model.buffers()])


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@each_model
@pytest.mark.parametrize("shape", [(32, 32), (192, 224)], ids=["unfolded", "folded"])
def test_inference_equals_the_literal_network(name, shape):
    model, images = small(name).eval(), batch(*shape)[0]
    with torch.no_grad():
        actual = model(images, aux=True)
        with use_backend("reference"):
            expected = LiteralNetwork(model).double()(images.double(), aux=True)
        assert torch.equal(model(images), actual[0])
    assert [x.shape for x in actual] == [(2, 1, *shape)] * {"fsel": 5, "owincanet": 1}[name]
    assert error(torch.cat(actual), torch.cat(expected)) < 1e-4


@each_model
def test_training_step_equals_the_literal_network(name):
    model, (images, mask) = small(name), batch(192, 224)
    with use_backend("reference"):
        expected = step(LiteralNetwork(model).double(), images.double(), mask.double(), literal_loss)
    exact = step(copy.deepcopy(model).double(), images.double(), mask.double())
    assert max(map(error, exact, expected)) < 1e-9


@each_model
def test_float32_training_step_equals_float64(name):
    model, (images, mask) = without_kinks(small(name)), batch(192, 224)
    expected = step(copy.deepcopy(model).double(), images.double(), mask.double())
    loss, grads, statistics = map(error, step(model, images, mask), expected)
    assert max(loss, statistics) < 1e-4
    assert grads < 1e-3


@pytest.mark.parametrize("backbone", ["pvt_v2_b0", "resnet50", "res2net50d"])
def test_owincanet_trains_on_the_papers_backbones(backbone):
    model = small("owincanet", backbone)
    loss, grads, _ = step(model, *batch())
    assert loss.isfinite()
    assert grads.isfinite().all()
    assert all(parameter.grad.any() for parameter in model.lateral[0].norm.parameters())


@each_model
def test_inference_follows_changed_weights(name):
    model, (images, mask) = small(name), batch(128, 128)
    graphed = GraphedModel(model)
    for _ in range(2):
        with torch.no_grad():
            actual = graphed.eval()(images)
        assert error(actual, model(images)) < 1e-4  # with gradients on, nothing is folded
        step(model.train(), images, mask)
        torch.optim.Adam(model.parameters(), 1e-2).step()
        assert error(actual, model.eval()(images)) > 1e-2


@each_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_stays_finite_and_close(name, dtype):
    model, (images, mask) = small(name), batch(96, 96)
    with torch.no_grad():
        expected = model.eval()(images)
    mixed = copy.deepcopy(model)
    mixed.forward = torch.autocast("cpu", dtype)(mixed.forward)
    with torch.no_grad():
        assert error(mixed(images), expected) < 20 * torch.finfo(dtype).eps
    assert all(x.isfinite().all() for x in step(mixed.train(), images, mask))


@pytest.mark.parametrize("backbone", ["pvt_v2_b0", "test_convnext"])
def test_a_backbones_layer_norm_has_exact_gradients_under_autocast(backbone):
    """A sum in bfloat16 stops growing at 256."""
    norm = next(m for m in small("owincanet", backbone).modules() if isinstance(m, torch.nn.LayerNorm))
    with torch.autocast("cpu", torch.bfloat16):
        out = norm(torch.randn(9, *norm.normalized_shape * 3, dtype=torch.bfloat16))
    out.sum().backward()
    assert (norm.bias.grad == out.numel() / len(norm.bias)).all()


@pytest.mark.parametrize(
    ("name", "backbone"), [("fsel", "test_resnet"), ("owincanet", "pvt_v2_b0"), ("owincanet", "densenet121")]
)
def test_checkpointing_changes_nothing(name, backbone):
    model = small(name, backbone)
    recomputing = copy.deepcopy(model)
    recomputing.set_grad_checkpointing()
    assert max(map(error, step(recomputing, *batch()), step(model, *batch()))) < 1e-6


@each_model
def test_checkpointing_keeps_under_a_third_of_the_activations(name):
    """The peak is taken over both passes, so a block that is too large shows."""
    model = create_model(name, "pvt_v2_b2", size=256).to("meta")
    peaks = []
    for enable in (True, False):
        model.set_grad_checkpointing(enable)
        peaks.append(peak_activations(model, batch=32))
    assert peaks[0] <= peaks[1] / 3


@each_model
def test_compiles_as_one_graph(name):
    model, graphs = without_kinks(small(name)), []
    compiled = torch.compile(
        copy.deepcopy(model), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    assert max(map(error, step(compiled, *batch()), step(model, *batch()))) < 3e-3
    assert len(graphs) == 1


@pytest.mark.parametrize("shape", [(7, 5), (31, 64), (70, 33)])
def test_structure_loss_equals_five_literal_calls(shape):
    torch.manual_seed(0)
    outputs = [(4 * torch.randn(3, 1, *shape)).requires_grad_() for _ in range(5)]
    mask = torch.rand(3, 1, *shape).mul(3).sub(1).clamp(0, 1)
    mask[0] = 0
    actual, expected = structure_loss(outputs, mask), literal_loss(outputs, mask.double())
    assert error(actual, expected) < 1e-6
    assert (
        max(map(error, torch.autograd.grad(actual, outputs), torch.autograd.grad(expected, outputs))) < 1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "unet"}, "name must be one of"),
        ({"backbone": "no_such_net"}, "backbone must be a timm model"),
        ({"backbone": "levit_128s"}, "strides"),
        ({"size": 100}, "size must be a positive multiple of 32"),
        ({"windows": (8, 4, 2)}, "an option of fsel"),
        ({"name": "owincanet", "windows": (3, 4, 2)}, "window"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        create_model(**{"name": "fsel", "backbone": "test_resnet"} | options)


def test_bad_images_are_named():
    model = small("owincanet")
    with pytest.raises(ValueError, match="multiples of 32"):
        model(torch.zeros(1, 3, 64, 70))
    with pytest.raises(TypeError, match="normalised floating-point"):
        model(torch.zeros(1, 3, 64, 64, dtype=torch.uint8))
