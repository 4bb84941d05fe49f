"""What an installation or a card cannot run takes the torch backend, with the reason."""

import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tester import CPU, TRITON, Backend, check, on, over

from owinca_kernels import BackendError, cases, native, use_backend
from owinca_kernels import backend as choice
from owinca_kernels.dispatch import OPS, record_backends

TOO_WIDE = [cases.channel(1, 1, 65, 9), cases.fft(1, 65, 3, 4, heads=1, inverse="spatial")]
TOO_WIDE += [cases.spectral(2, 4, 3, 4, hidden=65)]
WIDE_WINDOW = cases.window(1, 2, 2, 129, scale=1, heads=1, window=2)


@pytest.fixture(autouse=True)
def fresh_choices(monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())
    choice._missing_on_gpu.cache_clear()
    yield
    choice._missing_on_gpu.cache_clear()


def on_card(monkeypatch, capability, dtype=torch.float32):
    """Stands for a tensor on a card: the choice looks only at its device and dtype."""
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    return SimpleNamespace(device=torch.device("cuda", 0), dtype=dtype, is_cpu=False, is_cuda=True)


def assert_falls_back(x, forced, reason):
    with pytest.warns(RuntimeWarning, match=reason) as warned:
        choices = [choice.select_backend(x) for _ in range(3)]
    assert len(warned) == 1
    assert all(found.backend == "torch" and reason in found.reason for found in choices)
    with use_backend(forced), pytest.raises(BackendError, match=f"the {forced} backend cannot run.*{reason}"):
        choice.select_backend(x)


@on(CPU[0], *TRITON)
@over(cases.SMALL)
def test_auto_takes_the_kernels_without_a_warning(backend, case):
    if backend.name == "triton" and backend.device == "cpu":
        backend = Backend("torch" if native.UNAVAILABLE else "cpu", "cpu")  # never the interpreter
    with use_backend("auto"), warnings.catch_warnings():
        warnings.filterwarnings("ignore" if native.UNAVAILABLE else "error", "owinca_kernels")
        check(backend, case)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 6), torch.bfloat16)])
def test_supported_cards_take_triton(monkeypatch, capability, dtype):
    assert choice.choose(on_card(monkeypatch, capability, dtype)) == "triton"


def test_a_card_without_bfloat16(monkeypatch):
    assert_falls_back(on_card(monkeypatch, (7, 5), torch.bfloat16), "triton", "no bfloat16")


def test_a_card_that_is_too_old(monkeypatch):
    assert_falls_back(on_card(monkeypatch, (7, 0)), "triton", "need sm_75 or later")


@on(*TRITON)
def test_a_card_with_too_little_shared_memory(backend, monkeypatch):
    monkeypatch.setattr("owinca_kernels.fft.op.architecture", lambda _: "sm_75")
    module, inputs = cases.fft(1, 33, 2, 2, heads=1, inverse="flattened").make(backend.device, torch.float32)
    with pytest.raises(RuntimeError, match="the card's shared memory"):
        module(*inputs)


def test_no_triton(monkeypatch):
    x = on_card(monkeypatch, (9, 0))
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_falls_back(x, "triton", "Triton is not installed")


def test_no_compiler_for_triton(monkeypatch, tmp_path):
    x = on_card(monkeypatch, (9, 0))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert_falls_back(x, "triton", "needs a C compiler")


def test_no_cpu_extension(monkeypatch):
    monkeypatch.setattr(native, "UNAVAILABLE", "the C++ kernels are not built")
    assert_falls_back(torch.ones(1), "cpu", "kernels are not built")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "owinca_kernels")
        for case in cases.SMALL:
            check(Backend("torch", "cpu"), case)


@on(CPU[0], *TRITON)
@over([*TOO_WIDE, WIDE_WINDOW])
def test_past_a_kernels_limit(backend, case):
    if case is WIDE_WINDOW and backend.name == "cpu":
        check(backend, case)  # only Triton limits this head
        return
    module, inputs = case.make(backend.device, torch.float32)
    with pytest.raises(RuntimeError, match=r"cannot run this call: .* more than \d+"):
        module(*inputs)
    if backend.name == "cpu" or backend.device == "cuda":
        with use_backend("auto"), pytest.warns(RuntimeWarning, match=r"more than \d+"):
            check(Backend("torch", backend.device), case)


@on(CPU[0])
def test_a_refusal_is_traceable(backend):
    module, inputs = TOO_WIDE[0].make("cpu", torch.float32)
    torch.compiler.reset()
    with use_backend("auto"), pytest.warns(RuntimeWarning, match="more than 64"):
        found = torch.compile(module, fullgraph=True, backend="eager")(*inputs)
    with use_backend("torch"):
        assert torch.equal(found, module(*inputs))


def test_float64_takes_torch_quietly():
    with warnings.catch_warnings(action="error"):
        assert choice.choose(torch.ones(1, dtype=torch.float64)) == "torch"


def test_the_choice_is_restored_after_an_error():
    x = torch.ones(1, dtype=torch.float64)
    with use_backend("reference"):
        with pytest.raises(RuntimeError, match=r"not torch\.float64"), use_backend("cpu"):
            choice.choose(x)
        assert choice.choose(x) == "reference"


def test_importing_the_package_loads_only_torch():
    script = "import sys, owinca_kernels.nn; print(*{'timm', 'cv2', 'triton'} & sys.modules.keys())"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert loaded.strip() == ""


def test_importing_the_package_changes_nothing_process_wide():
    script = """
import logging, os, sys, threading, warnings, torch
def get_state():
    hooks = sys.meta_path, sys.path_hooks, sys.path, warnings.filters, logging.root.handlers
    flags = torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()
    return [*map(list, hooks), dict(os.environ), threading.active_count(), flags, torch.initial_seed()]
before = get_state()
import owinca_kernels, owinca_kernels.nn
assert get_state() == before
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("name", OPS)
def test_every_backend_in_an_ops_table_imports(name):
    pytest.importorskip("triton")
    op = OPS[name]
    assert {"torch", "triton"} <= op.backends.keys() <= set(choice.BACKENDS)
    assert "triton" in op.get_module("triton").__name__


@on(CPU[0])
def test_an_op_without_the_forced_kernel_reports_the_torch_backend(backend):
    module, inputs = cases.REVERSE.make("cpu", torch.float32)
    with record_backends() as recorded:
        module(*inputs)
    assert recorded == {"reverse_attention": {("torch", "there is no cpu kernel")}}
