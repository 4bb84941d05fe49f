"""Writing a file so that it is never half there, even after a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_FILES = "." + "[0-9a-f]" * 16 + ".*"  # a glob for what a killed process can leave behind


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write and close. If the block ends well, it goes to the disk and becomes `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}{path.suffix}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
