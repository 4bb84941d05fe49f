"""Window attention's Triton kernels.

A tile's rows are (pixel, head) pairs. Where cells are too small for a matrix unit, a tile holds a group of
heads and the scores between different heads are masked.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu.arithmetic import count_blocks, dot
from owinca_kernels.gpu.launch import Kernel

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for."""

    heads: int
    head_size: int
    padded: int  # head_size, as a tile side
    group: int  # heads in a tile
    stride: int
    cell_height: int
    cell_width: int
    first: int  # as in geometry.Axis
    step: int
    grids: int  # sets of disjoint windows along an axis
    whole: bool  # every key block is full, so no score needs a mask
    ragged: bool  # the queries need not end where the keys do
    fine_unit: (
        int  # a known factor of the fine map's sides, which saves registers: the stride, or 1 if ragged
    )
    masked: bool
    mean: bool
    softmax_scale: float
    query_block: int
    key_block: int
    query_tiles: int  # blocks in a cell, or in a window for the keys' pass
    key_tiles: int  # blocks in a window
    precision: str


@triton.jit
def _holding(cell: tensor, windows: tensor, L: constexpr) -> tl.tuple:
    """The first window along an axis that holds the cell, and the one after the last."""
    first = tl.maximum((cell - L.first + L.step - 2) // L.step, 0)
    return first, tl.minimum((cell - L.first) // L.step + 1, windows)


@triton.jit
def _first_cell(window: tensor, L: constexpr) -> tensor:
    return L.first + window * L.step


@triton.jit
def _grid(row: tensor, column: tensor, L: constexpr) -> tensor:
    """Windows of one grid are disjoint, so each grid has its own plane of statistics and partial sums."""
    return row % L.grids * L.grids + column % L.grids


@triton.jit
def _fine_size(size: tl.tuple, fine_height: tensor, fine_width: tensor, L: constexpr) -> tl.tuple:
    """The fine map's size, in steps of L.fine_unit."""
    if not L.ragged:
        fine_height, fine_width = size
    return fine_height, fine_width


@triton.jit
def _own_windows(own: tensor, image: tensor, down: tensor, across: tensor, L: constexpr) -> tl.tuple:
    """The windows along each axis, without those in the image's padding."""
    if L.masked:
        down, across = tl.load(own + 2 * image.to(tl.int64)), tl.load(own + 2 * image.to(tl.int64) + 1)
    return down, across


@triton.jit
def _query_stop(window: tensor, windows: tensor, length: tensor, cell: constexpr, L: constexpr) -> tensor:
    """The query after a window's last along an axis. The last window takes what rounding down left over."""
    left_over = tl.where(window == windows - 1, L.stride - 1, 0)
    return tl.minimum((_first_cell(window, L) + 2) * (cell * L.stride) + left_over, length)


@triton.jit
def _locate(
    index: tensor,
    corner: tl.tuple,
    stop: tl.tuple,
    width: tensor,
    cells: constexpr,
    stride: constexpr,
    unit: constexpr,
    L: constexpr,
) -> tl.tuple:
    """The pixel of each row of a square of `cells` cells a side, and whether it lies between 0 and `stop`.

    `stop` and the map's width are in steps of `unit`.
    """
    rows: constexpr = cells * L.cell_height * stride
    columns: constexpr = cells * L.cell_width * stride
    position = index // L.group
    y = corner[0] * (L.cell_height * stride) + position // columns
    x = corner[1] * (L.cell_width * stride) + position % columns
    present = (position < rows * columns) & (y >= 0) & (y < stop[0] * unit) & (x >= 0) & (x < stop[1] * unit)
    return y.to(tl.int64) * (width * unit) + x, present


@triton.jit
def _locate_in_box(index: tensor, box: tl.tuple, width: tensor, L: constexpr) -> tl.tuple:
    """`_locate` for a rectangle of the map whose size is known only at run time."""
    top, left, rows, columns = box
    position = index // L.group
    # Unsigned, and with no remainder: a run-time division is dear in registers.
    row = (position.to(tl.uint32) // columns.to(tl.uint32)).to(tl.int64)
    return top.to(tl.int64) * width + left + position + row * (width - columns), position < rows * columns


@triton.jit
def _unmasked(mask: tensor, image: tensor, size: tl.tuple, place: tl.tuple, L: constexpr) -> tl.tuple:
    """The place of a block of keys, without the masked ones. Those are never loaded, so they may hold NaN."""
    pixel, present = place
    if L.masked:
        present = tl.load(mask + image.to(tl.int64) * size[0] * size[1] + pixel, present, 1) == 0
    return pixel, present


@triton.jit
def _address(
    image: tensor,
    group: tensor,
    size: tl.tuple,
    index: tensor,
    place: tl.tuple,
    unit: constexpr,
    L: constexpr,
) -> tl.tuple:
    """Offsets and mask of a tile of a [B, H, W, C] map."""
    pixel, present = place
    pixel += image.to(tl.int64) * size[0] * size[1] * (unit * unit)
    row = pixel * L.heads + group * L.group + index % L.group
    channel = tl.arange(0, L.padded)
    return row[:, None] * L.head_size + channel, present[:, None] & (channel < L.head_size)


@triton.jit
def _statistics(
    image: tensor, group: tensor, grid: tensor, fine: tl.tuple, index: tensor, pixel: tensor, L: constexpr
) -> tl.tuple:
    """Offsets of the maxima, log totals and deltas in [B, groups, grids², 3, fine pixels, group]."""
    plane = fine[0].to(tl.int64) * fine[1] * (L.fine_unit * L.fine_unit * L.group)
    first = ((image.to(tl.int64) * (L.heads // L.group) + group) * (L.grids * L.grids) + grid) * 3 * plane
    offsets = first + pixel * L.group + index % L.group
    return offsets, offsets + plane, offsets + 2 * plane


@triton.jit
def _scores(a: tensor, b: tensor, L: constexpr) -> tensor:
    """Not yet scaled. Blocks start at multiples of the group, so a row's head is its index modulo that."""
    scores = dot(a, tl.trans(b), L.precision)
    if L.group > 1:
        same_head = tl.arange(0, a.shape[0])[:, None] % L.group == tl.arange(0, b.shape[0]) % L.group
        scores = tl.where(same_head, scores, -INFINITY)
    return scores


@triton.jit
def _exponential(difference: tensor, L: constexpr) -> tensor:
    """Scaling comes last: fused into the subtraction, it would leave a huge score unequal to itself."""
    return tl.exp2(difference * (L.softmax_scale * LOG2_E))


@triton.jit
def _locate_keys(size: tl.tuple, row: tensor, column: tensor, tile: tensor, L: constexpr) -> tl.tuple:
    index = tile * L.key_block + tl.arange(0, L.key_block)
    return index, _locate(index, (_first_cell(row, L), _first_cell(column, L)), size, size[1], 2, 1, 1, L)


@triton.jit
def _key_block(
    queries: tensor, k: tensor, v: tensor, mask: tensor, window: tl.tuple, tile: tensor, L: constexpr
) -> tl.tuple:
    """One block of a window's keys and values, and its scores."""
    image, group, size, row, column = window
    index, place = _locate_keys(size, row, column, tile, L)
    place = _unmasked(mask, image, size, place, L)
    offsets, present = _address(image, group, size, index, place, 1, L)
    keys = tl.load(k + offsets, present, 0.0)
    values, scores = tl.load(v + offsets, present, 0.0), _scores(queries, keys, L)
    if not L.whole:
        scores = tl.where(place[1], scores, -INFINITY)
    return keys, values, scores


@triton.jit
def _raise_maximum(maximum: tensor, scores: tensor, L: constexpr) -> tl.tuple:
    """A step of the online softmax: the new maximum, the factor on earlier sums, and the new terms."""
    raised = tl.max(scores, 1)
    if L.key_tiles == 1 and not L.masked:
        decay = tl.zeros_like(raised)
    else:
        # A block can lie wholly outside the map or be wholly masked, and its maximum must stay finite.
        raised = tl.maximum(tl.maximum(maximum, raised), -3e38)
        decay = _exponential(maximum - raised, L)
    return raised, decay, _exponential(scores - raised[:, None], L)


@triton.jit
def _query_program(start: tensor, fine: tl.tuple, windows: tl.tuple, own: tensor, L: constexpr) -> tl.tuple:
    """A program takes one block of one cell's queries. Heads vary fastest: they share cache lines."""
    down = count_blocks(fine[0], L.cell_height * L.stride // L.fine_unit)
    across = count_blocks(fine[1], L.cell_width * L.stride // L.fine_unit)
    program = start + tl.program_id(0)
    group, program = program % (L.heads // L.group), program // (L.heads // L.group)
    tile, cell = program % L.query_tiles, program // L.query_tiles
    image, row, column = cell // across // down, cell // across % down, cell % across
    index = tile * L.query_block + tl.arange(0, L.query_block)
    windows_down, windows_across = _own_windows(own, image, windows[0], windows[1], L)
    stop = fine
    if L.masked:
        stop = (
            _query_stop(windows_down - 1, windows_down, fine[0], L.cell_height, L),
            _query_stop(windows_across - 1, windows_across, fine[1], L.cell_width, L),
        )
    place = _locate(index, (row, column), stop, fine[1], 1, L.stride, L.fine_unit, L)
    if L.ragged:
        # Queries left over lie in one more cell, which takes the last window. Cells past it take none.
        row -= (row == _first_cell(windows_down - 1, L) + 2).to(row.dtype)
        column -= (column == _first_cell(windows_across - 1, L) + 2).to(column.dtype)
    top, bottom = _holding(row, windows_down, L)
    left, right = _holding(column, windows_across, L)
    if L.masked:
        bottom, right = tl.maximum(bottom, top), tl.maximum(right, left)
    return image, group, index, place, (top, left, right - left, (bottom - top) * (right - left))


@triton.jit
def _windows_with_keys(mask: tensor, image: tensor, size: tl.tuple, held: tl.tuple, L: constexpr) -> tensor:
    top, left, across, count = held
    found = tl.zeros((L.key_block,), tl.int32)  # a bit for each window, so that one reduction serves all
    for n in range(count):
        for tile in range(L.key_tiles):
            _index, place = _locate_keys(size, top + n // across, left + n % across, tile, L)
            found |= (_unmasked(mask, image, size, place, L)[1].to(tl.int32) << n).to(tl.int32)
    return tl.sum(tl.max(found[:, None] >> tl.arange(0, 4) & 1, 0), 0)


@Kernel
def window_forward(
    start: tensor,
    q: pointer_type,
    k: pointer_type,
    v: pointer_type,
    mask: pointer_type,
    own: pointer_type,
    out: pointer_type,
    height: tensor,
    width: tensor,
    windows_down: tensor,
    windows_across: tensor,
    fine_height: tensor,
    fine_width: tensor,
    L: constexpr,
) -> None:
    """`mask` and `own`, as in coverage.py, are None unless L.masked. Queries in no window are not written."""
    size = (height, width)
    fine = _fine_size(size, fine_height, fine_width, L)
    image, group, index, place, held = _query_program(start, fine, (windows_down, windows_across), own, L)
    top, left, across, count = held
    offsets, present = _address(image, group, fine, index, place, L.fine_unit, L)
    queries = tl.load(q + offsets, present, 0.0)
    folded = tl.zeros((L.query_block, L.padded), tl.float32)
    with_keys = tl.zeros((L.query_block,), tl.float32)
    for n in range(count):
        window = (image, group, size, top + n // across, left + n % across)
        maximum = tl.full((L.query_block,), -INFINITY, tl.float32)
        total, attended = tl.zeros_like(maximum), tl.zeros_like(folded)
        for tile in range(L.key_tiles):
            _keys, values, scores = _key_block(queries, k, v, mask, window, tile, L)
            maximum, decay, terms = _raise_maximum(maximum, scores, L)
            total = total * decay + tl.sum(terms, 1)
            attended = attended * decay[:, None] + dot(terms.to(values.dtype), values, L.precision)
        if L.masked:
            with_keys += tl.where(total == 0, 0.0, 1.0)
            total = tl.where(total == 0, 1.0, total)
        folded += attended * (1 / total)[:, None]
    if L.mean:
        if L.masked:
            folded *= (1 / tl.maximum(with_keys, 1.0))[:, None]
        else:
            folded *= 1 / count.to(tl.float32)
    tl.store(out + offsets, folded, present)


@Kernel
def window_query_backward(
    start: tensor,
    grad: pointer_type,
    q: pointer_type,
    k: pointer_type,
    v: pointer_type,
    mask: pointer_type,
    own: pointer_type,
    q_grad: pointer_type,
    statistics: pointer_type,
    height: tensor,
    width: tensor,
    windows_down: tensor,
    windows_across: tensor,
    fine_height: tensor,
    fine_width: tensor,
    L: constexpr,
) -> None:
    """q's gradient, and for each query and window the three numbers that the keys' pass needs."""
    size = (height, width)
    fine = _fine_size(size, fine_height, fine_width, L)
    image, group, index, place, held = _query_program(start, fine, (windows_down, windows_across), own, L)
    top, left, across, count = held
    offsets, present = _address(image, group, fine, index, place, L.fine_unit, L)
    queries, grads = tl.load(q + offsets, present, 0.0), tl.load(grad + offsets, present, 0.0)
    divisor = count.to(tl.float32) if L.mean else 1.0
    if L.mean and L.masked:
        divisor = tl.maximum(_windows_with_keys(mask, image, size, held, L), 1).to(tl.float32)
    folded = tl.zeros((L.query_block, L.padded), tl.float32)
    for n in range(count):
        row, column = top + n // across, left + n % across
        window = (image, group, size, row, column)
        maximum = tl.full((L.query_block,), -INFINITY, tl.float32)
        total, delta = tl.zeros_like(maximum), tl.zeros_like(maximum)
        for tile in range(L.key_tiles):
            keys, values, scores = _key_block(queries, k, v, mask, window, tile, L)
            maximum, decay, terms = _raise_maximum(maximum, scores, L)
            total = total * decay + tl.sum(terms, 1)
            delta = delta * decay + tl.sum(terms * dot(grads, tl.trans(values), L.precision), 1)
        if L.masked:
            total = tl.where(total == 0, 1.0, total)
        delta /= total
        # For a window of one block, the compiler merges this pass's loads and exponentials with the first's.
        for tile in range(L.key_tiles):
            keys, values, scores = _key_block(queries, k, v, mask, window, tile, L)
            terms = _exponential(scores - maximum[:, None], L)
            score_grad = terms * (dot(grads, tl.trans(values), L.precision) - delta[:, None])
            folded += dot(score_grad.to(keys.dtype), keys, L.precision) * (1 / total)[:, None]
        slots = _statistics(image, group, _grid(row, column, L), fine, index, place[0], L)
        tl.store(statistics + slots[0], maximum, place[1])
        tl.store(statistics + slots[1], tl.log2(total * divisor), place[1])
        tl.store(statistics + slots[2], delta, place[1])
    tl.store(q_grad + offsets, folded * (L.softmax_scale / divisor), present)


@triton.jit
def _query_box(row: tensor, column: tensor, windows: tl.tuple, fine: tl.tuple, L: constexpr) -> tl.tuple:
    """The top, left, rows and columns of a window's queries. A window in the padding has no rows."""
    top = tl.maximum(_first_cell(row, L), 0) * (L.cell_height * L.stride)
    left = tl.maximum(_first_cell(column, L), 0) * (L.cell_width * L.stride)
    rows = _query_stop(row, windows[0], fine[0], L.cell_height, L) - top
    columns = _query_stop(column, windows[1], fine[1], L.cell_width, L) - left
    return top, left, tl.where((row < windows[0]) & (column < windows[1]), rows, 0), columns


@Kernel
def window_key_backward(
    start: tensor,
    grad: pointer_type,
    q: pointer_type,
    k: pointer_type,
    v: pointer_type,
    mask: pointer_type,
    own: pointer_type,
    statistics: pointer_type,
    k_parts: pointer_type,
    v_parts: pointer_type,
    height: tensor,
    width: tensor,
    windows_down: tensor,
    windows_across: tensor,
    fine_height: tensor,
    fine_width: tensor,
    splits: tensor,
    L: constexpr,
) -> None:
    """One block of a window's keys against a share of its queries. Parts are [B, grids², splits, H, W, C]."""
    size = (height, width)
    fine = _fine_size(size, fine_height, fine_width, L)
    program = start + tl.program_id(0)
    group, program = program % (L.heads // L.group), program // (L.heads // L.group)
    tile, program = program % L.key_tiles, program // L.key_tiles
    split, window = program % splits, program // splits
    column, window = window % windows_across, window // windows_across
    row, image = window % windows_down, window // windows_down
    corner, grid = (_first_cell(row, L), _first_cell(column, L)), _grid(row, column, L)
    key_index, key_place = _locate_keys(size, row, column, tile, L)
    unmasked = _unmasked(mask, image, size, key_place, L)
    key_offsets, key_present = _address(image, group, size, key_index, unmasked, 1, L)
    keys, values = tl.load(k + key_offsets, key_present, 0.0), tl.load(v + key_offsets, key_present, 0.0)
    key_grad = tl.zeros((L.key_block, L.padded), tl.float32)
    value_grad = tl.zeros_like(key_grad)
    if L.ragged:
        box = _query_box(row, column, _own_windows(own, image, windows_down, windows_across, L), fine, L)
        blocks = tl.cdiv(box[2] * box[3] * L.group, L.query_block)
    else:
        blocks = L.query_tiles
    for block in range(split, blocks, splits):
        index = block * L.query_block + tl.arange(0, L.query_block)
        if L.ragged:
            place = _locate_in_box(index, box, fine[1], L)
        else:
            place = _locate(index, corner, fine, fine[1], 2, L.stride, L.fine_unit, L)
        offsets, present = _address(image, group, fine, index, place, L.fine_unit, L)
        queries, grads = tl.load(q + offsets, present, 0.0), tl.load(grad + offsets, present, 0.0)
        slots = _statistics(image, group, grid, fine, index, place[0], L)
        maximum = tl.load(statistics + slots[0], place[1], 0.0)
        log_total = tl.load(statistics + slots[1], place[1], 0.0)
        delta = tl.load(statistics + slots[2], place[1], 0.0)
        # Absent queries have zero gradients. The clamp bounds absent keys, and scores rounded differently.
        below = tl.minimum(_scores(keys, queries, L) - maximum, 0.0)
        weights = tl.exp2(below * (L.softmax_scale * LOG2_E) - log_total)
        value_grad += dot(weights.to(grads.dtype), grads, L.precision)
        score_grad = weights * (dot(values, tl.trans(grads), L.precision) - delta)
        key_grad += dot(score_grad.to(queries.dtype), queries, L.precision)
    if L.masked:
        key_grad = tl.where(unmasked[1][:, None], key_grad, 0.0)
        value_grad = tl.where(unmasked[1][:, None], value_grad, 0.0)
    part = (image.to(tl.int64) * (L.grids * L.grids) + grid) * splits + split
    key_offsets, key_present = _address(part, group, size, key_index, key_place, 1, L)
    tl.store(k_parts + key_offsets, key_grad * L.softmax_scale, key_present)
    tl.store(v_parts + key_offsets, value_grad, key_present)


@Kernel
def window_fold(
    start: tensor,
    k_parts: pointer_type,
    v_parts: pointer_type,
    k_grad: pointer_type,
    v_grad: pointer_type,
    height: tensor,
    width: tensor,
    windows_down: tensor,
    windows_across: tensor,
    splits: tensor,
    block: constexpr,
    L: constexpr,
) -> None:
    """Adds up each key's parts in a fixed order. A program takes a block of one row of the map."""
    channels: constexpr = L.heads * L.head_size
    length = width.to(tl.int64) * channels
    blocks = count_blocks(length, block)
    program = start + tl.program_id(0)
    image, y = program // blocks // height, program // blocks % height
    index = program % blocks * block + tl.arange(0, block)
    top, bottom = _holding(y // L.cell_height, windows_down, L)
    left, right = _holding((index // channels).to(width.dtype) // L.cell_width, windows_across, L)
    key_grad = tl.zeros((block,), tl.float32)
    value_grad = tl.zeros_like(key_grad)
    for row in range(top, bottom):
        for split in range(splits):
            for side in tl.static_range(L.grids):
                part = (image * (L.grids * L.grids) + _grid(row, side, L)) * splits + split
                offsets = (part * height + y) * length + index
                mask = (index < length) & ((right - left == 2) | (left % L.grids == side))
                key_grad += tl.load(k_parts + offsets, mask, 0.0)
                value_grad += tl.load(v_parts + offsets, mask, 0.0)
    offsets = (image * height + y) * length + index
    tl.store(k_grad + offsets, key_grad, index < length)
    tl.store(v_grad + offsets, value_grad, index < length)
