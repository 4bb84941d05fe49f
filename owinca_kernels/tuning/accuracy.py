"""Compares a kernel's results and gradients with those of the torch backend in float32."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from owinca_kernels.dispatch import intercept_calls
from owinca_kernels.precision import TOLERANCES, widen
from owinca_kernels.tuning.recording import Call
from owinca_kernels.tuning.samples import Sample

# In float32, the rounding of one hidden ReLU's input moves a weight's gradient by about 1e-3.
MIN_GRADIENT_TOLERANCE = 2**-8
# A vector's gradient may cancel to zero, as a bias's does before a batch norm. The others give its scale.
MIN_VECTOR_SCALE = 0.1
# TF32 has float16's mantissa.
_MATMUL_DTYPES = {"tf32": torch.float16, "bf16": torch.bfloat16}


class BaselineError(RuntimeError):
    """The torch backend raised, so the kernel has nothing to be compared with."""


class Deviation(NamedTuple):
    """The result that is closest to its tolerance, or furthest past it."""

    name: str
    error: float  # the largest absolute error, over the largest expected value
    tolerance: float

    @property
    def is_acceptable(self) -> bool:
        return self.error <= self.tolerance


def check_kernel(call: Call) -> Deviation:
    """One unlucky sample can cross a kink, so a kernel that fails it must pass two more."""
    deviation = _compare_sample(call, seed=0)
    if deviation.is_acceptable:
        return deviation
    return max((_compare_sample(call, seed) for seed in (1, 2)), key=_get_severity)


def _get_severity(deviation: Deviation) -> float:
    return deviation.error / deviation.tolerance


def _compare_sample(call: Call, seed: int) -> Deviation:
    with report_baseline_errors(), _use_float32_baseline():
        baseline = Sample(call, seed, float32=True)
        expected_outputs, expected_gradients = baseline.run("torch")
    sample = Sample(call, seed)
    sample.output_gradients = baseline.output_gradients
    outputs, gradients = sample.run(call.selection.backend)

    dtypes = [x.dtype for x in (*sample.tensors, *outputs)]
    dtypes.append(_MATMUL_DTYPES.get(call.spec.matmul_precision, torch.float32))
    tolerance = max(TOLERANCES.get(dtype, 0) for dtype in dtypes)
    deviations = [
        Deviation("output", _compute_error(actual, expected), tolerance)
        for actual, expected in zip(outputs, expected_outputs, strict=True)
    ]
    # This covers running statistics, and an input that a kernel overwrites.
    for index, (actual, expected) in enumerate(zip(sample.tensors, baseline.tensors, strict=True)):
        deviations.append(Deviation(f"update of tensor {index}", _compute_error(actual, expected), tolerance))
    # A gradient has the rounding errors of both passes.
    gradient_tolerance = max(2 * tolerance, MIN_GRADIENT_TOLERANCE)
    indices = [index for index, x in enumerate(sample.tensors) if x.requires_grad]
    vector_scale = max((float(x.abs().max()) for x in expected_gradients if x.ndim == 1), default=0)
    for index, actual, expected in zip(indices, gradients, expected_gradients, strict=True):
        error = _compute_error(actual, expected, MIN_VECTOR_SCALE * vector_scale * (expected.ndim == 1))
        deviations.append(Deviation(f"gradient of tensor {index}", error, gradient_tolerance))
    return max(deviations, key=_get_severity)


def _compute_error(actual: Tensor, expected: Tensor, min_scale: float = 0) -> float:
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = (widen(x.detach()) if x.dtype != torch.bool else x.float() for x in (actual, expected))
    error = float((actual - expected).abs().max()) / (max(float(expected.abs().max()), min_scale) or 1)
    return math.inf if math.isnan(error) else error


@contextmanager
def report_baseline_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BaselineError(str(error).partition("\n")[0]) from error


@contextmanager
def _use_float32_baseline() -> Iterator[None]:
    """No nested op uses a kernel, and no library rounds float32 operands or times its algorithms."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        # Parents come first, so that a setting that only inherits its value is not made explicit.
        cuda_settings = backends.cudnn, backends.cudnn.conv, backends.cuda.matmul
        for settings in (backends, *cuda_settings, backends.mkldnn.matmul, backends.mkldnn.conv):
            if settings is backends or settings.fp32_precision in _MATMUL_DTYPES:
                stack.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
                settings.fp32_precision = "ieee"
        stack.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
        backends.cudnn.benchmark = False
        with intercept_calls(lambda op, _, arguments: op.function(*arguments, "torch")):
            yield
