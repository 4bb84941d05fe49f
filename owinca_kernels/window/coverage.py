"""Which windows each image of a padded batch has, and how many of them reach each query.

Everything here has a fixed shape and reads no value, so it compiles, exports and never waits for a GPU.
"""

import torch
from torch import Tensor

from owinca_kernels.window.geometry import Axis, Size


def own_windows(mask: Tensor, down: Axis, across: Axis) -> Tensor:
    """[B, 2]: the windows that each image has alone, when it ends at its last unmasked row and column."""

    def along(a: Axis, padding: Tensor) -> Tensor:
        offset = (2 * a.step - 2 - a.first) * a.cell
        needed = torch.arange(offset, offset + a.size, device=mask.device) // (a.step * a.cell)
        return torch.where(padding, 0, needed).amax(1)

    return torch.stack([along(down, mask.all(2)), along(across, mask.all(1))], 1).clamp(min=1)


def _holding(a: Axis, length: int, stride: int, windows: Tensor | int, like: Tensor) -> Tensor:
    """[..., length, a.windows]: 1 where one of the first `windows` holds a position at this stride."""
    index = torch.arange(a.windows, device=like.device)
    offset = torch.arange(length, device=like.device)[:, None] - (a.first + index * a.step) * a.cell * stride
    side = 2 * a.cell * stride + (index == windows - 1) * (stride - 1)
    return ((offset >= 0) & (offset < side) & (index < windows)).to(like.dtype)


def window_counts(
    down: Axis, across: Axis, fine: Size, stride: int, mask: Tensor | None, like: Tensor
) -> Tensor:
    """[B or 1, *fine, 1]: how many windows with an unmasked key hold each query."""
    if mask is None:
        rows = _holding(down, fine[0], stride, down.windows, like).sum(1)
        columns = _holding(across, fine[1], stride, across.windows, like).sum(1)
        return (rows[:, None] * columns)[None, :, :, None].to(like.dtype)
    own = own_windows(mask, down, across)[:, :, None, None]
    rows, columns = (_holding(a, a.size, 1, a.windows, like) for a in (down, across))
    has_keys = (rows.mT @ (~mask).to(like.dtype) @ columns > 0).to(like.dtype)
    rows = _holding(down, fine[0], stride, own[:, 0], like)
    columns = _holding(across, fine[1], stride, own[:, 1], like)
    return (rows @ has_keys @ columns.mT)[..., None]
