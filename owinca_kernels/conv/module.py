"""Convolutions as layers. A fused path reads a layer's weights if `plain.py` allows, or else calls it."""

from typing import Any

import torch
from torch import Tensor, nn

from owinca_kernels.backend import choose
from owinca_kernels.checks import check_maps
from owinca_kernels.conv import op
from owinca_kernels.conv.dense import dense_conv, prefers_planar
from owinca_kernels.conv.pointwise import pointwise_conv
from owinca_kernels.conv.reference import joined
from owinca_kernels.norm import op as norms
from owinca_kernels.norm.module import select_norm_kernel
from owinca_kernels.norm.reference import add_bias, finish
from owinca_kernels.plain import is_plain, is_plain_conv, is_plain_pointwise
from owinca_kernels.spectral.reference import gelu_gate


def apply_conv(conv: Any, *parts: Tensor, gated: bool = False, add: Tensor | None = None) -> Tensor:
    """`conv(torch.cat(parts, 1)) + add`, by the fastest path that the layer allows.

    A plain 1×1 `nn.Conv2d` reads the parts where they lie, and one with one or two channels a group gets our
    kernels. Any other layer, or one with a hook or an adapter, is called.

    Args:
        conv: The layer.
        parts: Maps of `[B, C, H, W]` that differ only in C.
        gated: Whether the conv's result t becomes GELU(t)·t.
        add: A map to add last, if any.

    Example:
        >>> a, b = torch.randn(2, 2, 8, 5, 7)
        >>> apply_conv(nn.Conv2d(16, 8, 1), a, b, add=a).shape
        torch.Size([2, 8, 5, 7])
    """
    if is_plain_pointwise(conv) and not gated:
        return pointwise_conv(parts, conv.weight, conv.bias, add=add)
    x = joined(parts)
    if _is_thin(conv) and x.ndim == 4 and x.shape[1] == conv.in_channels:
        out = op.grouped_conv(x, conv.weight, gated=gated)
    else:
        out = gelu_gate(conv(x)) if gated else conv(x)
    return out if add is None else out + add


def _is_thin(conv: Any) -> bool:
    plain = is_plain_conv(conv) and conv.bias is None and conv.dilation == (1, 1)
    return plain and op.is_thin(conv.weight, conv.in_channels)


