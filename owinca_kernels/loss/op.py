"""The structure loss: cross-entropy and IoU, both weighted towards the mask's edges."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from owinca_kernels.checks import check_device, check_maps
from owinca_kernels.dispatch import Op
from owinca_kernels.fused import fuse
from owinca_kernels.loss import reference, torch_backend
from owinca_kernels.precision import accumulation_dtype, no_autocast

OUTPUTS = 5  # that one pass takes
LAYOUT = "[B, 1, H, W]"

Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def structure_loss(outputs: Sequence[Tensor], mask: Tensor, valid: Tensor | None = None) -> Tensor:
    """A weighted cross-entropy plus a weighted IoU loss for each output, averaged over the batch.

    A pixel's weight is 1 + 5·|m − mask|, where m is the mask's mean over the 31 × 31 pixels around it.

    Args:
        outputs: Logits, each `[B, 1, H, W]`, which may be half precision. They weigh 1, 1/2, 1/4, ...
        mask: The truth in [0, 1], `[B, 1, H, W]`. It gets no gradient.
        valid: How much each pixel counts, in [0, 1] and of the mask's shape. Where it is 0, neither the
            logits nor the mask matter.

    Returns:
        A scalar in float32, or in float64 for such logits.

    Example:
        >>> logits, mask = torch.randn(2, 1, 64, 64), torch.rand(2, 1, 64, 64).round()
        >>> structure_loss([logits], mask).shape
        torch.Size([])
    """
    _check(outputs, mask, valid)
    widest = [x for x in outputs if x.dtype == torch.float64] or outputs
    dtype = accumulation_dtype(widest[0])
    mask, valid = mask.detach().to(dtype), None if valid is None else valid.detach().to(dtype)
    return OP.run(OP.select(widest[0]), mask, valid, tuple(outputs))


def _run(mask: Tensor, valid: Tensor | None, outputs: tuple[Tensor, ...], backend: str) -> Tensor:
    if backend == "reference":
        with no_autocast(mask):
            return reference.structure_loss(outputs, mask, valid)

    def losses(outputs: Sequence[Tensor]) -> Tensor:
        group, rest = outputs[:OUTPUTS], outputs[OUTPUTS:]
        own = _fused(*group, *[None] * (OUTPUTS - len(group)), mask, valid, backend)
        return own + losses(rest) / 2**OUTPUTS if rest else own

    return losses(outputs).mean()


def _check(outputs: Sequence[Tensor], mask: Tensor, valid: Tensor | None) -> None:
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != 1:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"mask must be a tensor of shape {LAYOUT}, got {found}")
    shape = f"the mask's shape {LAYOUT}, {list(mask.shape)}"
    if isinstance(outputs, Tensor) or not outputs:
        raise ValueError(f"outputs must be a list of logits with {shape}")
    for logits in outputs:
        check_maps(LAYOUT, outputs=logits)
        if logits.shape != mask.shape:
            raise ValueError(f"outputs must be a list of logits with {shape}; got {list(logits.shape)}")
        check_device("outputs", logits, mask)
    if valid is not None:
        if not isinstance(valid, Tensor) or valid.shape != mask.shape:
            raise ValueError(f"valid must be None or a tensor with {shape}")
        check_device("valid", valid, mask)


def _present(*outputs: Tensor | None) -> list[Tensor]:
    return [x for x in outputs if x is not None]


def _forward(
    first: Tensor,
    second: Tensor | None,
    third: Tensor | None,
    fourth: Tensor | None,
    fifth: Tensor | None,
    mask: Tensor,
    valid: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return OP.get_module(backend).forward(_present(first, second, third, fourth, fifth), mask, valid)


def _backward(
    grad: Tensor,
    first: Tensor,
    second: Tensor | None,
    third: Tensor | None,
    fourth: Tensor | None,
    fifth: Tensor | None,
    mask: Tensor,
    weights: Tensor,
    totals: Tensor,
    backend: str,
) -> Gradients:
    """An absent output's gradient is empty."""
    outputs = _present(first, second, third, fourth, fifth)
    grads = OP.get_module(backend).backward(grad, outputs, mask, weights, totals)
    return cast(Gradients, (*grads, *[grad.new_empty(0) for _ in range(OUTPUTS - len(grads))]))


_fused = fuse("structure_loss", _forward, _backward, unsaved=("valid",))
OP = Op(
    "structure_loss",
    _run,
    reference=reference,
    torch=torch_backend,
    triton="owinca_kernels.loss.triton_backend",
)
