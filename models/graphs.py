"""Work that a GPU replays as a CUDA graph, which saves the host the cost of launching each kernel."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

KEPT_GRAPHS = 4


@dataclass
class Graph:
    """Calling it copies new inputs in and replays. The next call overwrites the output."""

    replay: Callable[[], object]
    inputs: list[Tensor]
    output: Any

    def __call__(self, *inputs: Tensor) -> Any:
        for kept, x in zip(self.inputs, inputs, strict=True):
            kept.copy_(x, non_blocking=True)
        self.replay()
        return self.output


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(function: Callable[..., Any], examples: Sequence[Sequence[Tensor]]) -> list[Graph]:
    """A graph of function(*example) for each example. They share memory, so put the largest first.

    The function really runs twice for each. A RuntimeError says why it cannot be captured.
    """
    kept = [[x.clone() for x in example] for example in examples]
    side, pool, graphs = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for inputs in kept:
            function(*inputs)  # compiles kernels, plans FFTs and times cuDNN's algorithms
            with _refusing_waits():
                function(*inputs)
        for inputs in kept:
            graph = torch.cuda.CUDAGraph()
            # Other threads go on pinning memory meanwhile.
            with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                graphs.append(Graph(graph.replay, inputs, function(*inputs)))
    torch.cuda.current_stream().wait_stream(side)
    return graphs


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait inside a capture would leave torch's allocator and generator unusable, so it is found first."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as heard:
        torch.cuda.set_sync_debug_mode("warn")  # "error" would raise in other threads too
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    for warning in heard or ():
        if "called a synchronizing" in str(warning.message):
            raise RuntimeError(f"{warning.filename}, line {warning.lineno}, waits for the GPU")


@contextmanager
def timed_convolutions() -> Iterator[None]:
    """cuDNN picks each new convolution's algorithm by timing them all."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


class GraphedModel(nn.Module):
    """model(images) without gradients. Away from a GPU, or in training mode, it simply calls the model.

    A replay reads the model's own tensors, so it sees every change made to them in place, as by an optimiser
    or load_state_dict. If one moves, the model is captured again. Each shape and precision has its own graph.
    A model that cannot be captured is called as it is, after a warning with the reason.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._addresses: list[int] = []
        self._graphs: dict[object, Callable[[Tensor], Tensor]] = {}

    def forward(self, images: Tensor) -> Tensor:
        if self.model.training or not can_capture(images.device):
            return self.model(images)
        addresses = [x.data_ptr() for x in (*self.model.parameters(), *self.model.buffers())]
        if addresses != self._addresses:
            self._addresses, self._graphs = addresses, {}
        kind = images.device.type
        mixed = torch.is_autocast_enabled(kind)
        setting = (images.shape, images.dtype, images.device, mixed and torch.get_autocast_dtype(kind))
        with torch.cuda.device(images.get_device()), torch.inference_mode(False), torch.no_grad():
            if setting not in self._graphs:
                self._graphs = dict(list(self._graphs.items())[1 - KEPT_GRAPHS :])
                # Autocast's cache would leave copies of the weights outside the graph, where they go stale.
                with torch.autocast(kind, enabled=mixed, cache_enabled=False), timed_convolutions():
                    torch.clear_autocast_cache()
                    self._graphs[setting] = self._capture(images)
            return self._graphs[setting](images).clone()

    def _capture(self, images: Tensor) -> Callable[[Tensor], Tensor]:
        try:
            return capture(self.model, [[images]])[0]
        except RuntimeError as error:
            warnings.warn(f"running without a CUDA graph: {error}", RuntimeWarning, stacklevel=2)
            return self.model
