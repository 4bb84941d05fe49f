"""`autotune` on a CPU, with the real C++ kernels and with planted faults."""

import copy
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from tester import FusedCalls
from torch import nn

from owinca_kernels import autotune, backend, cases, native, use_backend
from owinca_kernels.channel import cpu_backend, torch_backend
from owinca_kernels.nn import ConvNormAct, FrequencySelfAttention, OWinCA
from owinca_kernels.norm import cpu_backend as norm_backend

pytestmark = pytest.mark.skipif(
    bool(native.UNAVAILABLE) and not os.environ.get("CI"), reason="needs the C++ kernels"
)

ROOT = Path(__file__).parents[2]
DELAY_SECONDS = 0.03  # a hundred times the duration of the calls here
CHANNEL = cases.channel(2, 2, 5, 30)


@pytest.fixture(autouse=True)
def reset_warnings(monkeypatch):
    monkeypatch.setattr(backend, "_warned", set())


def wrap_function(monkeypatch, module, name, transform):
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: transform(function(*arguments)))


def delay(result):
    time.sleep(DELAY_SECONDS)
    return result


def raise_launch_error(result):
    raise RuntimeError("planted launch failure")


def list_kernel_calls(module, inputs):
    with FusedCalls() as fused, torch.set_grad_enabled(module.training):
        module(*inputs)
    return [op.name().removeprefix("owinca::") for op, _ in fused.calls if "relayout" not in op.name()]


def create_channel_case(case=CHANNEL):
    return case.make("cpu", torch.float32)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.embed = nn.Dropout(0.5, inplace=True), ConvNormAct(3, 8, 3)
        self.attend, self.enhance = FrequencySelfAttention(8, heads=2), OWinCA(8, heads=2, window=2)

    def forward(self, images):
        x = self.attend(self.attend(self.embed(self.dropout(images))))
        return self.enhance(x, x[..., ::2, ::2])


def test_a_faster_correct_kernel_is_kept(monkeypatch):
    wrap_function(monkeypatch, torch_backend, "mix", delay)
    module, inputs = create_channel_case()
    with warnings.catch_warnings(action="error"):
        (row,) = autotune(module, *inputs).rows
    assert (row.op_name, row.backend, row.backward) == ("channel_attention", "cpu", True)
    assert row.error < 1e-4
    assert list_kernel_calls(module, inputs) == ["channel_attention"]


def test_a_slower_kernel_is_replaced_for_that_call_only(monkeypatch):
    wrap_function(monkeypatch, cpu_backend, "mix", delay)
    module, inputs = create_channel_case()
    with warnings.catch_warnings(action="error"):
        report = autotune(module, *inputs)
    assert "torch (the cpu kernel is slower)" in str(report)
    assert list_kernel_calls(module, inputs) == []
    assert list_kernel_calls(module, [x[:1] for x in inputs]) == ["channel_attention"]
    with use_backend("cpu"):
        assert list_kernel_calls(module, inputs) == ["channel_attention"]


def corrupt_last_element(x):
    x[-1, -1, -1, -1] = 0
    return x


FAULTS = {
    "output scaled by 1.001": ("mix", lambda out: out * 1.001, "is wrong.*the output"),
    "one element zeroed": ("mix", corrupt_last_element, "is wrong.*the output"),
    "NaN": ("mix", lambda out: out * torch.nan, "is wrong.*inf"),
    "gradient scaled by 1.01": (
        "gram_backward",
        lambda grads: (grads[0], grads[1] * 1.01),
        "gradient of tensor 1",
    ),
    "forward raises": ("mix", raise_launch_error, "failed: RuntimeError: planted launch failure"),
    "backward raises": ("gram_backward", raise_launch_error, "failed: RuntimeError: planted launch failure"),
}


@pytest.mark.parametrize(("step", "transform", "message"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_kernel_gets_one_warning_and_is_not_used(monkeypatch, step, transform, message):
    wrap_function(monkeypatch, cpu_backend, step, transform)
    module, inputs = create_channel_case()
    zeros = [torch.zeros_like(x).requires_grad_() for x in inputs]  # their own values would hide the fault
    with pytest.warns(RuntimeWarning, match=f"the cpu kernel of channel_attention .*{message}") as caught:
        reports = [autotune(module, *zeros), autotune(module, *(x[:1] for x in zeros))]
    assert len(caught) == 1
    assert [row.backend for report in reports for row in report.rows] == ["torch", "torch"]
    other_module, other_inputs = create_channel_case(cases.channel(3, 1, 4, 9))
    assert list_kernel_calls(other_module, other_inputs) == []
    expected, grad = cases.reference(module, inputs)
    assert max(cases.errors(cases.differentiate(module, inputs, grad.to), expected).values()) < 1e-4


def test_a_rejected_kernel_leaves_a_compiled_model(monkeypatch):
    module, inputs = create_channel_case()
    expected = module(*inputs)
    wrap_function(monkeypatch, cpu_backend, "mix", torch.neg)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs), -expected)
    with pytest.warns(RuntimeWarning, match="is wrong"):
        autotune(compiled, *inputs)
    torch.testing.assert_close(compiled(*inputs), expected)


