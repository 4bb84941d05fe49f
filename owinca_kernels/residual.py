"""Residual additions, made inside the layer's last pass where nobody can tell the difference."""

from torch import Tensor, nn

from owinca_kernels.private import has_hooks


def add_to(residual: Tensor, layer: nn.Module, *inputs: Tensor) -> Tensor:
    """`residual + layer(*inputs)`.

    A layer whose own class sets `takes_add = True` is called as `layer(*inputs, add=residual)`, unless it has
    a hook, which should see the layer's result alone.

    Example:
        >>> x = torch.randn(2, 8, 5, 7)
        >>> add_to(x, FrequencySelfAttention(8, heads=2), x).shape
        torch.Size([2, 8, 5, 7])
    """
    if type(layer).__dict__.get("takes_add") and not has_hooks(layer):
        return layer(*inputs, add=residual)
    return residual + layer(*inputs)
