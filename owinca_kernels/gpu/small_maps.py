"""The rule for maps whose kernels are bound by latency, and so can be compiled more cheaply."""

MAX_SMALL_SIDE = 32


def is_small_and_unaligned(pixel_count: int, alignment: int) -> bool:
    """Such a map takes a tile with fewer elements for each thread, since each has its own load to compile."""
    return alignment == 1 and pixel_count <= MAX_SMALL_SIDE**2
