"""Gives FlopCounterMode a formula for each op. Like torch's own, they count products and convolutions.

Registering with torch would import its counter, and so Triton. Each active counter gets the formulas instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from owinca_kernels.private import get_active_flop_registries

FORMULAS: dict[Any, Callable[..., int]] = {}


def register(op: Any, formula: Callable[..., int] | None, names: Sequence[str], times: int = 1) -> None:
    """`formula` takes the op's arguments by their `names`, with shapes in place of tensors. None counts 0."""

    def count_flops(*arguments: Any, **_: Any) -> int:
        shapes = [x.shape if isinstance(x, Tensor) else x for x in arguments]
        return times * formula(**dict(zip(names, shapes, strict=True))) if formula else 0

    FORMULAS[op] = count_flops


def update_active_counters() -> None:
    """Add the formulas to each active FlopCounterMode. A counter's `custom_mapping` takes precedence."""
    for registry in get_active_flop_registries():
        registry.update(FORMULAS | registry)
