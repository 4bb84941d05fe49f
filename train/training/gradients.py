"""A micro-batch's forward and backward passes, run eagerly or replayed as a CUDA graph."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from owinca_kernels import autotune
from owinca_kernels.private import add_each
from owinca_kernels.tuning.progress import Progress, hide_progress
from owinca_kernels.tuning.report import Report
from owinca_models import Detector, graphs
from owinca_train.errors import UserError
from owinca_train.losses import Loss, structure_loss
from owinca_train.normalization import normalize

ALIGNMENT = 16  # floats; the fused optimiser's wide loads need it
# How far a graph's loss, or one parameter's gradient, may lie from the eager one, beyond the card's noise.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 1e-2}
NOISE_MARGIN = 4


def undecided_loss(logits: Tensor, valid: Tensor | None = None) -> Tensor:
    """1 where the probability is a half, and 0 where it is 0 or 1."""
    doubt = 1 - (2 * logits.float().sigmoid() - 1).square()
    return doubt.mean() if valid is None else (doubt * valid).sum() / valid.sum().clamp_min(1)


class Gradients:
    """Adds up a batch's gradients and loss, in memory that never moves.

    All gradients are views of `flat`, so one operation clears them, clamps them or sums them over processes.
    What changes from step to step reaches the passes as tensors, since a graph replays numbers as they were.
    """

    def __init__(
        self,
        model: Detector,
        batch_size: int,
        dtype: torch.dtype,
        undecided: bool,
        compile: bool,
        criterion: Loss | None = None,
    ) -> None:
        self.model, self.batch_size, self.dtype = model, batch_size, dtype
        self.criterion = criterion or structure_loss
        self.forward = torch.compile(model) if compile else model
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        self.flat = self.parameters[0].new_zeros(sum(sizes))
        self.views = [
            self.flat.as_strided(parameter.shape, parameter.stride(), start)
            for parameter, start in zip(self.parameters, itertools.accumulate([0, *sizes]), strict=False)
        ]
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view
        self.loss, self.loss_scale = self.flat.new_zeros(()), self.flat.new_ones(())
        self.undecided_weight = self.flat.new_ones(()) if undecided else None
        self.graphs: dict[int, Callable[..., object]] = {}  # by the number of images

    def clear(self) -> None:
        self.flat.zero_()
        self.loss.zero_()

    def add(self, batch: Sequence[Tensor], seed: int) -> None:
        torch.manual_seed(seed)  # a replay draws from the generator as the eager passes would
        self.graphs.get(len(batch[0]), self._passes)(*batch)

    def autotune(self, batches: Sequence[Sequence[Tensor]], progress: Progress = hide_progress) -> Report:
        """Autotune the model and its loss for each micro-batch size. Every rank must call it."""
        examples = {len(batch[0]): tuple(batch) for batch in batches}.values()
        return autotune(_LossModule(self), *examples, progress=progress)

    def _passes(self, *batch: Tensor) -> None:
        loss = self.compute_loss(*batch)
        found = torch.autograd.grad(loss, self.parameters, self.loss_scale, materialize_grads=True)
        add_each(self.views, found)
        self.loss += loss.detach()

    def compute_loss(self, images: Tensor, masks: Tensor, void: Tensor | None = None) -> Tensor:
        """The micro-batch's term of the batch's mean loss."""
        try:
            with (
                nullcontext()
                if self.dtype == torch.float32
                else torch.autocast(images.device.type, self.dtype)
            ):
                outputs = self.forward(normalize(images), aux=True)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                "batch norm cannot train on one image with a 1 × 1 map; "
                "raise --size, or give each device two images with --batch-size and --micro-batch-size"
            ) from error
        if void is None:
            loss, valid = self.criterion(outputs, masks[:, None] / 255), None
        else:  # resizing mixes pixels, so the truth is the object's share of what is not void
            known = 255 - void[:, None]
            valid = known / 255
            loss = self.criterion(outputs, (masks[:, None] / known.clamp_min(1)).clamp_max(1), valid)
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise UserError("the loss must be one number, the batch's mean, as a tensor that has a gradient")
        if self.undecided_weight is not None:
            loss = loss + self.undecided_weight * undecided_loss(outputs[0], valid)
        return loss * (len(images) / self.batch_size)

    def capture(self, batches: Sequence[Sequence[Tensor]]) -> str:
        """Replays from now on, or returns why not. The weights and running statistics stay as they were."""
        examples = sorted({len(batch[0]): batch for batch in batches}.items(), reverse=True)
        statistics = [buffer.clone() for buffer in self.model.buffers()]

        def restore() -> None:
            self.clear()
            for buffer, saved in zip(self.model.buffers(), statistics, strict=True):
                buffer.copy_(saved)

        def results() -> Tensor:
            """The gradients and then the loss, on the host so as to leave the card's memory free."""
            restore()
            for _, batch in examples:
                self.add(batch, seed=0)
            return torch.cat([self.flat.cpu(), self.loss[None].cpu()])

        expected, again = results(), results()
        # Captured on other pixels, so that a graph which kept them fails the comparison.
        decoys = [[x.flip(1) for x in batch] for _, batch in examples]
        try:
            self.graphs = dict(zip(dict(examples), graphs.capture(self._passes, decoys), strict=True))
            reason = self._difference(results(), expected, again)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
        restore()
        if reason:
            self.graphs = {}
        return reason

    def _difference(self, found: Tensor, expected: Tensor, again: Tensor) -> str:
        """Atomic sums make two eager runs differ too, and their distance is the measure of that noise."""
        gap, noise, tolerance = found - expected, again - expected, TOLERANCES[self.dtype]
        if not gap[-1].abs() <= tolerance * expected[-1].abs() + NOISE_MARGIN * noise[-1].abs():
            return f"the graph's loss is {found[-1]:.6g}, and the eager step's is {expected[-1]:.6g}"
        floor = NOISE_MARGIN * noise[:-1].norm() + tolerance**2 * expected[:-1].norm()
        names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        for name, view in zip(names, self.views, strict=True):
            place = slice(view.storage_offset(), view.storage_offset() + view.numel())
            if not gap[place].norm() <= tolerance * expected[place].norm() + floor:
                return f"the graph's gradient of {name} differs from the eager step's"
        return ""


class _LossModule(nn.Module):
    """The model and its loss as one module, so that `autotune` preserves the buffers of both."""

    def __init__(self, gradients: Gradients) -> None:
        super().__init__()
        self.model, self.criterion, self.compute_loss = (
            gradients.model,
            gradients.criterion,
            gradients.compute_loss,
        )

    def forward(self, *batches: Sequence[Tensor]) -> list[Tensor]:
        return [self.compute_loss(*batch) for batch in batches]
