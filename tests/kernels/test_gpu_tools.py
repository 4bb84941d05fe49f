"""The compile report, the GPU command and the doctor."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tester import FusedCalls

from owinca_kernels import use_backend
from owinca_kernels.channel import torch_backend
from owinca_kernels.dispatch import OPS
from owinca_kernels.doctor import doctor
from owinca_kernels.gpu import table

pytest.importorskip("triton")
BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture(autouse=True)
def bench_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)


def python(*arguments):
    """Interpreted and compiled kernels do not mix in one process."""
    return subprocess.run([sys.executable, *arguments], cwd=BENCH, capture_output=True, text=True)


def test_every_kernel_compiles_within_its_limits():
    done = python("compile_report.py", "--quick")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("for 3 architectures, 0 failures\n")


def test_the_report_finds_faults_and_shapes_share_kernels():
    script = """
from compile_report import *
from owinca_kernels.gpu import table

def keys(case, precision="bfloat16"):
    rows = compile_job(Job("sm_90", precision, case))
    assert not any(row.faults for row in rows), rows
    return [row.key for row in rows]

assert keys(window(1, 24, 40, 128, scale=8, heads=8, window=8)) == keys(cases.LEVELS[0])
for other, paper in zip(channel_ops(1, 8, 16, 96, 112, hidden=8), cases.PAPERS[3:]):
    precision = "float32" if paper.is_complex else "bfloat16"
    assert keys(other, precision) == keys(paper, precision), paper.name

job, sound = Job("sm_86", "bfloat16", cases.LEVELS[1]), Resources(64, 0, 101376, 8, 128, 0)
assert faults(job, "window_forward", sound) == []
broken = sound._replace(spilled=8, shared=101377, matrix_instructions=0, atomics=1)
assert len(faults(job, "window_forward", broken)) == 4

table.entries["sm_90"] = {"window_forward": {"32": [128, 4, 1, 64]}}
assert compile_job(Job("sm_90", "bfloat16", cases.LEVELS[0]))[0].faults == ["spills"]
table.entries["sm_90"] = {"window_forward": {"32": [48, 4, 1, 0]}}
assert "power of 2" in compile_job(Job("sm_90", "bfloat16", cases.LEVELS[0]))[0].faults[0]
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


def test_the_first_run_of_fsel_needs_few_kernel_variants():
    done = python("bench_compile.py", "--count-only", "--models", "fsel")
    assert done.returncode == 0, done.stderr
    name, training_count, validation_count, _ = done.stdout.splitlines()[1].split()
    assert name == "fsel"
    assert 0 < int(training_count) <= 68
    assert 0 < int(validation_count) <= 22


def test_the_table_is_saved_as_it_is_loaded():
    assert table.dumps() == table.PATH.read_text()


@pytest.mark.slow
def test_the_gpu_command_in_rehearsal(tmp_path, capsys):
    import gpu_check

    assert gpu_check.main([str(tmp_path), "--rehearse", "--minutes", "60"]) == 0, capsys.readouterr().out
    report = json.loads((tmp_path / "results.json").read_text())
    assert [step["result"] for step in report["steps"]] == ["passed"] * 7
    assert report["versions"]["torch"] == torch.__version__
    assert all(target["measured"] > 0 for target in report["targets"] if "OWinCANet" not in target["work"])
    assert all(row["kernels"] for row in report["benchmarks"] if row["name"].startswith("fsel"))
    with pytest.raises(SystemExit):
        gpu_check.main([str(tmp_path), "--rehearse"])
    assert "holds an earlier run" in capsys.readouterr().err


def test_the_gpu_command_goes_on_after_a_failure_or_a_hang(tmp_path, monkeypatch):
    import gpu_check

    def step(name, code):
        return gpu_check.Step(name, [sys.executable, "-c", code])

    stages = [
        (0.0, [step("hangs", "import time; time.sleep(3600)")]),
        (1.0, [step("fails", "raise SystemExit('broken')"), gpu_check.Step("absent", [], lacking="no tool")]),
        (1.0, [step("works", "print('fine')")]),
    ]
    monkeypatch.setattr(gpu_check, "stages", lambda *_: stages)
    assert gpu_check.main([str(tmp_path), "--rehearse", "--minutes", "60"]) == 1
    steps = json.loads((tmp_path / "results.json").read_text())["steps"]
    expected = [("TIMED OUT", ""), ("FAILED", "broken"), ("skipped", "no tool"), ("passed", "fine")]
    assert [(step["result"], step["summary"]) for step in steps] == expected


