"""The OWinCA module."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from owinca_kernels.backend import select_backend
from owinca_kernels.checks import check_channels, check_device
from owinca_kernels.layout import relayout
from owinca_kernels.plain import is_plain
from owinca_kernels.precision import autocast
from owinca_kernels.window import reference
from owinca_kernels.window.block import op as block
from owinca_kernels.window.block.torch_backend import blend, prepare_norm_input
from owinca_kernels.window.block.weights import Weights
from owinca_kernels.window.checks import check_count, check_mask, check_options, checked_stride
from owinca_kernels.window.coverage import window_counts
from owinca_kernels.window.geometry import Options, axes, smallest_equal_window
from owinca_kernels.window.op import head_limit, window_cross_attention


class OWinCA(nn.Module):
    """Enhances a fine map with a coarse one: α·O + (1 − α)·low, with one learned α.

    O is a layer norm on each map, linear maps to q, k and v, `window_cross_attention`, and a linear map.
    A layer that has an adapter, a hook or a parametrisation, or that was replaced, is called as a module.

    Args:
        dim: The channels of `low`, of the attention and of the result.
        heads: The number of heads, which divides `dim`.
        window: A window's side, an even number of `high`'s pixels.
        partition: "overlap", "tile" or "shifted", as in `window_cross_attention`.
        reduce: "mean" or "sum", over the windows that hold a pixel.
        alpha: α's first value.
        high_dim: The channels of `high`. The default is `dim`.
        stride: How many of `low`'s pixels lie along one of `high`'s. By default each call infers it.
        scale: The factor on the scores before the softmax. The default is 1/√(dim / heads).

    Example:
        >>> low, high = torch.randn(2, 64, 47, 63), torch.randn(2, 256, 12, 16)
        >>> padding = torch.zeros(2, 12, 16, dtype=torch.bool)
        >>> padding[1, :, 10:] = True  # the second image is narrower
        >>> OWinCA(64, heads=4, window=4, high_dim=256)(low, high, key_padding_mask=padding).shape
        torch.Size([2, 64, 47, 63])
    """

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        window: int = 8,
        *,
        partition: str = "overlap",
        reduce: str = "mean",
        alpha: float = 0.5,
        high_dim: int | None = None,
        stride: int | None = None,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        check_options(dim, heads, window, partition, reduce, stride, scale)
        high_dim = dim if high_dim is None else high_dim
        check_count("high_dim", high_dim)
        self.dim, self.heads, self.window, self.partition, self.reduce = dim, heads, window, partition, reduce
        self.high_dim, self.stride, self.scale = high_dim, stride, scale
        self.norm_low, self.norm_high = nn.LayerNorm(dim), nn.LayerNorm(high_dim)
        self.query, self.key, self.value, self.out = (
            nn.Linear(channels, dim) for channels in (dim, high_dim, high_dim, dim)
        )
        self.alpha = nn.Parameter(torch.tensor([float(alpha)]))  # FSDP cannot shard a scalar
        self.register_load_state_dict_pre_hook(_accept_scalar_alpha)

    def extra_repr(self) -> str:
        names = ("heads", "window", "partition", "reduce", "stride", "scale")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names if getattr(self, name) is not None)

    def project(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, from inputs whose last axis is the channels."""
        high = self.norm_high(high)
        return self.query(self.norm_low(low)), self.key(high), self.value(high)

    def forward(self, low: Tensor, high: Tensor, key_padding_mask: Tensor | None = None) -> Tensor:
        """Enhances `low` with `high`.

        Args:
            low: The fine map, `[B, dim, Hq, Wq]`. Channels-last saves a copy.
            high: The coarse map, `[B, high_dim, H, W]`. H and W are Hq and Wq divided by the stride, rounded
                up or down.
            key_padding_mask: Bool `[B, H, W]`, True at the pixels of `high` to ignore, as in
                `window_cross_attention`.

        Returns:
            `[B, dim, Hq, Wq]`, in low's dtype.
        """
        mask = key_padding_mask
        check_channels(self.dim, low=low)
        check_channels(self.high_dim, high=high)
        check_device("high", high, low)
        stride = checked_stride(("low", "high"), low, high, 2, self.stride)
        if mask is not None:
            check_mask(mask, "high", high, (high.shape[2], high.shape[3]))
            high = high.masked_fill(mask[:, None], 0)  # a NaN there would reach the weights' gradients
        selection = select_backend(low, lambda backend: head_limit(backend, self.dim // self.heads))
        if selection.backend == "reference":
            return self._literal(low, high, mask, stride)
        low = relayout(low, channels_last=True)
        (coarse,) = autocast(self.norm_high(prepare_norm_input(high, self.alpha)))  # once for both maps
        k, v = self.key(coarse), self.value(coarse)
        counts = self._window_counts(low, high, mask, stride) if self.reduce == "sum" else None
        plain_out = is_plain(self.out, nn.Linear) and self.out.bias is not None
        weights = self._weights() if plain_out else None
        if weights is not None and block.fits(selection.backend, low, k, v, weights):
            options = Options(self.heads, self.window, self.partition, counts is None, stride, self.scale)
            out = block.OP.run(selection, low, k, v, weights, mask, self.norm_low.eps, options)
        else:
            q = self.query(self.norm_low(prepare_norm_input(low, self.alpha)))
            attended = self._attend(q, k, v, mask)
            alpha = self.alpha.squeeze()  # a scalar leaves half-precision maps in their dtype
            if plain_out:
                mapped = F.linear(attended, alpha * self.out.weight, alpha * self.out.bias)
            elif counts is None:
                mapped = alpha * self.out(attended)
            else:  # one call on the windows' mean stands for one in each window
                mapped = alpha * counts * self.out(attended / counts.clamp(min=1).to(attended.dtype))
            out = blend(low, mapped, alpha)
        if plain_out and counts is not None:  # the output bias counts once for each window
            bias = (self.alpha * self.out.bias).to(low.dtype)[:, None, None]
            out = out.addcmul(counts.permute(0, 3, 1, 2) - 1, bias).to(low.dtype)
        return out  # not a view, since FSDP would lose its hook if one were changed in place

    def _weights(self) -> Weights | None:
        """What the fused op reads in place of calling the fine map's layers, if it may."""
        norm, query, out = self.norm_low, self.query, self.out
        if not (is_plain(norm, nn.LayerNorm) and is_plain(query, nn.Linear)):
            return None
        return Weights(norm.weight, norm.bias, query.weight, query.bias, out.weight, out.bias, self.alpha)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return window_cross_attention(
            q,
            k,
            v,
            heads=self.heads,
            window=self.window,
            partition=self.partition,
            reduce=self.reduce,
            stride=self.stride,
            scale=self.scale,
            key_padding_mask=mask,
        )

    def _window_counts(self, low: Tensor, high: Tensor, mask: Tensor | None, stride: int) -> Tensor:
        """[B or 1, Hq, Wq, 1]."""
        down, across = axes(high.shape[2], high.shape[3], self.window, self.partition)
        return window_counts(down, across, (low.shape[2], low.shape[3]), stride, mask, low)

    def _literal(self, low: Tensor, high: Tensor, mask: Tensor | None, stride: int) -> Tensor:
        """The paper's order: unfold first, then norms and linear maps in every window."""
        window = smallest_equal_window(self.window, high.shape[2], high.shape[3], self.partition)
        options = Options(self.heads, window, self.partition, self.reduce == "mean", stride, self.scale)

        def attend(fine: Tensor, coarse: Tensor, present: Tensor | None) -> Tensor:
            return self.out(reference.attend(*self.project(fine, coarse), present, options))

        out = reference.over_windows(attend, low, [high], mask, options)
        if mask is not None and options.mean:  # a pixel with no window has attended to zeros
            alone = self._window_counts(out, high, mask, stride) == 0
            out = out + (alone * self.out(low.new_zeros(self.dim))).permute(0, 3, 1, 2)
        alpha = self.alpha.squeeze()
        return alpha * out + (1 - alpha) * low


def _accept_scalar_alpha(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Version 0.1 saved α as a scalar."""
    alpha = state.get(f"{prefix}alpha")
    if isinstance(alpha, Tensor) and alpha.ndim == 0:
        state[f"{prefix}alpha"] = alpha[None]
