"""Turns bad input into a short message and a non-zero exit."""

import io
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn, TextIO

from owinca_models.errors import WeightsError

LISTED_PROBLEMS = 10
# Only CUDA's failure has a type of its own. These are torch's other allocators, C++'s and OpenCV's.
NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|Insufficient memory")


class UserError(ValueError):
    """Bad input. The message names the file or flag, and the cure."""


def listing(lines: Sequence[object]) -> str:
    """The first few of `lines`, indented, to end a message with."""
    hidden = len(lines) - LISTED_PROBLEMS
    shown = [*lines[:LISTED_PROBLEMS], *([f"and {hidden} more"] if hidden > 0 else [])]
    return "".join(f"\n  {line}" for line in shown)


def say(*lines: str, stream: TextIO | None = None) -> None:
    """Work goes on when nobody listens any more, as after Ctrl-C has ended a `| tee`."""
    stream = stream or sys.stdout
    try:
        print(*lines, sep="\n", file=stream, flush=True)
    except OSError:
        with open(os.devnull, "w") as nowhere:  # or else the flush at exit would fail too
            os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def advising_on_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not (
            isinstance(error, MemoryError) or NO_MEMORY.search(str(error))
        ):
            raise
        notes = getattr(error, "__notes__", ())
        raise UserError("\n".join([f"the device is out of memory; {advice}", *notes])) from error


@contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Only the main thread can handle signals. One that is ignored, as under nohup, stays so."""
    in_main = threading.current_thread() is threading.main_thread()
    ignored = [
        number for number in numbers if number != signal.SIGINT and signal.getsignal(number) == signal.SIG_IGN
    ]
    previous = {
        number: signal.signal(number, handler) for number in numbers if in_main and number not in ignored
    }
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


def run(function: Callable[[], object]) -> NoReturn:
    """Runs a command and exits, with the command's own status if it returns an integer."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    try:
        # As an exception, SIGTERM lets a command remove its partial files.
        with handling([signal.SIGTERM], lambda number, _: sys.exit(128 + number)):
            status = function()
    except KeyboardInterrupt:
        say("interrupted", stream=sys.stderr)
        sys.exit(130)
    except (OSError, UserError, WeightsError) as error:
        say(f"error: {error}", *getattr(error, "__notes__", ()), stream=sys.stderr)
        sys.exit(1)
    sys.exit(status if isinstance(status, int) else 0)
