"""An error names the argument, and what it should be."""

import pytest
import torch
from tester import over

from owinca_kernels import channel_attention, fft_attention, use_backend, window_cross_attention
from owinca_kernels.cases import SMALL
from owinca_kernels.nn import FrequencySelfAttention, OWinCA, SpectralFilter

FINE, COARSE, ROWS = torch.ones(1, 8, 8, 16), torch.ones(1, 4, 4, 16), torch.ones(1, 2, 4, 9)
GOOD = {
    window_cross_attention: {"q": FINE, "k": COARSE, "v": COARSE, "heads": 2, "window": 4},
    channel_attention: {"q": ROWS, "k": ROWS, "v": ROWS, "temperature": torch.ones(2)},
    fft_attention: {"x": FINE, "temperature": torch.ones(2)},
    OWinCA: {"dim": 16},
    FrequencySelfAttention: {"dim": 16},
}


@pytest.mark.parametrize(
    ("function", "wrong", "message"),
    [
        (window_cross_attention, {"q": FINE[0]}, r"q must have shape \[B, H, W, C\]"),
        (window_cross_attention, {"q": FINE[:, :6]}, "k's H and W must be q's .* whole number S"),
        (window_cross_attention, {"q": FINE[:, :, :4]}, "k's H and W must be q's .* whole number S"),
        (window_cross_attention, {"q": FINE[:, :2, :2]}, "k's H and W must be q's .* whole number S"),
        (window_cross_attention, {"q": FINE.numpy()}, "q must be a tensor"),
        (window_cross_attention, {"q": FINE.long()}, "q must have one of the dtypes"),
        (window_cross_attention, {"k": COARSE[:, :0]}, "k must have shape .* empty only in B"),
        (window_cross_attention, {"k": COARSE.half()}, "k must have q's dtype, torch.float32"),
        (window_cross_attention, {"v": COARSE[:, :3]}, "v must have k's shape"),
        (window_cross_attention, {"v": COARSE.to("meta")}, "v must be on cpu"),
        (window_cross_attention, {"heads": 3}, "heads must .* divides the 16 channels"),
        (window_cross_attention, {"heads": 0}, "heads must"),
        (window_cross_attention, {"window": 3}, "window must be an even number"),
        (window_cross_attention, {"window": 0}, "window must be an even number"),
        (window_cross_attention, {"partition": "swin"}, "partition must be one of overlap, tile, shifted"),
        (window_cross_attention, {"reduce": "max"}, "reduce must be one of mean, sum"),
        (channel_attention, {"k": ROWS[..., :8]}, "k must have q's shape"),
        (channel_attention, {"v": ROWS.cfloat()}, "v must have q's dtype"),
        (channel_attention, {"temperature": 1.0}, "temperature must be a floating-point tensor"),
        (channel_attention, {"temperature": torch.ones(3)}, r"temperature must have shape \[2\]"),
        (channel_attention, {"temperature": torch.ones(2, 1, 1)}, r"temperature must have shape \[heads\]"),
        (channel_attention, {"temperature": torch.ones(2, device="meta")}, "temperature must be on cpu"),
        (fft_attention, {"x": FINE.cfloat()}, "x must have one of the dtypes"),
        (fft_attention, {"temperature": torch.ones(3)}, "temperature's length, 3 heads, must divide"),
        (fft_attention, {"inverse": "both"}, "inverse must be one of spatial, flattened"),
        (OWinCA, {"window": 5}, "window must be an even number"),
        (FrequencySelfAttention, {"heads": 5}, "heads must"),
    ],
)
def test_a_wrong_argument(function, wrong, message):
    function(**GOOD[function])
    with pytest.raises((TypeError, ValueError), match=message):
        function(**GOOD[function] | wrong)


def test_modules_name_the_map_with_the_wrong_channels():
    with pytest.raises(ValueError, match=r"high must have shape \[B, 8, H, W\]"):
        OWinCA(8)(FINE, COARSE)
    for module in (SpectralFilter(16), FrequencySelfAttention(16)):
        with pytest.raises(ValueError, match=r"x must have shape \[B, 16, H, W\]"):
            module(FINE)


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="backend must be one of auto, reference"), use_backend("cuda"):
        pass


@over(SMALL)
def test_a_second_derivative_is_refused(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    x = inputs[0].requires_grad_()
    (grad,) = torch.autograd.grad(module(*inputs).abs().square().sum(), x, create_graph=True)
    # The torch backend's window attention is SDPA, which refuses in its own words.
    with pytest.raises(
        RuntimeError, match=r"no second derivative.*reference|derivative for .* is not implemented"
    ):
        grad.abs().square().sum().backward()


@over(SMALL)
def test_the_reference_has_second_derivatives(case):
    module, inputs = case.make("cpu", torch.float64)
    with use_backend("reference"):
        call = module.eval()
        assert torch.autograd.gradgradcheck(
            call, [x.requires_grad_() for x in inputs], fast_mode=True, atol=1e-3
        )
