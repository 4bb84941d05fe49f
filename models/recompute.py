"""Activation checkpointing by block, which counts each batch once in the batch norms' running statistics."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def innermost_blocks(module: nn.Module) -> list[nn.Module]:
    """A network's repeated units: the smallest members of its containers that have layers of their own."""
    found = []
    for child in module.children():
        inner = innermost_blocks(child)
        is_block = (
            isinstance(module, CONTAINERS) and not isinstance(child, CONTAINERS) and list(child.children())
        )
        found += inner or ([child] if is_block else [])
    return found


def set_recomputed(block: nn.Module, enable: bool) -> None:
    """While enabled, training keeps only the block's inputs, and runs it again in the backward pass."""
    if enable:
        block.forward = partial(_recomputed, block)
    elif getattr(block.forward, "func", None) is _recomputed:
        del block.forward


def _recomputed(block: nn.Module, *inputs: Any, **named: Any) -> Any:
    if not (block.training and torch.is_grad_enabled()):
        return type(block).forward(block, *inputs, **named)
    count, names = len(inputs), list(named)

    def forward(*values: Any) -> Any:
        return type(block).forward(block, *values[:count], **dict(zip(names, values[count:], strict=True)))

    # An outer checkpoint can let go only of positional tensors. DenseNet goes on adding to its list of maps.
    inputs = tuple(list(x) if isinstance(x, list) else x for x in (*inputs, *named.values()))
    if torch.compiler.is_compiling():  # a compiled graph applies each buffer update once by itself
        return checkpoint(forward, *inputs, use_reentrant=False)
    return checkpoint(
        forward, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _scratch_buffers(block))
    )


@contextmanager
def _scratch_buffers(block: nn.Module) -> Iterator[None]:
    kept = [
        (module, name, buffer)
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    for module, name, buffer in kept:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in kept:
            setattr(module, name, buffer)
