"""The peak memory of a training step's activations, with and without checkpointing. It needs no GPU.

It counts the tensors that a GPU would hold, on the meta device, without the weights and their gradients.
"""

import weakref
from typing import Any
from unittest import mock

import checkout  # noqa: F401
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from owinca_kernels import backend, use_backend
from owinca_models import Detector, create_model
from owinca_train.losses import structure_loss


class LiveBytes(TorchDispatchMode):
    def __init__(self, left_out: list[torch.Tensor]) -> None:
        super().__init__()
        self.seen = weakref.WeakSet(x.untyped_storage() for x in left_out)
        self.now = self.peak = 0

    def _free(self, size: int) -> None:
        self.now -= size

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = op(*arguments, **options or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and (storage := x.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """On meta tensors torch would keep the whole score matrix, which its GPU kernels do not."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[0]


def peak_activations(model: Detector, batch: int) -> int:
    images = torch.empty(batch, 3, model.config.size, model.config.size, device="meta")
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    with (
        mock.patch.object(backend, "_missing", return_value=""),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", _attention),
        use_backend("triton"),
        LiveBytes([images, *model.parameters(), *(x.grad for x in model.parameters())]) as live,
    ):
        structure_loss(model(images, aux=True), images[:, :1]).backward()
    return live.peak


if __name__ == "__main__":
    print("GB in float32 at the papers' sizes and batches: without checkpointing, with it, and the share")
    for name, batch in (("fsel", 10), ("owincanet", 8)):
        for backbone in ("pvt_v2_b4", "pvt_v2_b2", "resnet50"):
            network = create_model(name, backbone).to("meta")
            plain = peak_activations(network, batch)
            network.set_grad_checkpointing()
            less = peak_activations(network, batch)
            print(f"{name:10}{backbone:10}{plain / 1e9:7.2f}{less / 1e9:7.2f}{less / plain:6.0%}")
