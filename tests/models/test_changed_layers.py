"""Adapters, hooks, pruning and sharding reach every layer of both decoders."""

import ast
import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from test_networks import batch, each_model, error, small
from torch import nn
from torch.nn.utils import parametrize, prune

import owinca_kernels
import owinca_kernels.nn
from owinca_kernels import use_backend
from owinca_models import create_model

WEIGHTED = (nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.LayerNorm)


class Adapter(nn.Module):
    """Like peft's, it still shows the weights of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) * 0.5


class Halved(nn.Module):
    def forward(self, weight):
        return weight * 0.5


def halve(layer):
    for parameter in layer.parameters():
        parameter.data *= 0.5


def wrapped(model, name, layer):
    model.set_submodule(name, Adapter(layer))


def hooked(model, name, layer):
    layer.register_forward_hook(lambda _layer, _inputs, out: out * 0.5)


def pruned(model, name, layer):
    for key in dict(layer.named_parameters()):
        prune.custom_from_mask(layer, key, torch.ones_like(getattr(layer, key)))
        getattr(layer, f"{key}_mask").mul_(0.5)  # it takes effect only if the layer is called


def parametrized(model, name, layer):
    for key in dict(layer.named_parameters()):
        parametrize.register_parametrization(layer, key, Halved())


def decoder_layers(model):
    return [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, WEIGHTED) and not name.startswith("backbone")
    ]


@each_model
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("change", [wrapped, hooked, pruned, parametrized])
def test_a_changed_layer_is_called(name, change, backend):
    """Each change halves a layer's result, as halving its weights does. Every third layer has it in turn."""
    original, images = small(name).eval(), batch(128, 160)[0]
    for phase in range(3):
        expected, found = copy.deepcopy(original), copy.deepcopy(original)
        for _, layer in decoder_layers(expected)[phase::3]:
            halve(layer)
        for place in decoder_layers(found)[phase::3]:
            change(found, *place)
        with torch.no_grad(), use_backend(backend):
            assert error(torch.cat(found(images, aux=True)), torch.cat(expected(images, aux=True))) < 1e-4


@each_model
def test_a_hook_on_any_one_module_fires(name):
    model, images = small(name).eval(), batch(128, 160)[0][:1].repeat(2, 1, 1, 1)
    with torch.no_grad():
        features = model.encode(images)
        # One of each kind of place is enough: the four levels' blocks are alike.
        places = {
            key: m
            for key, m in model.named_modules()
            if not key.startswith(
                ("backbone", "blocks.1", "blocks.2", "blocks.3", "parsers.1", "parsers.2", "locate")
            )
        }
        for depth in range(5):  # a hook on a parent would turn off the fused paths that are under test
            chosen = {
                key: m
                for key, m in places.items()
                if key and key.count(".") == depth and not isinstance(m, nn.ModuleList)
            }
            fired = set()
            hooks = [
                m.register_forward_hook(lambda *_, key=key, fired=fired: fired.add(key))
                for key, m in chosen.items()
            ]
            model.decode(features)
            assert fired == chosen.keys()
            for hook in hooks:
                hook.remove()


def test_a_replaced_conv_keeps_its_own_geometry():
    model, images = small("fsel").eval(), batch()[0]
    model.blocks[0].fsa.project = nn.Conv2d(32, 16, 3, padding=1)
    model.blocks[0].ffn.depthwise = nn.Conv2d(
        16, 16, 3, padding=1, groups=16, padding_mode="reflect", bias=False
    )
    model.blocks[0].ssa.local.small = nn.Conv2d(16, 8, 3, padding=2, dilation=2, groups=8, bias=False)
    model.parsers[0].joint[0].norm = nn.GroupNorm(2, 16)
    called = copy.deepcopy(model)
    for _, layer in decoder_layers(called):
        layer.register_forward_hook(lambda *_: None)
    assert error(model(images), called(images)) < 1e-4


@each_model
@pytest.mark.parametrize("backbone", ["test_resnet", "pvt_v2_b0"])
def test_an_empty_batch(name, backbone):
    model = create_model(name, backbone, size=64, width=16, heads=2)
    maps = model(torch.zeros(0, 3, 64, 96), aux=True)
    assert [x.shape for x in maps] == [(0, 1, 64, 96)] * len(model(batch()[0], aux=True))
    maps[0].sum().backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


@each_model
def test_fsdp_shards_a_model(name):
    from torch.distributed.fsdp import fully_shard

    model, images = small(name), batch()[0]
    sharded = copy.deepcopy(model)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        for block in [*sharded.decoder_blocks()[::-1], sharded]:
            fully_shard(block, mesh=mesh)
        for network in (model, sharded):
            network(images, aux=True)[0].square().mean().backward()
        found = torch.cat([x.grad.full_tensor().flatten() for x in sharded.parameters()])
    finally:
        dist.destroy_process_group()
    assert error(found, torch.cat([x.grad.flatten() for x in model.parameters()])) < 1e-2


def test_the_models_import_only_public_names():
    public = {package.__name__: package.__all__ for package in (owinca_kernels, owinca_kernels.nn)}
    imports = [
        (node.module, alias.name)
        for path in (Path(__file__).parents[2] / "models").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("owinca_kernels")
        for alias in node.names
    ]
    assert imports
    assert [(module, name) for module, name in imports if name not in public.get(module, ())] == []
