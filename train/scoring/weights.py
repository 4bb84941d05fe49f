"""Which weights a result came from."""

import hashlib
from pathlib import Path
from typing import NamedTuple


class WeightsFile(NamedTuple):
    path: str
    sha256: str

    @classmethod
    def of(cls, source: str | Path) -> "WeightsFile":
        """`source` is whatever `owinca_models.load` takes."""
        from owinca_models.weights import locate  # it loads torch, which scoring --pred does without

        path = locate(source)
        with path.open("rb") as file:
            return cls(str(path.absolute()), hashlib.file_digest(file, "sha256").hexdigest())
