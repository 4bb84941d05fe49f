"""What `autotune` returns."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from owinca_kernels.backend import KERNEL_BACKENDS
from owinca_kernels.tuning.recording import Call


class ReportRow(NamedTuple):
    """A distinct op call. The measurements are None if no kernel was compared."""

    op_name: str
    shape: tuple[int, ...]  # of the first tensor
    dtype: torch.dtype
    options: str
    backward: bool
    call_count: int
    backend: str
    reason: str  # empty if the kernel is correct and the faster
    error: float | None = None
    kernel_seconds: float | None = None
    torch_seconds: float | None = None

    def format_cells(self) -> list[str]:
        times = ["-" if x is None else f"{x * 1e3:.3f}" for x in (self.kernel_seconds, self.torch_seconds)]
        return [
            self.op_name,
            f"{'x'.join(map(str, self.shape))} {str(self.dtype).removeprefix('torch.')}",
            self.options,
            "yes" if self.backward else "no",
            str(self.call_count),
            "-" if self.error is None else f"{self.error:.0e}",
            *times,
            f"{self.backend} ({self.reason})" if self.reason else self.backend,
        ]


@dataclass(frozen=True, repr=False)
class Report:
    rows: list[ReportRow]
    call_counts: dict[Call, int]
    measured_count: int  # calls that were not in the cache
    seconds: float

    def format_summary(self) -> str:
        kernel_count = sum(row.backend in KERNEL_BACKENDS for row in self.rows)
        return (
            f"Autotuning: {kernel_count} of {len(self.rows)} distinct op calls use a kernel; "
            f"{self.measured_count} measured in {self.seconds:.1f} s"
        )

    def __repr__(self) -> str:
        header = [
            "Op",
            "First input",
            "Options",
            "Backward",
            "Calls",
            "Error",
            "Kernel ms",
            "Torch ms",
            "Backend",
        ]
        table = [header, *(row.format_cells() for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([*lines, self.format_summary()])
