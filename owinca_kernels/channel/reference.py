"""Channel attention, as in the paper."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-12


def channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> Tensor:
    scores = F.normalize(q, dim=-1, eps=EPS) @ F.normalize(k, dim=-1, eps=EPS).mT * temperature[:, None, None]
    if scores.is_complex():
        return torch.complex(scores.real.softmax(-1), scores.imag.softmax(-1)) @ v
    return scores.softmax(-1) @ v
