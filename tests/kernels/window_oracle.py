"""Window attention's definition, written as loops that share no code with the package."""

import itertools

import torch


def starts(size, window, partition):
    """Each window's first key along an axis, which may lie before the map."""
    half = window // 2
    if partition != "overlap":
        return list(range(-half if partition == "shifted" else 0, size, window))
    found = [0]
    while found[-1] + window < size:
        found.append(found[-1] + half)
    return found


def spans(size, window, partition):
    """Each window's first key along an axis, and the one after its last."""
    return [(max(start, 0), min(start + window, size)) for start in starts(size, window, partition)]


def _slices(visible, window, partition, stride):
    """Each window's keys and queries along an axis, on a map that ends with its last visible line."""
    found = starts(max(index for index, seen in enumerate(visible) if seen) + 1, window, partition)
    for start in found:
        left_over = stride - 1 if start == found[-1] else 0
        first, stop = max(start, 0), start + window
        yield slice(first, stop), slice(first * stride, stop * stride + left_over)


def by_loops(
    q, k, v, *, heads, window, stride, partition="overlap", reduce="mean", scale=None, key_padding_mask=None
):
    size = q.shape[3] // heads
    scale = size**-0.5 if scale is None else scale
    out, counts = q * 0, torch.zeros_like(q)
    for image in range(len(q)):
        visible = torch.ones(k.shape[1:3], dtype=torch.bool)
        if key_padding_mask is not None:
            visible = ~key_padding_mask[image].cpu()
        if not visible.any():
            continue
        down, across = (_slices(visible.any(other), window, partition, stride) for other in (1, 0))
        for (rows, query_rows), (columns, query_columns) in itertools.product(down, across):
            kept = visible[rows, columns]
            if kept.any():
                keys, values = (x[image, rows, columns][kept].unflatten(1, (heads, size)) for x in (k, v))
                queries = q[image, query_rows, query_columns].unflatten(2, (heads, size))
                weights = (scale * torch.einsum("yxhc,nhc->yxhn", queries, keys)).softmax(3)
                attended = torch.einsum("yxhn,nhc->yxhc", weights, values)
                out[image, query_rows, query_columns] += attended.flatten(2)
                counts[image, query_rows, query_columns] += 1
    assert key_padding_mask is not None or counts.min() >= 1
    return out / counts.clamp(min=1) if reduce == "mean" else out
