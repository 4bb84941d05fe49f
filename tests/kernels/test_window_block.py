"""OWinCA as one fused op, and as a module among PyTorch's tools."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from tester import CPU, GPU, HALVES, TRITON, FusedCalls, assert_close, check, compare, on, over
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from owinca_kernels import cases, use_backend
from owinca_kernels.cases import Case, block
from owinca_kernels.gpu import table
from owinca_kernels.nn import OWinCA
from owinca_kernels.window.block import op

TINY = block(2, 8, 2, 3, scale=2, heads=1, window=4)
LAYERS = ["norm_low", "norm_high", "query", "key", "value", "out"]


def ops_of(module, inputs):
    with FusedCalls() as fused:
        module(*inputs)
    return [call.name().removeprefix("owinca::") for call, _ in fused.calls if "window" in call.name()]


@on(*CPU, *TRITON)
@over(
    [
        block(1, 3, 1, 1, scale=1, heads=1, window=2),
        block(1, 37, 3, 3, scale=6, heads=1, window=4, reduce="sum"),  # several blocks and runs
        block(1, 128, 2, 2, scale=3, heads=1, window=2),  # the widest that Triton takes
    ]
)
def test_edges(backend, case):
    assert ops_of(*case.make(backend.device, torch.float32)) == ["window_block"]
    check(backend, case)


@on(*CPU)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("fine", "heads"), [((7, 9), 4), ((3, 4), 6)], ids=["two tiles a cell", "pairs"])
def test_heads_that_share_a_vector(backend, fine, heads, masked):
    check(backend, cases.pyramid(2, 3, 4, 16 * heads, fine=fine, masked=masked, heads=heads, window=2))


@on(*CPU)
def test_bits_do_not_depend_on_the_threads(backend):
    case, before, runs = block(3, 72, 7, 9, scale=4, heads=3, window=4), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(check(backend, case))
    finally:
        torch.set_num_threads(before)
    ours = ["output", "gradient of input 0", "gradient of query.weight", "gradient of out.weight"]
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in ours)


@on(CPU[0], *TRITON)
def test_a_wider_map_takes_the_layers(backend):
    case = block(1, op.MAX_DIM[backend.name] + 16, 1, 2, scale=1, heads=2, window=2)
    assert ops_of(*case.make(backend.device, torch.float32)) == ["window_cross_attention"]
    check(backend, case)


@on(*TRITON)
@pytest.mark.skipif(GPU, reason="needs a stand-in card")
def test_sm_75_takes_the_layers(backend, monkeypatch):
    monkeypatch.setattr(table, "stand_in", "sm_75")
    assert ops_of(*TINY.make("cpu", torch.float32)) == ["window_cross_attention"]


@on(CPU[0], *TRITON)
def test_a_map_far_from_zero_keeps_its_precision(backend):
    module, (low, high) = TINY.make(backend.device, torch.float32)
    compare(backend, module, [low + 100, high])


@on("reference", "torch", CPU[0], *TRITON)
@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("reduce", ["mean", "sum"])
def test_autocast_keeps_lows_dtype(backend, half, reduce):
    backend.require(half)
    case = TINY._replace(build=partial(OWinCA, 8, 1, 2, reduce=reduce))
    module, inputs = case.make(backend.device, half)
    expected, grad = cases.reference(module, inputs)
    module.forward = torch.autocast(backend.device, half)(module.forward)
    # The literal form folds in float32 on some devices.
    for dtype in (torch.float32,) if backend.name == "reference" else (half, torch.float32):
        found = cases.differentiate(module, [x.to(dtype) for x in inputs], grad.to)
        assert found["output"].dtype == dtype
        assert_close(found, expected, half)


@on("torch", CPU[0], *TRITON)
def test_half_precision_weights(backend):
    backend.require(torch.bfloat16)
    module, inputs = TINY._replace(build=partial(OWinCA, 8, 1, 2)).make(backend.device, torch.bfloat16)
    assert compare(backend, module.bfloat16(), inputs, torch.bfloat16)["output"].dtype == torch.bfloat16


@on("torch", CPU[0])
def test_the_norms_gradients_are_summed_in_float32(backend):
    check(backend, block(4, 8, 16, 16, scale=1, heads=1, window=2), torch.bfloat16)


@on(CPU[0], *TRITON)
def test_autocast_saves_no_float32_map(backend):
    module, (low, high) = TINY.make(backend.device, torch.float16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        module(low, high)
    assert [x.dtype for x in saved if x.numel() == low.numel()] == [torch.float16] * 3


class Adapted(nn.Module):
    """A layer with a low-rank adapter. It has none of the layer's attributes."""

    def __init__(self, layer):
        super().__init__()
        self.base, self.adapter = layer, nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def hooked(layer):
    layer.register_forward_hook(lambda _layer, _inputs, out: 2 * out)
    return layer


