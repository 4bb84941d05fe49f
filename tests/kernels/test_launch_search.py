"""Parallel compilation, and the search for launch configurations."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tester import TRITON, on

from owinca_kernels import autotune, cases
from owinca_kernels.gpu import table
from owinca_kernels.gpu.table import Tile
from owinca_kernels.tuning import launch_search
from owinca_kernels.tuning.cache import DeviceCache
from owinca_kernels.tuning.recording import record_calls

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


def test_neighbors_stay_within_the_hardware_limits():
    for config in {Tile(*config) for sizes in table.entries["default"].values() for config in sizes.values()}:
        neighbors = launch_search.list_neighbors(config)
        assert config not in neighbors
        assert len(set(neighbors)) == len(neighbors) >= 3
        for block, warps, stages, _ in neighbors:
            assert warps in (1, 2, 4, 8)
            assert stages >= 1
            assert block >= 16 if config.block else block == 0


@on(*TRITON)
@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_the_search_saves_the_fastest_correct_config_in_the_cache(backend, monkeypatch, fault):
    """The kernels really run. A table stands in for the clock: 4 warps beat the default, and 8 beat 4."""
    from owinca_kernels.gpu.launch import Kernel

    device, defaults = torch.empty(0, device=backend.device).device, {"default": table.entries["default"]}
    defaults = copy.deepcopy(defaults)
    defaults["default"]["channel_softmax"]["64"] = [0, 2, 1, 255]
    monkeypatch.setattr(table, "entries", dict(defaults))
    package_table, warp_counts, launch = table.PATH.read_text(), [], Kernel.__call__

    def launch_with_fault(kernel, programs, config, *arguments):
        if kernel.function.__name__ == "channel_softmax":
            warp_counts.append(config.warps)
            if fault and config.warps == 8:
                if fault == "raises":
                    raise RuntimeError("out of resources")
                return
        launch(kernel, programs, config, *arguments)

    def time_by_warps(functions, device):
        return [(function(), 1 / warp_counts[-1])[1] for function in functions]

    monkeypatch.setattr(Kernel, "__call__", launch_with_fault)
    monkeypatch.setattr(launch_search, "time_alternately", time_by_warps)
    module, inputs = cases.channel(1, 1, 4, 20).make(device, torch.float32)
    call_counts = record_calls(module.eval(), tuple(inputs), lambda _: "torch")
    assert list(launch_search.search_launch_configs(call_counts, timeout_seconds=0)) == []
    improvements = list(launch_search.search_launch_configs(call_counts, timeout_seconds=600))

    assert [improvement.new_config.warps for improvement in improvements] == ([4] if fault else [4, 8])
    best = improvements[-1].new_config
    assert DeviceCache(device).launch_configs == {"channel_softmax": {"64": list(best)}}
    assert table.tile("channel_softmax", 64, device) == best
    assert table.PATH.read_text() == package_table
    monkeypatch.setattr(table, "entries", dict(defaults))  # as in a new process
    autotune(module, *inputs)
    assert warp_counts[-1] == best.warps


def test_kernels_compile_on_worker_threads_and_a_failure_is_retried(tmp_path):
    """For a stand-in sm_90, in a subprocess, since interpreted and compiled kernels do not mix."""
    script = f"""
import os, threading
os.environ.pop("TRITON_INTERPRET", None)
os.environ["TRITON_CACHE_DIR"] = {str(tmp_path)!r}
import checkout, torch, triton
from offline_compiler import StandInDriver
from owinca_kernels import cases
from owinca_kernels.backend import Choice
from owinca_kernels.tuning.compilation import compile_calls
from owinca_kernels.tuning.progress import hide_progress
from owinca_kernels.tuning.recording import record_calls

triton.runtime.driver.set_active(StandInDriver("sm_90"))
compile_kernel, attempts = triton.compiler.compile, []

def compile_and_record(source, **options):
    attempts.append(source.name)
    assert threading.current_thread() is not threading.main_thread()
    if attempts.count(source.name) == 1 and source.name == "channel_mix":
        raise RuntimeError("planted")
    return compile_kernel(source, **options)

triton.compiler.compile = compile_and_record
module, inputs = cases.channel(1, 1, 16, 64).make("cpu", torch.float16)
calls = record_calls(module, tuple(inputs), lambda _: "torch")
calls = [call._replace(selection=Choice("triton", "")) for call in calls]
compile_calls(calls, hide_progress)
assert len(attempts) == len(set(attempts)) == 6, attempts
compile_calls(calls, hide_progress)
assert attempts[6:] == ["channel_mix"], attempts
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT / "bench", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
