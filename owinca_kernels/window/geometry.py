"""Where the windows lie on the coarse map, and how the fine map lies over it."""

from typing import NamedTuple

PARTITIONS = ("overlap", "tile", "shifted")

Size = tuple[int, int]


class Options(NamedTuple):
    """A call's checked options, as every backend takes them."""

    heads: int
    window: int
    partition: str
    mean: bool
    stride: int  # queries for each key, along an axis
    scale: float | None  # of the scores; None for 1/√(head size)


class Axis(NamedTuple):
    """Window i holds cells `first + i·step` and the next, where they exist.

    It holds the queries over those cells. The last window also holds the next `stride − 1`, which is the most
    that a network which rounds down leaves over.
    """

    size: int  # keys along the axis
    cell: int  # keys along a whole cell: half a window
    cells: int
    first: int
    step: int
    windows: int

    def start(self, window: int) -> int:
        """The window's first key, which may lie before the map."""
        return (self.first + window * self.step) * self.cell

    def end(self) -> int:
        """The key after the last window, which may lie past the map."""
        return self.start(self.windows - 1) + 2 * self.cell

    def span(self, window: int) -> tuple[int, int]:
        """The window's first key on the map, and the one after its last."""
        start = self.start(window)
        return max(start, 0), min(start + 2 * self.cell, self.size)


def axis(size: int, window: int, partition: str) -> Axis:
    cell = window // 2
    cells = -(-size // cell)
    if partition == "overlap":
        return Axis(size, cell, cells, 0, 1, max(cells - 1, 1))
    if partition == "tile":
        return Axis(size, cell, cells, 0, 2, (cells + 1) // 2)
    return Axis(size, cell, cells, -1, 2, cells // 2 + 1)


def axes(height: int, width: int, window: int, partition: str) -> tuple[Axis, Axis]:
    return axis(height, window, partition), axis(width, window, partition)


def smallest_equal_window(window: int, height: int, width: int, partition: str) -> int:
    """Every window that covers the map gives the same result, so kernels need not pad to a larger one."""
    side = max(height, width)
    return min(window, 2 * side if partition == "shifted" else side + side % 2)


def fits(fine: Size, coarse: Size, stride: int) -> bool:
    """Whether each coarse side is the fine one over `stride`, rounded up or down.

    Any chain of strided layers that each round up or down ends at one of those two.
    """
    return abs(fine[0] - stride * coarse[0]) < stride and abs(fine[1] - stride * coarse[1]) < stride


def infer_stride(fine: Size, coarse: Size) -> int | None:
    """The exact ratio, or else the least power of two that fits, or else the nearest number that does."""
    least, power = max(fine[0] // (coarse[0] + 1), fine[1] // (coarse[1] + 1)) + 1, 1
    while power < least:
        power *= 2
    power_fits = fits(fine, coarse, power)
    if power_fits and power <= max(coarse[0], coarse[1]):
        # No other ratio can be exact here. Not asking lets one compiled graph serve every size.
        return power
    exact = fine[0] // coarse[0]
    if fine[0] == exact * coarse[0] and fine[1] == exact * coarse[1]:
        return exact
    if power_fits:
        return power
    if not fits(fine, coarse, least):
        return None
    # The strides that fit are consecutive.
    nearest = max((2 * sum(fine) + sum(coarse)) // (2 * sum(coarse)), least)
    while not fits(fine, coarse, nearest):
        nearest -= 1
    return nearest
