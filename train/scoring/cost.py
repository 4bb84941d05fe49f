"""How large a model is, and how much arithmetic one image takes."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from owinca_models import Detector


class Cost(NamedTuple):
    parameters: int
    flops: int  # of the matrix products and convolutions, where a multiply-add is two

    @classmethod
    def of(cls, model: Detector) -> "Cost":
        """For a model in eval mode, at its own size."""
        parameters = list(model.parameters())
        image = parameters[0].new_zeros(1, 3, *np.broadcast_to(model.config.size, 2))
        # The counter has no formula for torch's fused attention on a CPU, and would count it as nothing.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model(image)
        return cls(sum(parameter.numel() for parameter in parameters), counter.get_total_flops())
