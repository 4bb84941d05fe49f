"""FSEL's spectral gate as modules."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from owinca_kernels.backend import exporting
from owinca_kernels.checks import check_channels, check_device
from owinca_kernels.fourier import fft2_real
from owinca_kernels.layout import relayout
from owinca_kernels.plain import is_plain_batch_norm, is_plain_pointwise
from owinca_kernels.precision import accumulation_dtype, no_autocast, widen
from owinca_kernels.spectral import exported, op, reference
from owinca_kernels.spectral.gate import Norm, Weights, magnitude_dtype
from owinca_kernels.spectral.hidden import product
from owinca_kernels.spectral.torch_backend import gate_values


class SpectralGate(nn.Module):
    """Gate(X) for X = fft2(x): Re X -> 1×1 conv, batch norm, ReLU -> 1×1 conv -> sigmoid.

    Spectra outgrow half precision, so autocast does not reach these layers. If one of them is wrapped, hooked
    or replaced, all three are called, on the whole spectrum.
    """

    def __init__(self, dim: int, hidden: int | None = None) -> None:
        super().__init__()
        hidden = max(dim // 16, 1) if hidden is None else hidden
        self.dim = dim
        self.squeeze = nn.Conv2d(dim, hidden, 1)
        self.norm = nn.BatchNorm2d(hidden)
        self.expand = nn.Conv2d(hidden, dim, 1)

    def _call_layers(self, real: Tensor) -> Tensor:
        dtype = next((x.dtype for x in self.parameters() if x.is_floating_point()), real.dtype)
        return self.expand(F.relu(self.norm(self.squeeze(real.to(dtype))))).sigmoid()

    def _read_layers(self, x: Tensor) -> tuple[Weights, Norm] | None:
        """None if the layers must be called, which also leaves it to them to refuse what they cannot take."""
        squeeze, norm, expand = self.squeeze, self.norm, self.expand
        if not (is_plain_pointwise(squeeze) and is_plain_batch_norm(norm) and is_plain_pointwise(expand)):
            return None
        dim, hidden = self.dim, norm.num_features
        learned: list[Any] = [
            squeeze.weight,
            squeeze.bias,
            norm.weight,
            norm.bias,
            expand.weight,
            expand.bias,
        ]
        running: list[Any] = [norm.running_mean, norm.running_var, norm.num_batches_tracked]
        shapes = [
            (hidden, dim, 1, 1),
            *[(hidden,)] * 3,
            (dim, hidden, 1, 1),
            (dim,),
            (hidden,),
            (hidden,),
            (),
        ]
        if [None if each is None else each.shape for each in learned + running] != shapes:
            return None
        one_value = norm.training and x.numel() == dim
        if one_value or not (running[0].is_contiguous() and running[1].is_contiguous()):
            return None
        check_device("the gate's weights", learned[0], x)
        dtype = accumulation_dtype(x)
        weights = Weights(*[each if each.dtype == dtype else each.to(dtype) for each in learned])
        return weights, Norm(
            running[0], running[1], running[2], norm.training, norm.momentum or 0.0, norm.eps
        )

    def _exported_gate(self, x: Tensor, weights: Weights) -> Tensor:
        """The first conv commutes with the FFT, so only its few channels are transformed."""
        squeezed = product(weights.squeeze.flatten(1), x.flatten(2)).unflatten(2, x.shape[2:])
        real = fft2_real(squeezed) + weights.squeeze_bias[:, None, None]
        half = widen(F.relu(self.norm(real.to(self.norm.weight.dtype))))[..., : x.shape[3] // 2 + 1]
        return gate_values(half, weights.expand, weights.expand_bias).unflatten(2, half.shape[2:])

    def _run(self, x: Tensor, magnitude: bool) -> Tensor:
        check_channels(self.dim, x=x)
        fusable, dtype = self._read_layers(x), magnitude_dtype(x.dtype) if magnitude else x.dtype
        selection = op.OP.select(
            x, lambda _: "" if fusable is None else op.hidden_limit(self.norm.num_features)
        )
        if x.shape[0] == 0:  # FFT libraries refuse an empty batch
            return x.to(dtype, copy=True)
        if fusable is None or selection.backend == "reference":
            literal = reference.spectral_magnitude if magnitude else reference.spectral_filter
            with no_autocast(x):
                return literal(widen(x), self._call_layers).to(dtype)
        x, (weights, norm) = relayout(x, channels_last=False), fusable
        if exporting():
            by_products = exported.spectral_magnitude if magnitude else exported.spectral_filter
            with no_autocast(x):
                return by_products(wide := widen(x), self._exported_gate(wide, weights)).to(dtype)
        return op.OP.run(selection, x, weights, norm, magnitude)


class SpectralFilter(SpectralGate):
    """|ifft2(Gate(X)·X)| with X = fft2(x): a learned filter that sees the whole map.

    The gate is sigmoid(expand(relu(norm(squeeze(Re X))))), with two 1×1 convs and a batch norm.

    Args:
        dim: The map's channels.
        hidden: The gate's hidden channels. The default is dim // 16, and at least 1.

    Example:
        >>> SpectralFilter(32)(torch.randn(2, 32, 13, 20)).shape
        torch.Size([2, 32, 13, 20])
    """

    def forward(self, x: Tensor) -> Tensor:
        """x and the result are `[B, dim, H, W]`, in one dtype."""
        return self._run(x, magnitude=False)


class SpectralMagnitude(SpectralGate):
    """GELU(t)·t with t = |Gate(X)·X| and X = fft2(x). The gate is SpectralFilter's, and there is no inverse.

    Args:
        dim: The map's channels.
        hidden: The gate's hidden channels. The default is dim // 16, and at least 1.

    Example:
        >>> SpectralMagnitude(32)(torch.randn(2, 32, 13, 20).half()).dtype
        torch.float32
    """

    def forward(self, x: Tensor) -> Tensor:
        """x and the result are `[B, dim, H, W]`. The result outgrows float16, so that gives float32."""
        return self._run(x, magnitude=True)