def pruned(layer):
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.weight = torch.zeros_like(layer.weight)  # as stale as after a step, until the layer is called
    return layer


def without_bias(layer):
    layer.bias = None
    return layer


CHANGES = [Adapted, hooked, pruned, parametrizations.weight_norm, without_bias, lambda _: nn.Identity()]


@on("torch", CPU[0])
@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_a_changed_layer_is_called(backend, change, reduce):
    def build(name):
        module = OWinCA(8, 2, 2, reduce=reduce)
        setattr(module, name, change(getattr(module, name)))
        return module

    for name in LAYERS:
        compare(backend, *TINY._replace(build=partial(build, name)).make("cpu", torch.float32))


@on(CPU[0])
@pytest.mark.parametrize("reduce", ["mean", "sum"])
def test_each_hook_runs_once(backend, reduce):
    module, inputs = TINY._replace(build=partial(OWinCA, 8, 2, 2, reduce=reduce)).make("cpu", torch.float32)
    calls = []
    for name in LAYERS:
        getattr(module, name).register_forward_pre_hook(lambda *_, name=name: calls.append(name))
    module(*inputs)
    assert sorted(calls) == sorted(LAYERS)


@on("torch", CPU[0], *TRITON)
def test_the_result_can_be_changed_in_place(backend):
    module, inputs = TINY.make(backend.device, torch.float32)
    forward = type(module).forward

    class Rectified(type(module)):
        def forward(self, low, high):
            return nn.ReLU(inplace=True)(forward(self, low, high))

    module.__class__ = Rectified
    assert compare(backend, module, inputs)["output"].min() == 0


@on("torch", CPU[0], *TRITON)
def test_the_result_is_no_view(backend):
    """FSDP's hook on a view is lost when the next layer works in place."""
    module, inputs = TINY.make(backend.device, torch.float32)
    assert module(*inputs)._base is None


def test_a_scalar_alpha_loads():
    network = nn.Sequential(OWinCA(8))
    state = network.state_dict() | {"0.alpha": torch.tensor(0.25)}
    twin = copy.deepcopy(network)
    twin.load_state_dict(state)
    assert twin[0].alpha.tolist() == [0.25]
    assert network[0].alpha.tolist() == [0.5]
    assert state["0.alpha"].ndim == 0


@pytest.mark.slow
def test_fsdp_shards_it(tmp_path):
    script = f"""
import copy, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from owinca_kernels.nn import OWinCA

dist.init_process_group("gloo", store=dist.FileStore({str(tmp_path / "store")!r}, 1), rank=0, world_size=1)
whole, inputs = OWinCA(8, 2, 2), (torch.randn(2, 8, 4, 6), torch.randn(2, 8, 2, 3))
sharded = fully_shard(copy.deepcopy(whole), mesh=dist.init_device_mesh("cpu", (1,)))
for module in (whole, sharded):
    module(*inputs).square().sum().backward()
for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
    torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
dist.destroy_process_group()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@on(CPU[0])
def test_fake_tensors(backend):
    with FakeTensorMode(), FusedCalls() as fused:
        low, high = torch.empty(2, 8, 4, 6, requires_grad=True), torch.empty(2, 8, 2, 3)
        out = OWinCA(8, 2, 2)(low, high)
        out.sum().backward()
    assert out.shape == low.grad.shape == low.shape
    assert "owinca::window_block_backward" in [call.name() for call, _ in fused.calls]


@on(CPU[0])
def test_a_make_fx_graph_serves_other_inputs(backend):
    module, inputs = TINY.make("cpu", torch.float32)
    graph = make_fx(module)(*(torch.zeros_like(x) for x in inputs))
    assert "window_block" in graph.code
    with use_backend("reference"):
        expected = module(*inputs)
    torch.testing.assert_close(graph(*inputs), expected)


@on(CPU[0])
def test_flops_equal_the_layers(backend):
    def flops(module, inputs):
        with FlopCounterMode(display=False) as counter:
            module(*(x.requires_grad_() for x in inputs)).sum().backward()
        return counter.get_total_flops()

    module, inputs = Case("", partial(OWinCA, 8, 2, 2), TINY.shapes).make("cpu", torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(op.MAX_DIM, "cpu", 0)
        expected = flops(module, inputs)
    assert flops(module, inputs) == expected > 0
