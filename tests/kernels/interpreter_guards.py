"""Makes Triton's interpreter a stricter stand-in for a GPU, through its private names.

It gains a bounds check, a race check, bfloat16, and TF32's truncation.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle


class Launch:
    """The tensors of the launch in progress, and what it has done to them."""

    spans: ClassVar[list] = []
    read: ClassVar[set] = set()
    written: ClassVar[dict] = {}
    updated: ClassVar[dict] = {}
    writers: ClassVar[dict] = {}


def _touch(pointers, mask):
    """The unmasked addresses, and the one argument that holds them all."""
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if not addresses.size:
        return addresses, None
    low, high = int(addresses.min()), int(addresses.max())
    span = next((span for span in Launch.spans if span[0] <= low and high < span[1]), None)
    if span is None:
        raise IndexError("a kernel reached out of bounds")
    return addresses, span


def _widen(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _truncate(x):
    return Handle((x.data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32), tl.float32)


def _span(x):
    """From a tensor's first byte to the one after its last. Only its first axis may have gaps."""
    size = x.nbytes if x.is_contiguous() else (len(x) - 1) * x.stride(0) * x.itemsize + x[0].nbytes
    return x.data_ptr(), x.data_ptr() + size


def _launch(original, executor, *arguments, **options):
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    assert all(x.is_contiguous() or x[0].is_contiguous() for x in tensors)
    Launch.spans = [_span(x) for x in tensors]
    Launch.read, Launch.written = set(), {}
    named = zip(executor.arg_names, arguments, strict=False)
    updated = [_span(x) for name, x in named if name.startswith("updated_") and x is not None]
    Launch.updated, Launch.writers = {span: [] for span in updated}, {}
    with np.errstate(all="ignore"):  # masked lanes may overflow or divide by zero
        original(executor, *arguments, **options)
    # Programs and warps run in any order, which cannot matter under these two rules.
    assert not Launch.read & Launch.written.keys() - set(updated), "a kernel reads a tensor that it writes"
    # A parameter named updated_* is the exception, if only the program that writes an address reads it.
    for parts in Launch.updated.values():
        for addresses, program in parts:
            assert all(Launch.writers.get(address, program) == program for address in addresses), (
                "an update races"
            )
    for parts in Launch.written.values():
        addresses = np.concatenate(parts)
        assert len(np.unique(addresses)) == len(addresses), "a kernel writes an address twice"


def _load(original, builder, pointers, mask, *rest):
    addresses, span = _touch(pointers, mask)
    Launch.read.add(span)
    if span in Launch.updated:
        Launch.updated[span].append((addresses, builder.grid_idx))
    return original(builder, pointers, mask, *rest)


def _store(original, builder, pointers, values, mask, *rest):
    addresses, span = _touch(pointers, mask)
    if span:
        Launch.written.setdefault(span, []).append(addresses)
    if span in Launch.updated:
        Launch.writers |= dict.fromkeys(addresses, builder.grid_idx)
    return original(builder, pointers, values, mask, *rest)


def _atomic(*_):
    raise AssertionError("a kernel uses an atomic operation")


def _dot(original, builder, a, b, accumulator, precision, *rest):
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":
        a, b = _truncate(a), _truncate(b)
    return original(builder, _widen(a), _widen(b), accumulator, precision, *rest)


def _cast(original, builder, x, dtype):
    if dtype.scalar == tl.bfloat16:
        return Handle(torch.tensor(_widen(x).data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    return original(builder, _widen(x), dtype)


def _binary(original, builder, a, b, operation):
    assert a.dtype.scalar != tl.bfloat16, "the interpreter gets bfloat16 arithmetic wrong"
    return original(builder, a, b, operation)


def _patch_tensor(original, tensor, scope):
    """Triton 3.6 converts a loop bound in a way that NumPy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _patch_language(original, _function):
    """Patches both namespaces at the launch: kernels use `tl`, and Triton's own functions `tl.core`."""
    return original(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))


def _call(_original, function, *arguments, **options):
    """The launch has patched the language already; doing so again for each call takes most of the time."""
    return function.rewrite()(*arguments, **options)


def install(patch):
    def wrap(owner, name, wrapper):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))

    # Overflow assertions are computed but never raised. A wrapped offset fails the bounds check.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    wrap(interpreter.GridExecutor, "__call__", _launch)
    wrap(interpreter.InterpretedFunction, "__call__", _call)
    wrap(interpreter, "_patch_lang_tensor", _patch_tensor)
    wrap(interpreter, "_patch_lang", _patch_language)
    wrap(Builder, "create_masked_load", _load)
    wrap(Builder, "create_masked_store", _store)
    wrap(Builder, "create_atomic_rmw", _atomic)
    wrap(Builder, "create_atomic_cas", _atomic)
    wrap(Builder, "create_dot", _dot)
    wrap(Builder, "cast_impl", _cast)
    wrap(Builder, "binary_op", _binary)
