import os

import pytest
import torch
from tester import BACKENDS, GPU, Backend

from owinca_kernels import native, use_backend


@pytest.fixture(autouse=True)
def strict_environment(monkeypatch):
    """Fresh tensors hold NaN, so that an element which no kernel writes shows."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(deterministic)


@pytest.fixture
def launches(monkeypatch):
    """The names of the Triton kernels launched so far. Interpreted ones run under the guards."""
    pytest.importorskip("triton")
    from owinca_kernels.gpu.launch import Kernel, forget_plans

    forget_plans()  # tests change what plans are made from

    if not GPU:
        import interpreter_guards

        interpreter_guards.install(monkeypatch)
    names, launch = [], Kernel.__call__

    def record(kernel, *arguments):
        names.append(kernel.function.__name__)
        launch(kernel, *arguments)

    monkeypatch.setattr(Kernel, "__call__", record)
    return names


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Forces one backend, or for "cpu-NAME" one instruction set."""
    name, _, instruction_set = request.param.partition("-")
    if name == "cpu" and native.UNAVAILABLE:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(native.UNAVAILABLE)
    with use_backend(name):
        if name == "triton":
            yield Backend(name, "cuda" if GPU else "cpu", request.getfixturevalue("launches"))
        elif instruction_set:
            with native.use_instruction_set(instruction_set):
                yield Backend(name, "cpu")
        else:
            yield Backend(name, "cpu")