def test_an_evaluating_model_runs_no_backward_pass(monkeypatch):
    wrap_function(monkeypatch, cpu_backend, "mix_backward", raise_launch_error)
    module, inputs = create_channel_case()
    with warnings.catch_warnings(action="error"), torch.inference_mode():
        (row,) = autotune(module.eval(), *inputs).rows
    assert not row.backward
    assert row.error < 1e-4


@pytest.mark.parametrize("fault", ["running mean", "ReLU"])
def test_a_batch_norm_kernel_must_update_its_statistics_and_mask_its_gradient(monkeypatch, fault):
    forward, backward = norm_backend.batch_norm, norm_backend.batch_norm_backward
    if fault == "ReLU":
        monkeypatch.setattr(
            norm_backend, "batch_norm_backward", lambda *arguments: backward(*arguments[:-1], False)
        )
    else:
        monkeypatch.setattr(norm_backend, "batch_norm", lambda *a: forward(*a[:4], a[4].clone(), *a[5:]))
    layer, x = ConvNormAct(3, 8, 3), torch.randn(2, 3, 6, 7)
    expected, grad = cases.reference(layer, [x])
    with pytest.warns(RuntimeWarning, match="the cpu kernel of batch_norm is wrong"):
        autotune(layer, x)
    assert max(cases.errors(cases.differentiate(layer, [x], grad.to), expected).values()) < 1e-4


def test_a_rejected_block_falls_back_on_the_verified_attention_kernel(monkeypatch):
    from owinca_kernels.window import torch_backend as window_backend
    from owinca_kernels.window.block import cpu_backend as block_backend

    wrap_function(monkeypatch, block_backend, "blend", torch.neg)
    wrap_function(monkeypatch, window_backend, "window_attention", delay)
    module, inputs = cases.NETWORK_OPS[0].make("cpu", torch.float32)
    with pytest.warns(RuntimeWarning, match="window_block is wrong"):
        report = autotune(module, *inputs)
    assert {row.op_name: row.backend for row in report.rows} == {
        "window_block": "torch",
        "window_cross_attention": "cpu",
    }
    assert list_kernel_calls(module, inputs) == ["window_cross_attention"]
    expected, grad = cases.reference(module, inputs)
    assert max(cases.errors(cases.differentiate(module, inputs, grad.to), expected).values()) < 1e-4


@pytest.mark.parametrize("training", [True, False])
def test_the_model_its_gradients_and_the_generator_do_not_change(training):
    model, images = Network().train(training), torch.randn(2, 3, 8, 12)
    model(images.clone()).sum().backward()
    pending_loss = model(images.clone()).sum()

    def get_state():
        gradients = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy([model.state_dict(), gradients, images, torch.get_rng_state()])

    before, buffers = get_state(), list(model.buffers())
    report = autotune(model, images)
    torch.testing.assert_close(get_state(), before, rtol=0, atol=0)
    assert all(old is new for old, new in zip(buffers, model.buffers(), strict=True))
    assert all(module.training == training for module in model.modules())
    pending_loss.backward()  # raises if a saved tensor's version has changed
    assert sum(row.call_count for row in report.rows if row.op_name == "fft_attention") == 2
    assert {row.backward for row in report.rows} == {training}


def test_autocast_is_part_of_a_call_and_its_weight_cache_stays_valid():
    model, images = Network().eval(), torch.randn(2, 3, 8, 12)
    autotune(model, images)
    with torch.autocast("cpu", torch.bfloat16):
        report = autotune(model, images)
        model(images).sum().backward()
    assert report.measured_count >= len(report.rows) > 0
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_the_baseline_has_no_tf32_and_torchs_precision_settings_are_restored(monkeypatch):
    def get_precisions():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    observed = []
    wrap_function(monkeypatch, torch_backend, "mix", lambda out: observed.append(get_precisions()) or out)
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    module, inputs = create_channel_case()
    autotune(module, *inputs)
    assert ("ieee", "ieee") in observed
    assert get_precisions()[1] == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert get_precisions()[1] == "ieee"


