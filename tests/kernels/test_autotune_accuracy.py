"""Autotuning's accuracy check must accept every correct kernel."""

import pytest
import torch
from tester import CPU, HALVES, TRITON, FusedCalls, on, over

from owinca_kernels import cases
from owinca_kernels.backend import Choice
from owinca_kernels.dispatch import OPS
from owinca_kernels.doctor import SAMPLE_CASES
from owinca_kernels.nn import ConvNormAct
from owinca_kernels.tuning.accuracy import check_kernel
from owinca_kernels.tuning.recording import record_calls


@on(CPU[0], *TRITON)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@over([case for op_cases in SAMPLE_CASES.values() for case in op_cases])
def test_every_correct_kernel_passes_the_check(backend, case, dtype):
    backend.require(dtype)
    module, inputs = case.make(backend.device, torch.float32 if case.is_complex else dtype)
    call = list(record_calls(module, tuple(x.requires_grad_() for x in inputs), lambda _: "torch"))[-1]
    if backend.name not in OPS[call.spec.op_name].backends:
        pytest.skip(f"{call.spec.op_name} has no {backend.name} kernel")
    with FusedCalls() as fused:
        deviation = check_kernel(call._replace(selection=Choice(backend.name, "")))
    assert deviation.is_acceptable, deviation
    assert backend.name in {arguments[-1] for _, arguments in fused.calls}


@pytest.mark.slow
@on(*TRITON)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_outputs_near_zero_do_not_fail_the_flattened_inverse(backend, dtype):
    """A large map has outputs so close to 0 that rounding changes the direction of their gradients."""
    backend.require(dtype)
    module, inputs = cases.fft(1, 16, 104, 104, heads=1, inverse="flattened").make(backend.device, dtype)
    (call,) = record_calls(module, tuple(x.requires_grad_() for x in inputs), lambda _: "torch")
    deviation = check_kernel(call)
    assert deviation.error < deviation.tolerance / 2
    assert "fft_flattened_backward" in backend.launches


@on(CPU[0])
def test_the_baselines_own_rounding_does_not_reject_a_large_batch_norm(backend):
    """Its sums run over half a million pixels, and the conv's bias has a gradient of exactly 0."""
    layer = ConvNormAct(1, 4, 1, memory_format=torch.channels_last)
    (call,) = record_calls(layer, (torch.zeros(8, 1, 256, 256),), lambda _: "torch")
    deviation = check_kernel(call)
    assert call.selection.backend == "cpu"
    assert deviation.error < deviation.tolerance / 4
