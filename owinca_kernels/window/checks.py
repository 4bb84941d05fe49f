"""Window attention's argument checks. Messages use the caller's names and layout."""

import math

import torch
from torch import Tensor

from owinca_kernels.checks import check_device, check_heads, check_option
from owinca_kernels.window.geometry import PARTITIONS, Size, fits, infer_stride


def check_options(
    channels: int,
    heads: int,
    window: int,
    partition: str,
    reduce: str,
    stride: int | None = None,
    scale: float | None = None,
) -> None:
    check_heads(channels, heads)
    if not isinstance(window, int) or window < 2 or window % 2:
        raise ValueError(f"window must be an even number from 2 up, got {window!r}")
    check_option("partition", partition, PARTITIONS)
    check_option("reduce", reduce, ("mean", "sum"))
    if stride is not None:
        check_count("stride", stride)
    if scale is not None and not (isinstance(scale, (int, float)) and -math.inf < scale < math.inf):
        raise ValueError(f"scale must be a finite Python number or None, got {scale!r}")


def check_count(name: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, or None; got {value!r}")


def checked_stride(
    names: tuple[str, str], fine: Tensor, coarse: Tensor, height_axis: int, stride: int | None
) -> int:
    """The stride between two maps of a pyramid. Their height and width are `height_axis` and the next."""
    outer, inner = fine.shape, coarse.shape
    if outer[0] != inner[0]:
        raise ValueError(
            f"{names[0]} and {names[1]} must have one batch size, got {list(outer)} and {list(inner)}"
        )
    sizes = (outer[height_axis], outer[height_axis + 1]), (inner[height_axis], inner[height_axis + 1])
    if stride is None:
        found = infer_stride(*sizes)
        if found is not None:
            return found
    elif fits(*sizes, stride):
        return stride
    layout = "[B, H, W, C]" if height_axis == 1 else "[B, C, H, W]"
    divisor = "one whole number S" if stride is None else f"stride={stride}"
    raise ValueError(
        f"{names[1]}'s H and W must be {names[0]}'s divided by {divisor}, rounded up or down; "
        f"got {names[0]} {list(outer)} and {names[1]} {list(inner)}, as {layout}"
    )


def check_mask(mask: Tensor, name: str, coarse: Tensor, size: Size) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"key_padding_mask must be a bool tensor, True at the keys to ignore; got {found}")
    if mask.shape != (coarse.shape[0], *size):
        expected = [coarse.shape[0], *size]
        raise ValueError(f"key_padding_mask must have {name}'s [B, H, W], {expected}; got {list(mask.shape)}")
    check_device("key_padding_mask", mask, coarse)
