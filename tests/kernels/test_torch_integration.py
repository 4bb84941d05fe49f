"""Autocast, gradient scaling, opcheck and torch.compile."""

import pytest
import torch
from tester import CPU, HALVES, TRITON, FusedCalls, assert_close, on, over, proof
from torch import nn

from owinca_kernels import cases, use_backend
from owinca_kernels.nn import FrequencySelfAttention, OWinCA, SpectralMagnitude

TINY = [cases.window(2, 2, 3, 8, scale=2, heads=1, window=4), *cases.channel_ops(2, 1, 4, 3, 4, hidden=2)]
ONE_OF_EACH = ["torch", CPU[0], *TRITON]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.window, self.magnitude = OWinCA(8, 1, 4), SpectralMagnitude(8)
        self.frequency = FrequencySelfAttention(8, 1, inverse="flattened")

    def forward(self, low, high):
        return self.frequency(self.window(low, high)) + self.magnitude(low) / 100


NETWORK = cases.Case("network", Network, ((2, 8, 4, 6), (2, 8, 2, 3)))


@over(TINY)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast(backend, case, dtype):
    """Attention is cast like a matrix product. Transforms keep their input's dtype, like torch.fft."""
    backend.require(dtype)
    module, inputs = case.make(backend.device, torch.float32)
    cast = case.name.startswith(("window", "channel"))
    inputs = [x.to(dtype).float() if cast else x for x in inputs]
    expected, grad = cases.reference(module, inputs)
    module.forward = torch.autocast(backend.device, dtype)(module.forward)
    with proof(backend):
        found = cases.differentiate(module, inputs, grad.to)
    assert found["output"].dtype == (dtype if cast else inputs[0].dtype)
    assert found["gradient of input 0"].dtype == inputs[0].dtype
    assert_close(found, expected, dtype if cast else torch.float32)


@on(*ONE_OF_EACH[1:])
@over(TINY)
def test_opcheck(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    with FusedCalls() as fused:
        cases.differentiate(module, inputs, torch.ones_like)
    (forward, arguments), (backward, backward_arguments) = fused.calls
    # Autograd's checks need leaves; a backward op has no derivative to check.
    leaves = [
        x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in arguments
    ]
    assert set(torch.library.opcheck(forward, leaves).values()) == {"SUCCESS"}
    plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in backward_arguments]
    results = torch.library.opcheck(backward, plain, test_utils=("test_schema", "test_faketensor"))
    assert set(results.values()) == {"SUCCESS"}


@pytest.fixture
def graphs():
    """A compiler backend that traces both passes but generates no code, and the code that it was given."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def keep(graph, _inputs):
        code.append(graph.code)
        return make_boxed_func(graph.forward)

    code = []
    torch.compiler.reset()
    yield aot_autograd(fw_compiler=keep), code
    torch.compiler.reset()


def compiled_results(case, device, **options):
    module, inputs = case.make(device, torch.float32)
    expected, grad = cases.reference(module, inputs)
    module.compile(fullgraph=True, **options)
    return cases.differentiate(module, inputs, grad.to), expected


@on(*ONE_OF_EACH)
@over(TINY)
def test_compile_has_no_break(backend, case, graphs):
    compiler, code = graphs
    assert_close(*compiled_results(case, backend.device, backend=compiler), torch.float32)
    assert [f"'{backend.name}'" in graph for graph in code] == [backend.name != "torch"] * 2


@on(CPU[0])
def test_compile_keeps_the_automatic_backend(backend, graphs):
    with use_backend("auto"):
        compiled_results(TINY[0], "cpu", backend=graphs[0])
    assert all("'cpu')" in graph for graph in graphs[1])


@on(*ONE_OF_EACH)
@over([TINY[0], *(pytest.param(case, marks=pytest.mark.slow) for case in TINY[1:])])
def test_compile_with_dynamic_shapes(backend, case, graphs):
    assert_close(*compiled_results(case, backend.device, backend=graphs[0], dynamic=True), torch.float32)


@pytest.mark.slow
@on(*ONE_OF_EACH)
@over([TINY[1], TINY[3], NETWORK])
def test_inductor(backend, case):
    torch.compiler.reset()
    assert_close(*compiled_results(case, backend.device), torch.float32)


@on(*ONE_OF_EACH)
def test_autocast_scaler_and_compile_together(backend, graphs):
    def step(compile):
        module, inputs = NETWORK.make(backend.device, torch.float32)
        if compile:
            module.compile(fullgraph=True, backend="inductor" if backend.device == "cuda" else graphs[0])
        optimizer, scaler = (
            torch.optim.SGD(module.parameters(), 0.1),
            torch.amp.GradScaler(backend.device, 256),
        )
        with torch.autocast(backend.device, torch.float16, enabled=compile):
            loss = module(*inputs).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 256  # no gradient overflowed
        return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])

    found, expected = step(compile=True), step(compile=False)
    assert (found - expected).norm() < 0.02 * expected.norm()
