"""`autotune`: selects the faster correct backend for each op call of a model."""

import inspect
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from owinca_kernels.backend import Choice, load, warn_once
from owinca_kernels.dispatch import TensorSpec, list_leaves
from owinca_kernels.gpu import table
from owinca_kernels.tuning.accuracy import BaselineError, check_kernel, report_baseline_errors
from owinca_kernels.tuning.cache import DeviceCache, Measurement
from owinca_kernels.tuning.compilation import compile_calls
from owinca_kernels.tuning.progress import Progress, hide_progress
from owinca_kernels.tuning.recording import Call, record_calls
from owinca_kernels.tuning.report import Report, ReportRow
from owinca_kernels.tuning.samples import Sample
from owinca_kernels.tuning.timing import time_alternately

# A kernel saves memory and is deterministic, so it keeps a call that is within the timing noise.
MIN_TORCH_SPEEDUP = 1.05
# One call's backend can change the strides of the next call's inputs, so passes repeat until none is new.
MAX_PASS_COUNT = 8

_lock = threading.Lock()


def autotune(
    model: nn.Module, *example_inputs: Any, progress: Progress = hide_progress, synchronize_ranks: bool = True
) -> Report:
    """Verify and time the kernels of `model(*example_inputs)`, and let "auto" use the faster correct backend.

    Each distinct op call is compared with float32 PyTorch and timed against the torch backend, with its
    backward pass if `model.training`. A kernel that is wrong or raises gets one warning, and "auto" no longer
    uses it on that device. The results are cached on disk. The model, its gradients and torch's random
    generators do not change. Call it under the autocast that the model runs in.

    Args:
        model: Any module that uses the ops.
        example_inputs: The model's arguments. Only their shapes, strides and dtypes matter to the ops.
        progress: Called as `progress(total, label)` for each stage. It returns a context manager that yields
            a function, which is called after each step.
        synchronize_ranks: Whether all ranks of the default process group, if there is one, agree on their
            backends. Every rank must then call `autotune`.

    Returns:
        A printable report, with one of its `rows` for each distinct call.

    Example:
        >>> report = autotune(FrequencySelfAttention(16, heads=2), torch.randn(2, 16, 13, 20))
        >>> [row.op_name for row in report.rows]
        ['fft_attention', 'spectral_gate']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    start = time.perf_counter()
    is_distributed = synchronize_ranks and dist.is_available() and dist.is_initialized()
    with _lock:
        tuner = Tuner(progress)
        for _ in range(MAX_PASS_COUNT):
            call_counts = record_calls(model, example_inputs, tuner.get_backend)
            calls = [call for call in call_counts if call.is_tunable]
            previous = [tuner.get_selection(call) for call in calls]
            tuner.measure_calls(calls)
            if is_distributed:
                tuner.exchange_results(calls)
            is_stable = previous == [tuner.get_selection(call) for call in calls]
            if all(_gather(is_stable)) if is_distributed else is_stable:
                break
        for call in calls:
            tuner.apply_selection(call)
        for call in calls:  # only now, since a warning may be turned into an exception
            tuner.warn_about(call)
        rows = [tuner.create_row(call, count) for call, count in call_counts.items()]
    rows.sort(key=lambda row: row.op_name)
    return Report(rows, call_counts, tuner.measured_count, time.perf_counter() - start)


def _gather[Value](value: Value) -> list[Value]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Make `device` current, and allow the gradients of samples."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1), torch.inference_mode(False):
        yield


def apply_launch_configs(device: torch.device, cache: DeviceCache) -> None:
    if cache.launch_configs and table.update_entries(table.architecture(device), cache.launch_configs):
        load("owinca_kernels.gpu.launch").forget_plans()


class Tuner:
    """The state of one `autotune` call."""

    def __init__(self, progress: Progress) -> None:
        self.progress, self.measured_count = progress, 0
        self._caches: dict[torch.device, DeviceCache] = {}
        # These take precedence over the caches, and are not saved: other ranks' results, and failures of the
        # machine, which the next process may not have. Keys start with the kernel's backend.
        self._measurements: dict[tuple[str, str], Measurement] = {}
        self._rejections: dict[tuple[str, str], str] = {}
        self._skip_reasons: dict[Call, str] = {}

    def _get_cache(self, device: torch.device) -> DeviceCache:
        if device not in self._caches:
            self._caches[device] = DeviceCache(device)
            apply_launch_configs(device, self._caches[device])
        return self._caches[device]

    def _get_rejection(self, call: Call) -> str | None:
        shared = self._rejections.get((call.selection.backend, call.op.name))
        return shared or self._get_cache(call.device).rejections.get(call.op.name)

    def _get_measurement(self, call: Call) -> Measurement | None:
        shared = self._measurements.get((call.selection.backend, repr(call.spec)))
        return shared or self._get_cache(call.device).measurements.get(repr(call.spec))

    def get_selection(self, call: Call) -> Choice | None:
        """The call's backend, or None if the call must be measured first."""
        if not call.is_tunable:
            return call.selection
        kernel = call.selection.backend
        if rejection := self._get_rejection(call):
            return Choice("torch", f"the {kernel} kernel {rejection}")
        if measurement := self._get_measurement(call):
            is_slower = measurement.kernel_seconds > MIN_TORCH_SPEEDUP * measurement.torch_seconds
            return Choice("torch", f"the {kernel} kernel is slower") if is_slower else call.selection
        return Choice(kernel, self._skip_reasons[call]) if call in self._skip_reasons else None

    def get_backend(self, call: Call) -> str:
        """No kernel runs in the model before it is verified."""
        if call.selection.backend == "triton":
            self._get_cache(call.device)  # a forced backend also uses the tuned launch configurations
        selection = self.get_selection(call)
        return selection.backend if selection else "torch"

    def measure_calls(self, calls: list[Call]) -> None:
        def list_pending(device: torch.device) -> list[Call]:
            return [call for call in calls if call.device == device and not self.get_selection(call)]

        for device in dict.fromkeys(call.device for call in calls):
            if not list_pending(device):
                continue
            with self._get_cache(device).update(), use_device(device):
                apply_launch_configs(device, self._get_cache(device))
                if not (pending := list_pending(device)):  # another process has measured them
                    continue
                compile_calls(pending, self.progress)
                with self.progress(len(pending), "Checking kernels") as advance:
                    for call in pending:
                        if not self._get_rejection(call):
                            self._measure(call)
                        self.apply_selection(call)  # an op that contains this call is timed with its result
                        advance()

    def _measure(self, call: Call) -> None:
        cache, kernel = self._get_cache(call.device), call.selection.backend
        self.measured_count += 1
        try:
            deviation = check_kernel(call)
            if not deviation.is_acceptable:
                shape = list(call.spec.arguments[0].shape)
                cache.rejections[call.op.name] = (
                    f"is wrong: on an input of shape {shape}, the {deviation.name} has a relative error of "
                    f"{deviation.error:.1e}, and the tolerance is {deviation.tolerance:.1e}"
                )
                return
            sample = Sample(call)
            with report_baseline_errors():
                sample.run("torch")
            seconds = time_alternately([partial(sample.run, name) for name in (kernel, "torch")], call.device)
            cache.measurements[repr(call.spec)] = Measurement(deviation.error, *seconds)
        except (BaselineError, torch.OutOfMemoryError) as error:
            self._skip_reasons[call] = f"not checked: {_describe_error(error)}"
        except (OSError, subprocess.SubprocessError) as error:  # such as a full disk or a broken C compiler
            self._rejections[kernel, call.op.name] = f"failed: {_describe_error(error)}"
        except Exception as error:
            cache.rejections[call.op.name] = f"failed: {_describe_error(error)}"
            _require_usable_device(call, cache)

    def exchange_results(self, calls: list[Call]) -> None:
        """Any rank's rejection holds for all. For a call that several ranks make, the lowest rank decides."""
        measurements, rejections = {}, {}
        for call in calls:
            if rejection := self._get_rejection(call):
                rejections[call.selection.backend, call.op.name] = rejection
            elif measurement := self._get_measurement(call):
                measurements[call.selection.backend, repr(call.spec)] = measurement
        for rank_measurements, rank_rejections in reversed(_gather((measurements, rejections))):
            self._measurements |= rank_measurements
            self._rejections |= rank_rejections

    def apply_selection(self, call: Call) -> None:
        selection, op = self.get_selection(call), call.op
        assert selection is not None
        op.slower_calls.discard((call.device, call.spec))
        if self._get_rejection(call):
            op.rejections[call.device] = selection.reason
        else:
            op.rejections.pop(call.device, None)
            if selection.backend == "torch":
                op.slower_calls.add((call.device, call.spec))

    def warn_about(self, call: Call) -> None:
        name = f"the {call.selection.backend} kernel of {call.op.name}"
        if rejection := self._get_rejection(call):
            warn_once(
                f"owinca_kernels: {name} {rejection}. {call.device} uses the torch backend for this op; "
                f"delete {self._get_cache(call.device).path} to check the kernel again"
            )
        elif call in self._skip_reasons and not self._get_measurement(call):
            warn_once(f"owinca_kernels: {name} is used, but was {self._skip_reasons[call]}")

    def create_row(self, call: Call, call_count: int) -> ReportRow:
        selection = self.get_selection(call)
        assert selection is not None
        specs = list_leaves(TensorSpec, call.spec.arguments)
        backward = any(spec.requires_grad for spec in specs)
        measurement = call.is_tunable and not self._get_rejection(call) and self._get_measurement(call)
        return ReportRow(
            call.op.name,
            specs[0].shape,
            specs[0].dtype,
            _format_options(call),
            backward,
            call_count,
            *selection,
            *(measurement or ()),
        )


def _format_options(call: Call) -> str:
    """The flags and optional tensors that distinguish calls of one shape."""
    options = []
    parameters = inspect.signature(call.op.function).parameters.values()
    for parameter, value in zip(parameters, call.spec.arguments, strict=False):
        if isinstance(value, str):
            options.append(value)
        elif value is True or (value is not None and parameter.annotation == Tensor | None):
            options.append(parameter.name)
    return " ".join(options)


def _describe_error(error: Exception) -> str:
    """Triton's errors quote the source first, and end with the cause."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if type(error).__module__.startswith('triton') else 0]}"


def _require_usable_device(call: Call, cache: DeviceCache) -> None:
    """After an illegal memory access, a process cannot use its GPU again."""
    try:
        torch.get_device_module(call.device).synchronize()
    except RuntimeError as error:
        raise RuntimeError(
            f"the {call.selection.backend} kernel of {call.op.name} left {call.device} unusable. It is now "
            f"disabled in {cache.path}, so run the program again"
        ) from error
