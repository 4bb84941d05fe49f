"""Times rival forms of the same work in alternating runs, and measures their memory."""

import argparse
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import torch
from torch import Tensor

from owinca_kernels import native, use_backend
from owinca_models import graphs
from owinca_train.allocator import keep_freed_memory

OURS = "ours"
GRAPHED = " graphed"
DEAREST = 15
MEGABYTE = 1e6


@dataclass
class Form:
    """One way to do the work. `leaves` get gradients in the backward pass."""

    function: Callable[[], Any]
    leaves: Sequence[Tensor]
    backend: str = "auto"
    compiled: bool = False
    after_backward: Callable[[], object] | None = None
    float32: bool = False  # whatever --dtype says


@dataclass
class Work:
    forms: dict[str, Form]
    baseline: str  # the rival that the project's targets name
    passes: tuple[str, ...] = ("forward", "with backward")
    costs: dict[str, tuple[float, float]] = field(
        default_factory=dict
    )  # the least flops and bytes of each pass
    profiled: bool = False  # list our dearest kernels on a CPU too


def parse(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "bfloat16"], help="bfloat16 autocasts"
    )
    parser.add_argument("--tiny", action="store_true", help="a rehearsal at tiny sizes")
    parser.add_argument("--no-compile", action="store_true", help="leave out the torch.compile rivals")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="cases whose names hold any of these"
    )
    parser.add_argument("--rounds", type=int, default=5, help="at least this many runs of each form")
    parser.add_argument("--default-allocator", action="store_true", help="let glibc return freed memory")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    options = parser.parse_args()
    if not options.default_allocator:
        keep_freed_memory()
    torch.backends.cudnn.benchmark = True  # for every form, as in the commands
    return options


def rivals(
    function: Callable[[], Any], leaves: Sequence[Tensor], options: argparse.Namespace
) -> dict[str, Form]:
    """Ours, and the reference and torch backends, each eager and compiled."""
    forms = {OURS: Form(function, leaves, kernel_backend(options))}
    for backend in ("reference", "torch"):
        forms[backend] = Form(function, leaves, backend)
        if not options.no_compile:
            forms[f"{backend} compiled"] = Form(function, leaves, backend, compiled=True)
    return forms


def kernel_backend(options: argparse.Namespace) -> str:
    """Forced, so that a silent fallback cannot pass for the kernels. A rehearsal takes what there is."""
    return "auto" if options.tiny else "cpu" if options.device == "cpu" else "triton"


def _runner(form: Form, backward: bool, options: argparse.Namespace, **inductor: bool) -> Callable[[], None]:
    function = (
        torch.compile(form.function, dynamic=False, options=inductor) if form.compiled else form.function
    )
    grads: list[Tensor] = []

    def run() -> None:
        autocast = torch.autocast(
            torch.device(options.device).type,
            torch.bfloat16,
            options.dtype == "bfloat16" and not form.float32,
        )
        with use_backend(form.backend), torch.set_grad_enabled(backward):
            with autocast:
                outputs = function()
            if backward:
                outputs = outputs if isinstance(outputs, list) else [outputs]
                grads[:] = grads or [torch.randn_like(out) for out in outputs]
                torch.autograd.backward(outputs, grads)
                if form.after_backward:
                    form.after_backward()
                for leaf in form.leaves:
                    leaf.grad = None

    if form.compiled and not inductor:
        try:
            run()
        except torch._inductor.exc.InductorError:  # it cannot add complex maps that it made channels-last
            return _runner(form, backward, options, layout_optimization=False)
    return run


