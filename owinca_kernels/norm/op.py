"""Layer norm over a map's channels, and batch norm with the ReLU and the addition that follow it."""

from typing import Any

import torch
from torch import Tensor

from owinca_kernels.backend import KERNEL_BACKENDS, Choice
from owinca_kernels.checks import check_maps, check_vectors
from owinca_kernels.dispatch import Op
from owinca_kernels.fused import fuse
from owinca_kernels.layout import empty_map, is_channels_last, memory_format, relayout
from owinca_kernels.norm import cpu_backend, reference

MAX_TRITON_CHANNELS = 512


def image_limit(backend: str, x: Tensor) -> str:
    """The layers' Triton kernels save registers by counting within an image in 32 bits."""
    too_large = backend == "triton" and x.shape[1] * x.shape[2] * x.shape[3] > 2**30
    return "an image has more than 1073741824 elements" if too_large else ""


def channel_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """x is [B, C, H, W], and weight and bias are [C]. The result is planar and has x's dtype."""
    check_maps("[B, C, H, W]", x=x)
    check_vectors(x.shape[1], x, weight=weight, bias=bias)

    def limit(backend: str) -> str:
        too_wide = backend == "triton" and x.shape[1] > MAX_TRITON_CHANNELS
        return f"a norm has more than {MAX_TRITON_CHANNELS} channels" if too_wide else image_limit(backend, x)

    return LAYER_NORM.run(LAYER_NORM.select(x, limit), x, weight, bias, eps)


def _run_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, backend: str) -> Tensor:
    if backend not in KERNEL_BACKENDS or x.shape[0] == 0:
        return reference.channel_layer_norm(x, weight, bias, eps)
    return _layer(relayout(x, channels_last=False), weight.float(), bias.float(), eps, backend)


def _layer_forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float, backend: str) -> Tensor:
    return LAYER_NORM.get_module(backend).layer_norm(x, weight, bias, eps)


def _layer_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, backend: str
) -> tuple[Tensor, Tensor]:
    x_grad, parts = LAYER_NORM.get_module(backend).layer_norm_backward(grad, x, weight, eps)
    return x_grad, parts.sum(0)


def _rows(x_grad: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
    return x_grad, *vectors.unbind()


_layer = fuse(
    "channel_layer_norm",
    _layer_forward,
    _layer_backward,
    lambda x, *_: x.new_empty(x.shape),
    gradients=lambda grad, x, weight, *_: (x.new_empty(x.shape), weight.new_empty(2, x.shape[1])),
    unpack=_rows,
    unsaved=("bias",),
)
LAYER_NORM = Op(
    "channel_layer_norm",
    _run_layer_norm,
    reference=reference,
    torch=reference,
    cpu=cpu_backend,
    triton="owinca_kernels.norm.triton_layer",
)


def select_batch_norm_kernel(x: Tensor, norm: Any) -> Choice | None:
    """The kernels that take a plain batch norm on maps like x, if there are any.

    Compilers fuse a norm with its neighbours for themselves, and exporters fold it.
    """
    if torch.compiler.is_compiling() or norm.weight.dtype != torch.float32:
        return None
    if x.shape[0] * x.shape[2] * x.shape[3] <= norm.training:  # torch has the result, or the error
        return None
    selection = BATCH_NORM.select(x, lambda backend: image_limit(backend, x))
    return selection if selection.backend in KERNEL_BACKENDS else None


def batch_norm(
    x: Tensor,
    norm: Any,
    shift: Tensor | None,
    relu: bool,
    add: Tensor | None,
    channels_last: bool,
    selection: Choice,
) -> Tensor:
    """relu(norm(x + shift)) + add, for a plain batch norm and its `select_batch_norm_kernel`.

    `shift` is the bias of the conv before it. In training it cancels, and reaches only the running mean.
    """
    check_maps("[B, C, H, W]", x=x)
    state = {name: getattr(norm, name) for name in ("weight", "bias", "running_mean", "running_var")}
    check_vectors(x.shape[1], x, **state, **{} if shift is None else {"shift": shift})
    if add is not None and (add.shape, add.dtype, add.device) != (x.shape, x.dtype, x.device):
        return batch_norm(x, norm, shift, relu, None, channels_last, selection) + add
    tensors = x, norm.weight, norm.bias, shift, norm.running_mean, norm.running_var, norm.num_batches_tracked
    return BATCH_NORM.run(
        selection, *tensors, add, norm.training, norm.momentum, norm.eps, relu, channels_last
    )


def _run_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    shift: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    add: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    relu: bool,
    channels_last: bool,
    backend: str,
) -> Tensor:
    if backend not in KERNEL_BACKENDS:
        state = running_mean, running_var, batches
        normed = reference.batch_norm(x, weight, bias, shift, *state, training, momentum, eps)
        # With the kernels' layout, the backend of one call does not change the inputs of the next.
        return reference.finish(normed, relu, add).contiguous(memory_format=memory_format(channels_last))

    def arranged(x: Tensor) -> Tensor:
        """The Triton kernels change layouts as they go."""
        if backend == "cpu":
            return relayout(x, channels_last=channels_last)
        return x.contiguous(memory_format=memory_format(is_channels_last(x)))

    vectors = weight, bias, None if shift is None else shift.float(), running_mean, running_var, batches
    options = training, momentum, eps, relu, channels_last
    return _batch(arranged(x), *vectors, None if add is None else arranged(add), *options, backend)


def _batch_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    shift: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    add: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    relu: bool,
    channels_last: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    out, statistics = _batch_results(x, channels_last)
    inputs = x, weight, bias, shift, running_mean, running_var, batches, add
    BATCH_NORM.get_module(backend).batch_norm(*inputs, out, statistics, training, momentum, eps, relu)
    return out, statistics


def _batch_results(x: Tensor, channels_last: bool, rows: int = 2) -> tuple[Tensor, Tensor]:
    """A map, and x's mean and inverse deviation, or the gradients of weight, bias and shift."""
    return empty_map(x, channels_last), x.new_empty((rows, x.shape[1]), dtype=torch.float32)


def _batch_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    relu: bool,
    channels_last: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    grads = _batch_results(x, is_channels_last(x), 3)
    BATCH_NORM.get_module(backend).batch_norm_backward(
        grad, x, weight, bias, statistics, *grads, training, relu
    )
    return grads


_batch = fuse(
    "batch_norm",
    _batch_forward,
    _batch_backward,
    lambda x, *options: _batch_results(x, options[-2]),
    gradients=lambda grad, x, *_: _batch_results(x, is_channels_last(x), 3),
    unpack=_rows,
    unsaved=("shift",),
    added="add",
    updated=("running_mean", "running_var", "batches"),
)
BATCH_NORM = Op(
    "batch_norm",
    _run_batch_norm,
    reference=reference,
    torch=reference,
    cpu=cpu_backend,
    triton="owinca_kernels.norm.triton_batch",
)
