"""PyTorch's own tools on our ops and modules: torch.func, tracing, counting flops, and threads."""

import copy
import doctest
import inspect
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from tester import BACKENDS, CPU, TRITON, assert_close, on, over
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import owinca_kernels
import owinca_kernels.nn as layers
from owinca_kernels import BackendError, cases, use_backend
from owinca_kernels.backend import choose
from owinca_kernels.cases import LAYERS, SMALL, Case
from owinca_kernels.flops import FORMULAS

REAL = [case for case in SMALL + LAYERS if not case.is_complex]
MODULES = [
    Case("OWinCA", partial(layers.OWinCA, 8, 2, 2), ((2, 8, 5, 6), (2, 8, 3, 3))),
    Case("FSA", partial(layers.FrequencySelfAttention, 8, 2, inverse="flattened"), ((2, 8, 5, 6),)),
    *cases.LIBRARY_LAYERS,
]


def evaluated(case, device="cpu", dtype=torch.float32):
    module, inputs = case.make(device, dtype)
    return module.eval(), inputs


@on(*BACKENDS[:-1])
@over([*cases.channel_ops(3, 2, 3, 13, 13, hidden=2), *cases.layer_ops(3, 6, 13, 13), SMALL[0]])
def test_a_nan_stays_in_its_own_image(backend, case):
    module, inputs = evaluated(case)
    clean = cases.differentiate(module, inputs, torch.ones_like)
    for x in inputs:
        x[0] = torch.nan
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that one thread's scratch meets every image
    try:
        found = cases.differentiate(module, inputs, torch.ones_like)
    finally:
        torch.set_num_threads(threads)
    for name in ("output", "gradient of input 0"):
        torch.testing.assert_close(found[name][1:], clean[name][1:])


@over(REAL + MODULES)
def test_torch_func_and_forward_mode(case):
    module, (x, *rest) = evaluated(case)
    twin, direction = copy.deepcopy(module).double(), cases.noise(x.shape, "cpu", x.dtype, 9)

    def call(x):
        return module(x, *rest)

    with use_backend("reference"):
        ends = [
            twin(x.double() + step * direction.double(), *(y.double() for y in rest))
            for step in (1e-7, -1e-7)
        ]
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(call(forward_ad.make_dual(x, direction))).tangent
    for found in (torch.func.jvp(call, (x,), (direction,))[1], dual):
        assert_close({"jvp": found.detach()}, {"jvp": (ends[0] - ends[1]).detach() / 2e-7}, torch.float32)
    found = {
        "gradient": torch.func.grad(lambda x: call(x).sin().sum())(x),
        "batched": torch.func.vmap(call)(torch.stack([x, direction])),
    }
    expected = {
        "gradient": torch.autograd.grad(call(x.requires_grad_()).sin().sum(), x)[0],
        "batched": torch.stack([call(x), call(direction)]),
    }
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@on("torch", CPU[0], *TRITON)
def test_a_forced_backend_refuses_torch_func_with_a_remedy(backend):
    module, inputs = evaluated(SMALL[1], backend.device)
    with pytest.raises(BackendError, match='use the backend "auto" or "reference"'):
        torch.func.jvp(module, tuple(inputs), tuple(inputs))


@on("torch", CPU[0])
@over(SMALL + LAYERS + MODULES)
def test_fake_tensors_and_traced_graphs(backend, case):
    module, inputs = evaluated(case)
    others = [cases.noise(x.shape, "cpu", x.dtype, 7) for x in inputs]
    with torch.no_grad():
        expected = module(*others)
        torch.testing.assert_close(make_fx(module)(*inputs)(*others), expected)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [mode.from_tensor(x).requires_grad_() for x in inputs]
        out = module(*fakes)
        (grad,) = torch.autograd.grad(out, fakes[0], torch.ones_like(out))
    assert (out.shape, out.dtype, grad.shape) == (expected.shape, expected.dtype, inputs[0].shape)


@on("torch", CPU[0], *TRITON)
@over([case for case in REAL + MODULES if not case.name.startswith("batch_norm")])
def test_the_result_can_be_changed_in_place(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    found = []
    for inplace in (True, False):
        x = inputs[0].clone().requires_grad_()
        found.append(torch.autograd.grad(nn.ReLU(inplace)(module(x, *inputs[1:])).sum(), x))
    torch.testing.assert_close(*found)


def flops(case, backend):
    module, inputs = case.make("cpu", torch.float32)
    with use_backend(backend), FlopCounterMode(display=False) as counter:
        out = module(*(x.requires_grad_() for x in inputs))
        forward = counter.get_total_flops()
        out.backward(torch.ones_like(out))
    return forward, counter.get_total_flops()


@on(CPU[0])
@over([cases.window(2, 4, 6, 8, scale=2, heads=2, window=4), SMALL[1], *LAYERS[:4]])
def test_flops_are_the_references(backend, case):
    forward, both = flops(case, "cpu")
    assert forward == flops(case, "reference")[0] > 0
    assert both == 3 * forward


def test_every_op_has_a_flop_formula():
    names = [
        name.partition("::")[2]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("owinca::")
    ]
    assert len(names) > 20
    assert [name for name in names if getattr(torch.ops.owinca, name) not in FORMULAS] == []


@on(CPU[0])
def test_a_counter_counts_a_backward_pass_alone_and_keeps_its_custom_formula(backend):
    module, inputs = SMALL[1].make("cpu", torch.float32)
    counter = FlopCounterMode(display=False)
    out = module(*(x.requires_grad_() for x in inputs))
    with counter:
        out.backward(torch.ones_like(out))
    assert counter.get_total_flops() == 2 * flops(SMALL[1], "cpu")[0]
    custom_mapping = {torch.ops.owinca.channel_attention: lambda *_, **__: 7}
    with FlopCounterMode(display=False, custom_mapping=custom_mapping) as counter:
        module(*inputs)
    assert counter.get_total_flops() == 7


def test_flops_count_when_the_counter_is_imported_last():
    script = """
import torch, owinca_kernels
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    owinca_kernels.channel_attention(*torch.ones(3, 1, 1, 2, 5), torch.ones(1))
assert counter.get_total_flops() == 80
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_overlapping_blocks_in_two_threads_leave_auto():
    entered, left, x = threading.Event(), threading.Event(), torch.ones(1)
    usual = choose(x)

    def other():
        with use_backend("torch"):
            entered.set()
            left.wait()

    with use_backend("reference"):
        (thread := threading.Thread(target=other)).start()
        entered.wait()
    assert choose(x) == "torch"
    left.set()
    thread.join()
    assert choose(x) == usual


PUBLIC = {name: getattr(package, name) for package in (owinca_kernels, layers) for name in package.__all__}


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - {"BACKENDS", "BackendError"}))
def test_a_public_name_has_an_example_that_runs(name):
    names = PUBLIC | {"torch": torch, "nn": nn}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
