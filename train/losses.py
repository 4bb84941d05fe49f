"""The training loss."""

from collections.abc import Callable

from torch import Tensor

from owinca_kernels.loss.op import structure_loss

__all__ = ["Loss", "structure_loss"]

Loss = Callable[..., Tensor]  # of (outputs, mask), and of `valid` too where the masks have void
