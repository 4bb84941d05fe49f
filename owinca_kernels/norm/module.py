"""The norms as layers."""

from torch import Tensor, nn

from owinca_kernels.backend import Choice
from owinca_kernels.layout import is_channels_last
from owinca_kernels.norm import op, reference
from owinca_kernels.plain import is_plain_batch_norm


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of `[B, C, H, W]`. The result has the input's dtype, under autocast too.

    Example:
        >>> ChannelNorm(16)(torch.randn(2, 16, 5, 7)).shape
        torch.Size([2, 16, 5, 7])
    """

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps)

    def forward(self, x: Tensor) -> Tensor:
        return op.channel_layer_norm(x, self.weight, self.bias, self.eps)


def select_norm_kernel(norm: nn.Module, x: Tensor) -> Choice | None:
    """The kernels that may stand in for `norm` on maps like x, or None if it must be called."""
    return op.select_batch_norm_kernel(x, norm) if is_plain_batch_norm(norm) else None


def apply_norm(norm: nn.Module, x: Tensor, *, relu: bool = False, add: Tensor | None = None) -> Tensor:
    """`relu(norm(x)) + add`, in one op if `norm` is a plain `nn.BatchNorm2d`. Any other layer is called.

    Args:
        norm: The layer.
        x: `[B, C, H, W]`.
        relu: Whether a ReLU follows the norm.
        add: A map to add last, if any.

    Example:
        >>> x = torch.randn(2, 8, 5, 7)
        >>> apply_norm(nn.BatchNorm2d(8), x, relu=True, add=x).shape
        torch.Size([2, 8, 5, 7])
    """
    if isinstance(x, Tensor) and x.ndim == 4 and (selection := select_norm_kernel(norm, x)):
        return op.batch_norm(x, norm, None, relu, add, is_channels_last(x if add is None else add), selection)
    return reference.finish(norm(x), relu, add)
