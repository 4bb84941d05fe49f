"""How autotuning reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

# `with progress(total, label) as advance:` surrounds each stage, and `advance()` follows each of its steps.
Progress = Callable[[int, str], AbstractContextManager[Callable[[], object]]]


def hide_progress(total: int, label: str) -> AbstractContextManager[Callable[[], object]]:
    return nullcontext(lambda: None)
