"""Runs autotuning, the GPU tests, compute-sanitizer and the benchmarks within a time limit.

What matters most comes first, and each result is saved as it arrives. It needs no install and no network.
Without a GPU, --rehearse runs the same steps at tiny sizes.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import checkout
import torch
from gpu_targets import COMPILED_CASES, OP_CASES, judge, losers

from owinca_kernels.doctor import describe, versions
from owinca_kernels.gpu import table

SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
TEST_GROUPS = ("window", "conv", "fft", "channel", "spectral", "norm")  # words in the tests' names
COMMAND_MODULES = ("accelerate", "cv2", "matplotlib", "rich", "tensorboard", "tyro")
# The start of each Triton kernel's name.
KERNEL_FAMILIES = sorted({name.partition("_")[0] for name in table.entries["default"]})


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: tuple[tuple[str, str], ...] = ()
    lacking: str = ""  # why it cannot run here
    optional: bool = False  # running out of time is no failure


def pytest(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]


def test_steps(rehearse: bool) -> list[Step]:
    """Compiling takes most of the time, so each op gets a process. GPU machines may lack pytest-xdist."""
    if rehearse:
        return [Step("tests", pytest("tests/kernels/test_triton_launches.py", "-k", "grid and spatial"))]
    memory = torch.cuda.get_device_properties(0).total_memory
    count = max(min(len(os.sched_getaffinity(0)) * 2 // 3, memory // (6 * 2**30)), 1)
    steps, untaken = [], "not two_to_the_31"
    for word in (*TEST_GROUPS[: count - 1], ""):
        selection = ("-m", "gpu and not slow", "-k", f"{word} and {untaken}" if word else untaken)
        name = f"{word} tests".strip()
        steps.append(Step(name, pytest("tests/kernels", *selection), (("OMP_NUM_THREADS", "1"),)))
        untaken += f" and not {word}"
    return steps


def sanitizer_steps(rehearse: bool) -> list[Step]:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    tool = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    work = [sys.executable, "bench/small_launches.py"]
    if rehearse:
        return [Step("small launches", [*work, "--tiny"])]
    # Torch's allocator would hide an overrun inside one of its large blocks.
    environment = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
    lacking = "" if tool else "compute-sanitizer is neither on PATH nor in CUDA_HOME"
    ours = [word for op in KERNEL_FAMILIES for word in ("--kernel-name", f"kns={op}_")]
    return [
        Step(name, [str(tool), "--tool", name, "--error-exitcode", "1", *ours, *work], environment, lacking)
        for name in SANITIZER_TOOLS
    ]


def bench_step(name: str, script: str, out: Path, rehearse: bool, *arguments: str) -> Step:
    half = rehearse or torch.cuda.get_device_capability() >= (8, 0)
    command = [sys.executable, f"bench/{script}.py", "--json", str(out / f"{name}.json"), *arguments]
    command += ["--device", "cpu" if rehearse else "cuda", "--dtype", "bfloat16" if half else "float32"]
    return Step(name, [*command, "--tiny"] if rehearse else command)


def commands_step(out: Path, rehearse: bool) -> Step:
    missing = [name for name in COMMAND_MODULES if importlib.util.find_spec(name) is None]
    command = [sys.executable, "bench/bench_commands.py", "--json", str(out / "commands.json")]
    lacking = f"the commands need {', '.join(missing)}" if missing else ""
    return Step("commands", [*command, "--tiny"] if rehearse else command, lacking=lacking)


def stages(out: Path, rehearse: bool) -> list[tuple[float, list[Step]]]:
    """Steps that run together, and the share of the time limit by whose end they must finish."""

    def bench(name: str, script: str, cases: Iterable[str], *more: str) -> Step:
        only = [case.replace("104", "4") if rehearse else case for case in cases]
        return bench_step(name, script, out, rehearse, "--only", *only, *more, *["--no-compile"] * rehearse)

    models = ["fsel resnet10t"] if rehearse else ["resnet50 training", "fsel resnet50 inference"]
    decoder = bench("decoder", "bench_models", ["decoder"])
    compiled = bench("compiled ops", "bench_ops", COMPILED_CASES)
    # These only fill torch.compile's cache while the tests run. The timed runs come last.
    ahead = [
        step._replace(name=f"{step.name} ahead", command=[*step.command, "--json", os.devnull], optional=True)
        for step in (decoder, compiled)
    ]
    huge = Step("huge tensors", pytest("tests/kernels/test_on_a_gpu.py", "-k", "two_to_the_31"))
    return [
        (0.20, [bench_step("autotune", "bench_autotune", out, rehearse)]),
        (0.42, test_steps(rehearse) + sanitizer_steps(rehearse) + ([] if rehearse else ahead)),
        (0.55, [bench("models", "bench_models", models, "--no-compile")]),
        (0.75, [commands_step(out, rehearse)]),
        (0.84, [bench("ops", "bench_ops", OP_CASES, "--no-compile")]),
        (0.88, [] if rehearse else [huge]),
        (0.95, [decoder]),
        (1.00, [] if rehearse else [compiled]),
    ]


def save(report: dict[str, Any], out: Path) -> None:
    """A row that was timed against compiled rivals too comes before the same row without them."""
    files = [
        out / f"{name}.json" for name in ("compiled ops", "decoder", "models", "commands", "ops", "autotune")
    ]
    rows = [row for path in files if path.exists() for row in json.loads(path.read_text())["rows"]]
    report |= {"benchmarks": rows, "targets": judge(rows), "slower_than_torch": losers(rows)}
    (out / "results.json").write_text(json.dumps(report, indent=1) + "\n")


def run(step: Step, out: Path, deadline: float) -> dict[str, Any]:
    if step.lacking:
        return {"step": step.name, "result": "skipped", "seconds": 0, "summary": step.lacking}
    paths = os.pathsep.join([*checkout.FOLDERS, *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {
        "PYTHONPATH": paths,
        "HF_HUB_OFFLINE": "1",
        "OWINCA_CACHE_DIR": str(out / "cache"),
        **dict(step.environment),
    }
    log, start = out / f"{step.name.replace(' ', '_')}.log", time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            step.command, stdout=file, stderr=file, cwd=checkout.ROOT, env=environment, start_new_session=True
        )
        try:
            result = "FAILED" if process.wait(max(deadline - start, 0)) else "passed"
        except subprocess.TimeoutExpired:
            result = "cut short" if step.optional else "TIMED OUT"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its compiler processes
            process.wait()
    summary = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
    return {
        "step": step.name,
        "result": result,
        "seconds": round(time.monotonic() - start),
        "summary": summary,
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for results.json and the logs")
    parser.add_argument("--minutes", type=float, default=9, help="steps that outlast this are stopped")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at tiny sizes")
    parser.add_argument("--skip", nargs="+", default=[], metavar="TEXT", help="steps whose names hold one")
    options = parser.parse_args(arguments)
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs the steps on the CPU")
    out, start = options.out.resolve(), time.monotonic()
    out.mkdir(parents=True, exist_ok=True)
    if (out / "results.json").exists():
        parser.error(f"{out} holds an earlier run; give another folder")

    card = "none: a rehearsal on the CPU" if options.rehearse else describe(torch.device("cuda", 0))
    report: dict[str, Any] = {"card": card, "versions": versions(), "steps": [], "targets": []}
    print(card)
    for share, steps in stages(out, options.rehearse):
        deadline = start + share * options.minutes * 60
        chosen = [step for step in steps if not any(text in step.name for text in options.skip)]
        with ThreadPoolExecutor(len(chosen) + 1) as pool:
            for future in [pool.submit(run, step, out, deadline) for step in chosen]:
                report["steps"].append(done := future.result())
                print(
                    f"{done['step']:20}{done['result']:10}{done['seconds']:4} s  {done['summary'][:76]}",
                    flush=True,
                )
                save(report, out)

    print("\nTargets" + (" (a rehearsal's figures mean nothing)" if options.rehearse else ""))
    for target in report["targets"]:
        measured = "-" if target["measured"] is None else f"{target['measured']:.2f}"
        print(f"{target['work']:66}{target['goal']:>8}{measured:>8}  {target['result']}")
    print("\nSlower than the torch backend:", ", ".join(report["slower_than_torch"]) or "nothing")
    print(f"\nResults and logs are in {out}")
    return int(any(step["result"] not in ("passed", "skipped", "cut short") for step in report["steps"]))


if __name__ == "__main__":
    sys.exit(main())
