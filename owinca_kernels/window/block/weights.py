"""The block's parameters, and how their gradients lie in one matrix.

All of them follow from each map's M = gradᵀ·input and s = Σ grad, where the query map's input is normalised
but not yet scaled. Its weight's gradient is M·gain + s ⊗ shift, the gain's is the column sums of weight∘M,
and the shift's is s·weight. With the output map's M and s, α's is Σ weight∘M + s·bias − Σ grad∘low.
"""

from typing import NamedTuple

from torch import Tensor


class Weights(NamedTuple):
    gain: Tensor  # the layer norm's weight
    shift: Tensor  # and its bias
    query_weight: Tensor
    query_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    alpha: Tensor


def packed_rows(dim: int) -> int:
    return 2 * dim + 5


def unpacked(packed: Tensor) -> Weights:
    """Views of the matrix's rows, in the fields' order. α has the first place of the last row."""
    dim = packed.shape[1]
    query, out = packed[2 : dim + 3], packed[dim + 3 : -1]
    return Weights(packed[0], packed[1], query[:-1], query[-1], out[:-1], out[-1], packed[-1, :1])
