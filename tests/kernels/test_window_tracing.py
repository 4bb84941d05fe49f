"""Maps of any size and masks under torch.compile, opcheck and ONNX export."""

from functools import partial

import pytest
import torch
from tester import CPU, TRITON, FusedCalls, assert_close, on
from torch._dynamo.testing import CompileCounterWithBackend

from owinca_kernels import cases, use_backend
from owinca_kernels.nn import OWinCA


def block(device, reduce="sum"):
    build = partial(OWinCA, 8, 2, 4, reduce=reduce, high_dim=6, scale=0.7)
    return cases.Case("", build, ()).make(device, torch.float32)[0]


def batch(device, size, fine, coarse):
    """low, high and a mask whose padding differs between images."""
    mask = torch.zeros(size, *coarse, dtype=torch.bool, device=device)
    mask[0, :, size:] = mask[1, size + 1 :] = True
    shapes = (size, 8, *fine), (size, 6, *coarse)
    return *(cases.noise(shape, device, torch.float32, seed) for seed, shape in enumerate(shapes)), mask


class Given(torch.nn.Module):
    def __init__(self, module, mask):
        super().__init__()
        self.module, self.mask = module, mask

    def forward(self, low, high):
        return self.module(low, high, self.mask)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def check_compiled(backend, compiler, sizes, dynamic):
    module, twin = block(backend.device), block(backend.device)
    module.compile(fullgraph=True, backend=compiler, dynamic=dynamic)
    for index, size in enumerate(sizes):
        *inputs, mask = batch(backend.device, *size)
        expected, grad = cases.reference(Given(twin, mask), inputs)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = cases.differentiate(Given(module, mask), inputs, grad.to)
        assert_close(found, expected, torch.float32)
    assert (f"'{backend.name}')" in compiler.graphs[-1].code) == (backend.name != "torch")


@on("torch", *TRITON)
def test_compile_has_no_break(backend, compiler):
    check_compiled(backend, compiler, [(2, (9, 7), (4, 4))], dynamic=False)


@on(CPU[0])
def test_one_dynamic_graph_serves_other_sizes(backend, compiler):
    sizes = [(3, (21, 30), (5, 7)), (4, (35, 41), (9, 11)), (5, (40, 52), (10, 13))]
    check_compiled(backend, compiler, sizes, dynamic=True)


@pytest.mark.slow
@on("torch")
def test_the_torch_backend_has_a_dynamic_batch(backend, compiler):
    check_compiled(backend, compiler, [(size, (25, 17), (12, 9)) for size in (3, 4)], dynamic=True)


@on(CPU[0])
def test_opcheck_with_a_mask(backend):
    case = cases.pyramid(2, 3, 3, 4, fine=(7, 5), masked=True, heads=1, window=2, scale=0.7)
    with FusedCalls() as fused:
        cases.differentiate(*case.make("cpu", torch.float32), torch.ones_like)
    (forward, arguments), _ = fused.calls
    leaves = [*(x.detach().requires_grad_() for x in arguments[:3]), *arguments[3:]]
    assert set(torch.library.opcheck(forward, leaves).values()) == {"SUCCESS"}


@pytest.mark.onnx
@pytest.mark.parametrize("masked", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_onnx_with_a_dynamic_batch(masked):
    import onnxruntime

    module, count = block("cpu", "mean").eval(), 3 if masked else 2
    example, inputs = (batch("cpu", size, (13, 7), (6, 4))[:count] for size in (2, 3))
    program = torch.export.export(module, example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},) * count)
    graph = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (found,) = session.run(None, {x.name: y.numpy() for x, y in zip(graph.graph.input, inputs, strict=True)})
    with torch.no_grad(), use_backend("reference"):
        torch.testing.assert_close(torch.from_numpy(found), module(*inputs))
