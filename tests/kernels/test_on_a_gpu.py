"""Cases that only a real card can show."""

import copy

import pytest
import torch
from tester import assert_close, check, on, over

from owinca_kernels import cases

pytestmark = [pytest.mark.gpu, on("triton")]
TWO_CARDS = torch.cuda.device_count() > 1


def run(module, inputs):
    return cases.differentiate(module, inputs, torch.sin)


def assert_same_bits(found, expected):
    assert all(torch.equal(found[name], x) for name, x in expected.items())


@pytest.mark.skipif(not TWO_CARDS, reason="needs two GPUs")
@over(cases.SMALL)
def test_tensors_on_a_card_that_is_not_current(backend, case):
    with torch.cuda.device(0):
        check(backend._replace(device="cuda:1"), case)
        assert torch.cuda.current_device() == 0


@over(cases.SMALL)
def test_a_side_stream(backend, case):
    """The inputs arrive late on that stream, so a kernel on any other would read the zeros."""
    module, inputs = case.make("cuda", torch.float32)
    expected, late = run(module.eval(), inputs), [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        found = run(module, [x.copy_(source) for x, source in zip(late, inputs, strict=True)])
    torch.cuda.synchronize()
    assert_same_bits(found, expected)


@over(cases.SMALL + cases.NETWORK_OPS)
def test_graph_capture(backend, case):
    """Capture also fails on any synchronisation with the host."""
    module, inputs = case.make("cuda", torch.float32)
    static, stream, graph = [x * 2 for x in inputs], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = run(module.eval(), inputs)
    with torch.cuda.graph(graph, stream=stream):
        found = run(module, static)
    for x, source in zip(static, inputs, strict=True):
        x.copy_(source)
    graph.replay()
    assert_close(found, expected, torch.float32)


@over(cases.PAPERS)
def test_the_same_bits_under_load(backend, case):
    module, inputs = case.make("cuda", torch.float32)
    first = run(module.eval(), inputs)
    for _ in range(5):
        assert_same_bits(run(module, inputs), first)


@over(
    [
        cases.window(300, 16, 16, 8, scale=1, heads=1, window=2),
        *cases.channel_ops(66_000, 1, 2, 3, 4, hidden=1)[:4],
    ]
)
def test_more_than_65535_programs(backend, case):
    check(backend, case)


@pytest.mark.parametrize(
    ("case", "gibibytes"),
    [
        (cases.window(1, 16, 16, 128, scale=8, heads=1, window=8), 30),
        (cases.channel(1, 8, 16, 16384), 40),
        (cases.fft(1, 128, 128, 128, heads=8, inverse="spatial"), 40),
    ],
    ids=["window", "channel", "fft"],
)
def test_more_than_two_to_the_31_elements(backend, case, gibibytes):
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")
    module, inputs = case.make("cuda", torch.float16)
    expected, grad = cases.reference(module, inputs)
    batch = 2**31 // inputs[0].numel() + 1

    def at_the_end(x):
        huge = x.new_zeros((batch, *x.shape[1:]), dtype=torch.float16)
        huge[-1:] = x
        return huge

    found = cases.differentiate(module, [at_the_end(x) for x in inputs], lambda out: at_the_end(grad))
    found = {name: x[-1:].clone() if x.ndim == 4 else x for name, x in found.items()}
    torch.cuda.empty_cache()
    assert_close(found, expected, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["fsel", "owincanet"])
def test_a_training_step_is_captured_and_never_waits(backend, name, dtype):
    models = pytest.importorskip("owinca_models")
    from owinca_train.training.gradients import Gradients

    backend.require(dtype)
    model = models.create_model(name, "pvt_v2_b0", size=64, width=32).cuda()
    model.set_channels_last_weights()
    gradients, before = Gradients(model, 5, dtype, True, False), copy.deepcopy(model.state_dict())
    batches = [
        [torch.randint(256, (count, 64, 64, *rest), dtype=torch.uint8, device="cuda") for rest in ([3], [])]
        for count in (2, 3)
    ]
    assert gradients.capture(batches) == ""
    assert_same_bits(model.state_dict(), before)
    backend.launches.clear()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            gradients.add(batch, seed=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not backend.launches
    assert gradients.flat.isfinite().all()
    assert gradients.flat.any()


@pytest.mark.parametrize("name", ["fsel", "owincanet"])
def test_a_graphed_model_follows_its_weights(backend, name):
    models = pytest.importorskip("owinca_models")
    torch.manual_seed(0)
    model = models.create_model(name, "resnet10t", pretrained=False, size=64, width=32).cuda().eval()
    graphed = models.GraphedModel(model)
    for seed, half in enumerate([False, False, True, True]):
        images = cases.noise((1, 3, 64, 64), "cuda", torch.float32, seed)
        with torch.no_grad(), torch.autocast("cuda", torch.float16, enabled=half):
            before = model(images)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(0.9)
        with torch.no_grad(), torch.autocast("cuda", torch.float16, enabled=half):
            found, expected = graphed(images), model(images)
        assert (found - expected).abs().max() < 0.05 * (before - expected).abs().max()
    assert backend.launches