def test_the_gpu_commands_real_steps_name_real_files(tmp_path, monkeypatch):
    """The rehearsal takes other branches, so this builds the real ones for a stand-in card."""
    import gpu_check

    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30)
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    steps = [step for _, stage in gpu_check.stages(tmp_path, False) for step in stage]
    assert {"tests", "memcheck", "racecheck", "huge tensors", "ops", "models", "commands", "decoder"} <= {
        step.name for step in steps
    }
    files = [part for step in steps for part in step.command if part.startswith(("bench/", "tests/"))]
    assert steps[0].name == "autotune"
    assert len(files) == len(steps)
    assert all((BENCH.parent / file).exists() for file in files)


def test_each_gpu_test_goes_to_one_process(monkeypatch):
    import gpu_check

    card = SimpleNamespace(total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(gpu_check.os, "sched_getaffinity", lambda _: range(16))
    selections = [step.command[-1] for step in gpu_check.test_steps(False)]
    assert len(selections) == len(gpu_check.TEST_GROUPS) + 1
    for words in [(), ("window",), ("norm",), ("conv", "norm")]:
        names = {word: word in words for word in (*gpu_check.TEST_GROUPS, "two_to_the_31")}
        assert sum(eval(selection, names) for selection in selections) == 1


def test_gpu_targets_take_the_forms_that_they_name():
    from gpu_targets import judge, losers

    def row(name, which, baseline, **times):
        forms = {label.replace("_", " "): {"ms": ms} for label, ms in times.items()}
        return {"name": name, "pass": which, "baseline": baseline, "forms": forms}

    step = {"ours": 50, "ours_graphed": 20, "literal": 80, "literal_graphed": 45, "literal_fp32": 125}
    filtering = {"ours": 9, "ours_graphed": 2, "reference": 12, "reference_graphed": 8, "torch_graphed": 1}
    rows = [
        row("fsel resnet50 training at 416 px, batch 10", "training step", "literal", **step),
        row("SpectralFilter 104×104", "with backward", "reference", **filtering),
        {"name": "train fsel", "flags": "default", "images_per_second": 200},
    ]
    found = {one["work"]: (one["measured"], one["result"]) for one in judge(rows) if one["measured"]}
    assert found == {
        "FSEL, default training run: over the literal in eager fp32": (2.5, "missed"),
        "FSEL, default training run: over the literal in eager bf16": (1.6, "missed"),
        "FSEL, replayed step alone: over the literal in eager fp32": (6.25, "met"),
        "FSEL, replayed step alone: over the literal in eager bf16": (4, "met"),
        "SpectralFilter: speed-up": (4, "missed"),
    }
    assert losers(rows) == ["SpectralFilter 104×104, with backward (0.50x)"]


def parse_cpu_lines(report):
    lines = report.partition("\ncpu\n")[2].partition("\n\n")[0].splitlines()
    return [line.split(maxsplit=2) for line in lines]


def test_the_doctor_prints_one_line_for_each_op_with_the_backend_that_ran(capsys):
    with FusedCalls() as fused:
        assert doctor() == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report
    lines = parse_cpu_lines(report)
    assert sorted(name for name, _, _ in lines) == sorted(OPS)
    cpu_op_names = {op.name() for op, arguments in fused.calls if arguments[-1] == "cpu"}
    for name, backend, details in lines:
        ran_kernel = any(op_name.startswith(f"owinca::{name}") for op_name in cpu_op_names)
        assert backend == ("cpu" if ran_kernel else "torch")
        assert details.startswith("ok ") or not ran_kernel


def test_the_doctor_does_not_check_the_reference_against_itself(capsys):
    doctor()
    lines = {name: (backend, details) for name, backend, details in parse_cpu_lines(capsys.readouterr().out)}
    backend, details = lines["reverse_attention"]
    assert backend == "torch"
    assert details.startswith("not checked")


@pytest.mark.parametrize(("fault", "message"), [(torch.neg, "in the output"), (None, "TypeError")])
def test_the_doctor_fails_a_wrong_or_broken_op(capsys, monkeypatch, fault, message):
    mix = torch_backend.mix
    monkeypatch.setattr(torch_backend, "mix", lambda *arguments: fault(mix(*arguments)))
    with use_backend("torch"):
        assert doctor() == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert failed
    assert all("channel" in line and message in line for line in failed)