def _seconds(run: Callable[[], object], repeats: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize()
    return (time.perf_counter() - start) / repeats


def alternate(
    runs: dict[str, Callable[[], Any]], device: str, rounds: int, budget: float
) -> dict[str, list[float]]:
    """Seconds for each run, in rounds that take every form in turn, until `budget` seconds have passed."""
    for run in runs.values():
        run()
    # Short calls are timed in groups, as they would follow each other in a network.
    repeats = {name: min(int(budget / 100 / _seconds(run, 1, device)) + 1, 200) for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + budget
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for name, run in runs.items():
            times[name].append(_seconds(run, repeats[name], device))
    return times


def _peak_bytes(run: Callable[[], None], device: str) -> int:
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def _memory(run: Callable[[], None], form: Form, device: str) -> dict[str, float]:
    """The peak of new allocations, and the storage saved for backward apart from the parameters."""
    saved: dict[int, int] = {}

    def note(x: Tensor) -> Tensor:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        peak = _peak_bytes(run, device)
    for leaf in form.leaves:
        if isinstance(leaf, torch.nn.Parameter):
            saved.pop(leaf.untyped_storage().data_ptr(), None)
    return {"peak_mb": peak / MEGABYTE, "saved_mb": sum(saved.values()) / MEGABYTE}


@cache
def machine_rates(device: str, dtype: str, tiny: bool) -> tuple[float, float]:
    """Flops a second in a large matrix product, and bytes a second in a large copy."""
    side = 64 if tiny else 1536 if device == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=getattr(torch, dtype))
    source, target = (torch.ones(16 * side * side, device=device) for _ in range(2))
    times = alternate(
        {"product": lambda: matrix @ matrix, "copy": lambda: target.copy_(source)}, device, 5, 0
    )
    return 2 * side**3 / min(times["product"]), 2 * source.nbytes / min(times["copy"])


def _dearest(run: Callable[[], None], device: str) -> list[dict[str, Any]]:
    """The kernels that take most of one run's time on a GPU, or the operations on a CPU."""
    with torch.profiler.profile() as profile:
        _seconds(run, 1, device)
    kind = torch.autograd.DeviceType.CPU if device == "cpu" else torch.autograd.DeviceType.CUDA
    found = [
        {
            "name": event.key[:100],
            "calls": event.count,
            "ms": (event.self_cpu_time_total if device == "cpu" else event.self_device_time_total) / 1e3,
        }
        for event in profile.key_averages()
        if event.device_type == kind
    ]
    return sorted(found, key=lambda kernel: -kernel["ms"])[:DEAREST]


def _measure(name: str, work: Work, which: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.compiler.reset()
    runs = {label: _runner(form, which != "forward", options) for label, form in work.forms.items()}
    eager, refusals = list(runs), {}
    for label in eager if graphs.can_capture(torch.device(options.device)) else ():
        try:
            runs[label + GRAPHED] = graphs.capture(runs[label], [[]])[0]
        except RuntimeError as error:
            refusals[label] = str(error).partition("\n")[0]
    times = alternate(runs, options.device, 1 if options.tiny else options.rounds, 0 if options.tiny else 1)
    forms: dict[str, dict[str, Any]] = {}
    for label, seconds in times.items():
        forms[label] = {
            "ms": statistics.median(seconds) * 1e3,
            "range_ms": [min(seconds) * 1e3, max(seconds) * 1e3],
            "ratio": statistics.median(
                theirs / ours for theirs, ours in zip(seconds, times[OURS], strict=True)
            ),
        }
        if label in (OURS, work.baseline):
            forms[label] |= _memory(runs[label], work.forms[label], options.device)
    best = min((label for label in eager if not label.startswith(OURS)), key=lambda label: forms[label]["ms"])
    row = {"name": name, "pass": which, "baseline": work.baseline, "best_rival": best, "forms": forms}
    if refusals:
        row["not_graphed"] = refusals
    if work.profiled or options.device != "cpu":
        row["kernels"] = _dearest(runs[OURS], options.device)
    if which in work.costs:
        rates = machine_rates(options.device, options.dtype, options.tiny)
        row["floor_ms"] = max(cost / rate for cost, rate in zip(work.costs[which], rates, strict=True)) * 1e3
    return row


def describe(row: dict[str, Any]) -> str:
    forms = row["forms"]
    others = ", ".join(f"{label} {form['ratio']:.2f}x" for label, form in forms.items() if label != OURS)
    ours, baseline = forms[OURS], forms[row["baseline"]]
    memory = "saved_mb" if row["pass"] != "forward" else "peak_mb"
    floor = f"; {ours['ms'] / row['floor_ms']:.1f}x its floor" if "floor_ms" in row else ""
    return (
        f"{row['name']}, {row['pass']}: {ours['ms']:.3f} ms; against {others}; "
        f"{memory.removesuffix('_mb')} {ours[memory]:.0f} MB against {baseline[memory]:.0f}{floor}"
    ) + "".join(f"\n  {one['ms']:9.2f} ms {one['calls']:5} × {one['name']}" for one in row.get("kernels", ()))


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name")
    return ", ".join(
        [name or platform.machine(), f"{torch.get_num_threads()} threads", *native.instruction_sets()[:1]]
    )


def run_cases(cases: Iterable[tuple[str, Callable[[], Work]]], options: argparse.Namespace) -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    setting = {"hardware": hardware(options.device), "torch": torch.__version__, "dtype": options.dtype}
    setting["allocator"] = "default" if options.default_allocator else "keeps freed memory"
    print(", ".join(setting.values()), flush=True)
    rows = []
    for name, build in cases:
        if any(text in name for text in options.only):
            torch.manual_seed(0)
            work = build()
            for which in work.passes:
                rows.append(_measure(name, work, which, options))
                print(describe(rows[-1]), flush=True)
                if options.json:  # after each row, so that a run cut short keeps what it has
                    options.json.parent.mkdir(parents=True, exist_ok=True)
                    options.json.write_text(json.dumps({**setting, "rows": rounded(rows)}, indent=1) + "\n")
    if not rows:
        raise SystemExit(f"no case's name holds any of {options.only}")


def rounded(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return json.loads(json.dumps(rows), parse_float=lambda text: float(f"{float(text):.4g}"))