def test_a_forced_backend_is_reported_and_not_measured():
    module, inputs = create_channel_case()
    with use_backend("torch"):
        report = autotune(module, *inputs)
    assert report.measured_count == 0
    assert [(row.backend, row.reason) for row in report.rows] == [("torch", "requested")]


def test_a_function_is_rejected_with_the_argument_name():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got function"):
        autotune(lambda x: x, torch.ones(1))


def test_a_call_that_runs_out_of_memory_is_reported_and_not_cached(monkeypatch):
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError("planted")

    module, inputs = create_channel_case()
    with monkeypatch.context() as patch:
        wrap_function(patch, torch_backend, "mix_backward", raise_out_of_memory)
        with pytest.warns(RuntimeWarning, match="channel_attention is used, but was not checked"):
            assert autotune(module, *inputs).rows[0].error is None
    assert autotune(module, *inputs).rows[0].error < 1e-4


def test_the_cache_spares_measurements_until_the_environment_changes(monkeypatch):
    module, inputs = create_channel_case()
    first, second = autotune(module, *inputs), autotune(module, *inputs)
    assert (first.measured_count, second.measured_count) == (1, 0)
    assert second.rows == first.rows
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert autotune(module, *inputs).measured_count == 1


@pytest.mark.parametrize("content", ["", '{"measurements": {', "[]", '{"measurements": {"a": 1}}'])
def test_a_corrupt_cache_is_measured_again(autotune_cache, content):
    module, inputs = create_channel_case()
    autotune(module, *inputs)
    next(autotune_cache.glob("*.json")).write_text(content)
    assert [autotune(module, *inputs).measured_count for _ in range(2)] == [1, 0]


def test_an_unwritable_cache_warns_and_the_selection_still_applies(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OWINCA_CACHE_DIR", str(tmp_path / "file/cache"))
    wrap_function(monkeypatch, cpu_backend, "mix", delay)
    module, inputs = create_channel_case()
    with pytest.warns(RuntimeWarning, match="set OWINCA_CACHE_DIR"):
        autotune(module, *inputs)
    assert list_kernel_calls(module, inputs) == []


def run_processes(script, count, *arguments):
    """The JSON that each process prints."""
    commands = [[sys.executable, "-c", script, str(index), *map(str, arguments)] for index in range(count)]
    processes = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for command in commands]
    try:
        return [json.loads(process.communicate(timeout=200)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_concurrent_processes_measure_each_call_once_and_lose_no_result(autotune_cache, tmp_path):
    script = """
import sys, torch.distributed as dist
from owinca_kernels import autotune, cases
index, measured_count = int(sys.argv[1]), 0
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=index, world_size=2)
for length in (20, 21, 30 + index):
    module, inputs = cases.channel(2, 2, 5, length).make("cpu", cases.torch.float32)
    dist.barrier()
    measured_count += autotune(module, *inputs, synchronize_ranks=False).measured_count
dist.barrier()
print(measured_count)
"""
    assert sum(run_processes(script, 2, tmp_path / "store")) == 4
    (path,) = autotune_cache.glob("*.json")
    assert len(json.loads(path.read_text())["measurements"]) == 4


def test_all_ranks_select_the_same_backends_and_ddp_still_trains(tmp_path):
    """The ranks have separate caches. Only rank 1's norm kernel is wrong, and they disagree about speed."""
    script = """
import json, os, sys, time, torch, torch.distributed as dist
from owinca_kernels import autotune
from owinca_kernels.dispatch import record_backends
from owinca_kernels.fft import cpu_backend, torch_backend
from owinca_kernels.nn import ChannelNorm, FrequencySelfAttention
from owinca_kernels.norm import cpu_backend as norm_backend
rank = int(sys.argv[1])
os.environ["OWINCA_CACHE_DIR"] += f"/{rank}"
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
slow_backend = cpu_backend if rank else torch_backend
spatial, layer_norm = slow_backend.spatial, norm_backend.layer_norm
slow_backend.spatial = lambda *arguments: time.sleep(0.05) or spatial(*arguments)
norm_backend.layer_norm = lambda *arguments: layer_norm(*arguments) + rank
model = torch.nn.Sequential(ChannelNorm(8), FrequencySelfAttention(8, 2))
model = torch.nn.parallel.DistributedDataParallel(model)
images = torch.randn(2, 8, 5, 6)
autotune(model, images)
with record_backends() as recorded:
    for _ in range(2):
        model(images).sum().backward()
dist.barrier()
print(json.dumps({name: [backend for backend, _ in selections] for name, selections in recorded.items()}))
"""
    first, second = run_processes(script, 2, tmp_path / "store")
    assert first == second
    assert (first["channel_layer_norm"], first["fft_attention"]) == (["torch"], ["cpu"])
