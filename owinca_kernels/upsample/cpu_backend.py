"""Launches csrc/upsample.h, on [B, H, W, C] maps."""

from torch import Tensor

from owinca_kernels import native


def forward(maps: list[Tensor | None], x: Tensor, out: Tensor) -> None:
    native.call("upsample_add", *maps, x, out)


def backward(grad: Tensor, out: Tensor) -> None:
    native.call("upsample_backward", grad, out)
