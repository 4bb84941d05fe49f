"""One tester for every op and backend."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from owinca_kernels import cases, native
from owinca_kernels.precision import TOLERANCES

GPU = torch.cuda.is_available()
TRITON = [pytest.param("triton", marks=[pytest.mark.gpu] if GPU else [])]
CPU = ["cpu"] if native.UNAVAILABLE else [f"cpu-{name}" for name in native.instruction_sets()]
BACKENDS = ["torch", *CPU, *TRITON]
HALVES = [torch.bfloat16, torch.float16]


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


def over(found):
    return pytest.mark.parametrize("case", found, ids=lambda case: case.name)


class Backend(NamedTuple):
    name: str
    device: str
    launches: list | None = None

    def require(self, dtype):
        if self.device == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("the card has no bfloat16")


class FusedCalls(TorchDispatchMode):
    """Records each of the project's registered ops that runs, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "owinca":
            self.calls.append((op, arguments))
        return op(*arguments, **options or {})


@contextmanager
def proof(backend):
    """Fails unless `backend` takes the forward and backward passes inside."""
    launched = len(backend.launches or ())
    with FusedCalls() as fused:
        yield
    if backend.name in ("reference", "torch"):
        assert not fused.calls
        return
    assert {arguments[-1] for _, arguments in fused.calls} == {backend.name}
    assert {op.name().endswith("_backward") for op, _ in fused.calls} == {False, True}
    if backend.name == "triton":
        assert any(name.endswith("_backward") for name in backend.launches[launched:])


def assert_close(found, expected, dtype):
    assert {name: x.shape for name, x in found.items()} == {name: x.shape for name, x in expected.items()}
    errors = cases.errors(found, expected)
    assert max(errors.values()) <= TOLERANCES[dtype], errors


def compare(backend, module, inputs, dtype=torch.float32, arrange=lambda x: x):
    """Output, gradients and running statistics must match float64's, and no input may change."""
    expected, grad = cases.reference(module, inputs)
    before = [x.clone() for x in inputs]
    with proof(backend):
        found = cases.differentiate(module, inputs, lambda out: arrange(grad.to(out)))
    assert_close(found, expected, dtype)
    assert all(map(torch.equal, inputs, before))
    return found


def check(backend, case, dtype=torch.float32, arrange=lambda x: x):
    backend.require(dtype)
    module, inputs = case.make(backend.device, dtype)
    return compare(backend, module, [arrange(x) for x in inputs], dtype, arrange)
