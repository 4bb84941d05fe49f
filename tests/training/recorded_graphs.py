"""A stand-in for CUDA graphs on a CPU. It too replays operations on fixed tensors, and runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from owinca_models import graphs


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.replays = [], 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a value is read on the host")
        result = op(*arguments, **options or {})
        if not (op.is_view or torch.Tag.inplace_view in op.tags):
            self.steps.append(
                (op, *tree_map_only(torch.Tensor, torch.detach, (arguments, options or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for op, arguments, options, result in self.steps:
            for kept, fresh in zip(tree_leaves(result), tree_leaves(op(*arguments, **options)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.numel() and kept.data_ptr() != fresh.data_ptr():
                    kept.data.copy_(fresh)


def install(monkeypatch):
    """Returns the list of recordings, which grows."""
    recordings = []

    def capture(function, examples):
        found = []
        for example in examples:
            inputs = [x.clone() for x in example]
            function(*inputs)
            with Recording() as recording:
                output = function(*inputs)
            recordings.append(recording)
            found.append(graphs.Graph(recording.replay, inputs, output))
        return found

    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    return recordings
