"""`owinca tune`. Its flags parse without the training code."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from owinca_train.errors import UserError, advising_on_memory, say

if TYPE_CHECKING:
    import torch

    from owinca_kernels.tuning.recording import Call
    from owinca_kernels.tuning.report import Report
    from owinca_models import Detector


@dataclass(frozen=True)
class Tune:
    """Verifies and times a model's kernels on this device, and on a GPU searches their launch configurations.

    The results are cached, and `train`, `predict` and `eval` use them on a GPU.
    """

    models: Positional[tuple[str, ...]] = ("fsel", "owincanet")
    """Model names, which take ResNet-50 at the paper's size, or weights files."""
    batch_size: int | None = None
    """Images in one device's training pass. The default is the paper's on a GPU, and 2 on a CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of training; auto is bf16 where the device has it. Prediction is tuned in its default, fp32."""
    device: str = "auto"
    """cpu, cuda, cuda:1...; auto takes a GPU if there is one."""
    minutes: float = 10
    """The time limit of the search. Each improvement is saved when it is found."""
    launch_table: Path | None = None
    """Also write the whole launch table to this new JSON file."""

    @advising_on_memory("lower --batch-size")
    def run(self) -> None:
        from owinca_kernels.gpu import table
        from owinca_kernels.tuning.cache import DeviceCache
        from owinca_kernels.tuning.launch_search import search_launch_configs
        from owinca_train.allocator import keep_freed_memory
        from owinca_train.predictor import usable_device
        from owinca_train.tuning import create_progress

        self._check_flags()
        keep_freed_memory()
        device = usable_device(self.device)
        models = [(name, _create_model(name)) for name in self.models]
        reports = self._autotune_models(models, device)
        call_counts: Counter[Call] = Counter()
        for report in reports.values():
            for call, count in report.call_counts.items():
                if call.is_tunable and call.device not in call.op.rejections:
                    call_counts[call] += count
        is_improved = False
        for improvement in search_launch_configs(call_counts, 60 * self.minutes, create_progress()):
            say(str(improvement))
            is_improved = True
        for title, report in (self._autotune_models(models, device) if is_improved else reports).items():
            say("", title, str(report))
        if call_counts:
            say("", f"Results: {DeviceCache(device).path}")
        if self.launch_table:
            self.launch_table.write_text(table.dumps())

    def _check_flags(self) -> None:
        if not self.models:
            raise UserError("name at least one model or weights file")
        if self.batch_size is not None and self.batch_size < 1:
            raise UserError(f"--batch-size must be at least 1, got {self.batch_size}")
        if self.minutes < 0 or math.isnan(self.minutes):
            raise UserError(f"--minutes must be at least 0, got {self.minutes}")
        if self.launch_table and (self.launch_table.exists() or not self.launch_table.parent.is_dir()):
            raise UserError(
                f"--launch-table must be a new file in an existing directory, got {self.launch_table}"
            )

    def _autotune_models(
        self, models: list[tuple[str, "Detector"]], device: "torch.device"
    ) -> dict[str, "Report"]:
        """The passes of `owinca train` and `owinca predict`, which then find their calls in the cache."""
        import torch

        from owinca_models.graphs import timed_convolutions
        from owinca_train.precision import DTYPES, has_bf16
        from owinca_train.predictor import Predictor
        from owinca_train.training.gradients import Gradients
        from owinca_train.training.recipes import paper
        from owinca_train.tuning import create_progress

        precision = self.precision if self.precision != "auto" else "bf16" if has_bf16(device) else "fp32"
        reports = {}
        for name, model in models:
            predictor = Predictor(model, device=str(device))
            reports[f"{name}, prediction in fp32"] = predictor.autotune(predictor.batch_size)
            recipe = paper(model.name).recipe
            batch_size = self.batch_size or (
                2 if device.type == "cpu" else recipe.micro_batch_size or recipe.batch_size
            )
            shape = (batch_size, *model.config.shape)
            batch = [torch.zeros(*shape, *rest, dtype=torch.uint8, device=device) for rest in ([3], [])]
            gradients = Gradients(
                model.train(), batch_size, DTYPES[precision], undecided=False, compile=False
            )
            with timed_convolutions():
                reports[f"{name}, training in {precision}"] = gradients.autotune([batch], create_progress())
        return reports


def _create_model(name: str) -> "Detector":
    from owinca_models import create_model, load
    from owinca_models.config import CONFIGS

    if name in CONFIGS:
        return create_model(name, "resnet50", pretrained=False)
    return load(name)
