"""One optimiser step, and the state that steps change. A step never waits for the device."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from owinca_kernels.tuning.report import Report
from owinca_models import Detector, graphs
from owinca_models.transformer import TransformerPyramid
from owinca_train.data.loader import MicroBatch
from owinca_train.errors import say
from owinca_train.losses import Loss
from owinca_train.precision import DTYPES, has_slow_attention
from owinca_train.training import schedules
from owinca_train.training.config import Config
from owinca_train.training.gradients import Gradients
from owinca_train.training.optimizer import create_optimizer, freeze
from owinca_train.training.team import Team
from owinca_train.tuning import create_progress

PLAIN_ATTENTION_PIXELS = 512**2  # beyond it, the stored attention maps would outweigh all other activations


class Trainer:
    def __init__(
        self, model: Detector, config: Config, team: Team, steps_per_epoch: int, loss: Loss | None = None
    ) -> None:
        recipe, running = config.recipe, config.running
        self.model, self.team, self.recipe = model.to(team.device), team, recipe
        self.step, self.steps_per_epoch = 0, steps_per_epoch
        model.set_channels_last_weights()
        model.set_grad_checkpointing(running.grad_checkpointing)
        self._take_from_main(model.state_dict().values())
        self.frozen = freeze(model, recipe.frozen_blocks)
        self._set_training()
        self.result = copy.deepcopy(model) if recipe.ema else model  # what is validated and saved as weights
        # Not Accelerate's mixed precision, which runs fp16 as fp32 on a CPU and is fixed once in a process.
        dtype = DTYPES[running.precision]
        if isinstance(model.backbone, TransformerPyramid) and has_slow_attention(team.device, dtype):
            model.backbone.set_fused_attention(math.prod(model.config.shape) > PLAIN_ATTENTION_PIXELS)
        self.scaler = torch.amp.GradScaler(team.device.type, enabled=dtype == torch.float16)
        self.gradients = Gradients(
            model, recipe.batch_size, dtype, bool(recipe.uncertainty_weight), running.compile, loss
        )
        self._capture_next = running.graphs and graphs.can_capture(team.device)
        self.optimizer = create_optimizer(model, recipe)
        self.lr = recipe.lr  # the decoder's, at the latest step

    def _set_training(self) -> None:
        self.model.train()
        for module in self.frozen:
            module.training = False

    def autotune(self, batches: list[MicroBatch]) -> Report:
        self._set_training()
        tensors = [[x.to(self.team.device) for x in batch.tensors] for batch in batches]
        return self.gradients.autotune(tensors, create_progress(self.team.is_main))

    def accumulate(self, batches: list[MicroBatch]) -> Tensor:
        """Leaves the batch's gradients on the parameters, and returns this process's part of its loss."""
        if not self.model.training:
            self._set_training()
        gradients = self.gradients
        arrived = [[x.to(self.team.device, non_blocking=True) for x in batch.tensors] for batch in batches]
        if self._capture_next:
            self._capture_next = False
            if reason := gradients.capture(arrived):
                say(f"{self.team.device} trains eagerly, without a CUDA graph: {reason}")
            else:
                self.team.say("Steps are replayed as a CUDA graph, which matched an eager step")
        gradients.clear()
        if self.scaler.is_enabled():
            gradients.loss_scale.copy_(self.scaler.scale(torch.ones_like(gradients.loss_scale)))
        if gradients.undecided_weight is not None:
            weight = schedules.uncertainty_weight(self.recipe, self.step, self.steps_per_epoch)
            gradients.undecided_weight.fill_(weight)
        for tensors, batch in zip(arrived, batches, strict=True):
            gradients.add(tensors, batch.seed)
        self.team.add_up(gradients.flat)
        return gradients.loss

    def update(self) -> None:
        self.lr = schedules.learning_rate(self.recipe, self.step, self.steps_per_epoch)
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * group["scale"]
        if self.recipe.grad_clamp:
            self.scaler.unscale_(self.optimizer)
            self.gradients.flat.clamp_(-self.recipe.grad_clamp, self.recipe.grad_clamp)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.step += 1
        if self.recipe.ema:
            self._average()

    def _average(self) -> None:
        """The decay starts low, so that the untrained weights are soon forgotten."""
        averaged, current = (
            [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]
            for model in (self.result, self.model)
        )
        get_ema_multi_avg_fn(min(self.recipe.ema, self.step / (self.step + 9)))(averaged, current, self.step)

    def share_statistics(self) -> None:
        """Gives every process the first one's batch-norm statistics, which are the ones saved."""
        self._take_from_main(self.model.buffers())
        if self.recipe.ema:
            self._take_from_main(self.result.buffers())

    def _take_from_main(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors if self.team.size > 1 else ():
            dist.broadcast(packed := x.contiguous(), 0)
            x.copy_(packed)

    def is_finite(self) -> bool:
        return bool(torch.stack([x.isfinite().all() for x in self.model.state_dict().values()]).all())

    def state_dict(self) -> dict[str, Any]:
        """A copy on the host. The schedule and all random draws follow from the step and the settings."""

        def copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: x.to("cpu", copy=True, non_blocking=True) for name, x in tensors.items()}

        state = {
            "step": self.step,
            "model": copied(self.model.state_dict()),
            "optimizer": {
                index: copied(self.optimizer.state[parameter])
                for index, parameter in enumerate(self.model.parameters())
                if parameter in self.optimizer.state
            },
            "scaler": self.scaler.state_dict(),
        }
        state["result"] = copied(self.result.state_dict()) if self.recipe.ema else state["model"]
        torch.get_device_module(self.team.device).synchronize()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.model.load_state_dict(state["model"])
        if self.recipe.ema:
            self.result.load_state_dict(state["result"])
        # The file numbers the moments in the model's order of parameters, and the optimiser by its groups.
        grouped = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        places = {parameter: place for place, parameter in enumerate(grouped)}
        parameters = list(self.model.parameters())
        moments = {places[parameters[index]]: kept for index, kept in state["optimizer"].items()}
        # The optimiser's own options stay, since the device may be of another kind now.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        for parameter, kept in self.optimizer.state.items():
            for name in ("exp_avg", "exp_avg_sq"):  # the fused update pairs elements by their place in memory
                kept[name] = torch.empty_like(parameter).copy_(kept[name])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