class ConvNormAct(nn.Module):
    """A size-keeping conv over its inputs side by side, a batch norm and, by default, a ReLU.

    The norm, the conv's bias, the ReLU and an addition after it are one op. It reads the norm's weights and
    statistics on each call, so nothing can go stale.

    Args:
        inputs: The channels of all inputs together.
        outputs: The channels of the result.
        kernel: The conv's side, an odd number.
        relu: Whether a ReLU follows the norm.
        dilation: The conv's dilation.
        memory_format: The layout that the next layer needs, if it cares. By default the result has the one
            that dense convolutions run fastest in.

    Example:
        >>> a, b = torch.randn(2, 2, 8, 5, 7)
        >>> ConvNormAct(16, 8, 3)(a, b, add=a).shape
        torch.Size([2, 8, 5, 7])
    """

    takes_add = True
    conv: Any  # users may wrap or replace both
    norm: Any

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        *,
        relu: bool = True,
        dilation: int = 1,
        memory_format: torch.memory_format | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(kernel, int) or kernel < 1 or kernel % 2 == 0:
            raise ValueError(f"kernel must be an odd number, got {kernel!r}")
        self.conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation)
        self.norm = nn.BatchNorm2d(outputs)
        self.outputs, self.relu = outputs, relu
        self.channels_last = None if memory_format is None else memory_format == torch.channels_last

    def forward(self, *parts: Tensor, priors: Tensor | None = None, add: Tensor | None = None) -> Tensor:
        """`relu(norm(conv(cat(parts, 1)))) + add`, for maps of `[B, C, H, W]`.

        Each channel of `priors` follows the parts, repeated once for each output channel.
        """
        conv, first = self.conv, parts[0]
        check_maps("[B, C, H, W]", x=first)
        if not (is_plain_conv(conv) and conv.groups == 1) or choose(first) == "reference":
            return finish(self.norm(conv(joined(parts, priors, self.outputs))), self.relu, add)
        return self.with_weight(conv.weight, parts, priors, add)

    def with_weight(
        self,
        weight: Tensor,
        parts: tuple[Tensor, ...],
        priors: Tensor | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        """The fused path, with this weight in place of the conv's own."""
        selection = select_norm_kernel(self.norm, parts[0])
        bias, shift = (None, self.conv.bias) if selection else (self.conv.bias, None)
        last = not prefers_planar(parts[0]) if self.channels_last is None else self.channels_last
        if self.conv.kernel_size == (1, 1):
            x = pointwise_conv(parts, weight, bias, priors=priors, channels_last=last)
        else:
            parts = parts if priors is None else (joined(parts, priors, self.outputs),)
            x = dense_conv(parts, weight, bias, self.conv.dilation[0])
        if selection := selection and select_norm_kernel(self.norm, x):
            return norms.batch_norm(x, self.norm, shift, self.relu, add, last, selection)
        return finish(self.norm(add_bias(x, shift)), self.relu, add)


class MultiScaleConv(nn.Module):
    """A 3×3 and a 5×5 conv, each from a pair of channels to one, side by side.

    Args:
        dim: The channels of the input and of the result, `[B, dim, H, W]`; an even number.

    Example:
        >>> MultiScaleConv(8)(torch.randn(2, 8, 5, 7)).shape
        torch.Size([2, 8, 5, 7])
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        if dim % 2:
            raise ValueError(f"dim must be even, got {dim}")
        self.dim = dim
        self.small, self.large = (
            nn.Conv2d(dim, dim // 2, side, padding=side // 2, groups=dim // 2, bias=False) for side in (3, 5)
        )

    def weights(self) -> list[Tensor]:
        """Both, if a kernel may take them in place of the layers."""
        if not (_is_thin(self.small) and _is_thin(self.large)):
            return []
        found: list[Tensor] = [self.small.weight, self.large.weight]
        return (
            found if [x.shape for x in found] == [(self.dim // 2, 2, side, side) for side in (3, 5)] else []
        )

    def forward(self, x: Tensor) -> Tensor:
        if weights := self.weights():
            return op.paired_conv(x, *weights)
        return torch.cat([self.small(x), self.large(x)], 1)


class MultiScaleEmbedding(nn.Module):
    """A 1×1 conv and a `MultiScaleConv`, on `[B, dim, H, W]`: how FSEL makes each of q, k and v.

    Example:
        >>> MultiScaleEmbedding(8)(torch.randn(2, 8, 5, 7)).shape
        torch.Size([2, 8, 5, 7])
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(dim, dim, 1)
        self.scales = MultiScaleConv(dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.scales(apply_conv(self.mix, x))


def apply_embeddings(query: Any, key: Any, value: Any, x: Tensor) -> tuple[Tensor, ...]:
    """`query(x), key(x), value(x)`. Three plain `MultiScaleEmbedding`s share one matrix product.

    Example:
        >>> q, k, v = apply_embeddings(*(MultiScaleEmbedding(8) for _ in range(3)), torch.randn(2, 8, 5, 7))
    """
    layers, weights = (query, key, value), []
    for layer in layers:
        plain = is_plain(layer, MultiScaleEmbedding) and is_plain(layer.scales, MultiScaleConv)
        if plain and is_plain_pointwise(layer.mix) and layer.mix.bias is not None:
            weights += layer.scales.weights()
    if len(weights) < 6 or len({layer.scales.dim for layer in layers}) > 1 or choose(x) == "reference":
        return query(x), key(x), value(x)
    weight, bias = (
        torch.cat([layer.mix.weight for layer in layers]),
        torch.cat([layer.mix.bias for layer in layers]),
    )
    return op.paired_conv_by_thirds(pointwise_conv([x], weight, bias), *weights)
