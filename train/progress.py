"""A progress bar on a terminal, and occasional plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from owinca_train.errors import say

SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(
    total: int, label: str, *, done: int = 0, shown: bool = True, unit: str = "images"
) -> Iterator[Callable[..., None]]:
    """Yields advance(images=1, note=""). Output appears above the bar. An empty `unit` hides the rate."""
    console = Console()
    text = TextColumn("{task.description}", markup=False)
    started = last_line = time.monotonic()
    first = done
    bar = Progress(BarColumn(12), text, console=console, transient=True)
    task = bar.add_task(label, total=total, completed=done)

    def advance(images: int = 1, note: str = "") -> None:
        nonlocal done, last_line
        done, now = done + images, time.monotonic()
        rate = (done - first) / max(now - started, 1e-9)
        left = timedelta(seconds=round(max(total - done, 0) / rate))
        line = "  ".join(
            filter(
                None,
                [
                    f"{label} {min(done / total, 1):.0%}",
                    note,
                    unit and f"{rate:.1f} {unit}/s",
                    f"{left} left",
                ],
            )
        )
        if console.is_interactive:
            bar.update(task, completed=done, description=line)
        elif shown and now - last_line >= SECONDS_BETWEEN_LINES:
            say(line)
            last_line = now

    if shown and console.is_interactive:
        with bar:
            yield advance
    else:
        yield advance
