"""Sample calls of every op, and their distance from the float64 reference on any backend and device.

The doctor, the compile report and the tests all draw on them.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from owinca_kernels import (
    channel_attention,
    fft_attention,
    reverse_attention,
    use_backend,
    window_cross_attention,
)
from owinca_kernels.conv.op import grouped_conv, paired_conv, paired_conv_by_thirds
from owinca_kernels.conv.pointwise import pointwise_conv
from owinca_kernels.gpu.table import architecture
from owinca_kernels.loss.op import structure_loss
from owinca_kernels.nn import (
    ChannelNorm,
    ConvNormAct,
    OWinCA,
    SpectralFilter,
    SpectralMagnitude,
    apply_norm,
    upsample_add,
)

Shape = tuple[int, ...]
Results = dict[str, Tensor]


class Call(nn.Module):
    """A function as a module, with its last arguments as parameters."""

    def __init__(self, function: Callable[..., Tensor], *parameters: Tensor) -> None:
        super().__init__()
        self.function, self.arguments = function, nn.ParameterList(parameters)

    def forward(self, *maps: Tensor) -> Tensor:
        return self.function(*maps, *self.arguments.parameters())


class Case(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shapes: tuple[Shape, ...]
    is_complex: bool = False

    def make(self, device: torch.device | str, dtype: torch.dtype) -> tuple[nn.Module, list[Tensor]]:
        """The same module and random inputs each time. Parameters are float32 or wider."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            module = self.build().to(device, torch.promote_types(dtype, torch.float32))
        if self.is_complex:
            dtype = torch.promote_types(dtype, torch.complex64)
        return module, [noise(shape, device, dtype, seed) for seed, shape in enumerate(self.shapes, 1)]


def noise(shape: Shape, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> Tensor:
    if torch.device(device).type == "meta":
        return torch.empty(shape, device=device, dtype=dtype)
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)).to(device)


def _label(op: str, shape: Shape, **options: object) -> str:
    return "-".join([op, "x".join(map(str, shape)), *(f"{key}={value}" for key, value in options.items())])


def _temperature(heads: int, length: int) -> Tensor:
    """Random rows have cosines near 1/√N, so this keeps the softmax far from uniform."""
    return (0.5 + torch.rand(heads)) * math.sqrt(length)


def window(*shape: int, scale: int, **options: Any) -> Case:
    """`shape` is k's."""
    fine = (shape[0], scale * shape[1], scale * shape[2], shape[3])
    build = partial(Call, partial(window_cross_attention, **options))
    return Case(_label("window", shape, scale=scale, **options), build, (fine, shape, shape))


def _masked_window(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Masks every fifth key, and a third of each side in every other image."""
    batch, height, width, _ = k.shape
    mask = torch.arange(batch * height * width, device=k.device).view(batch, height, width) % 5 == 3
    mask[::2, height - height // 3 :] = True
    mask[::2, :, width - width // 3 :] = True
    return window_cross_attention(q, k, v, key_padding_mask=mask, **options)


def pyramid(*shape: int, fine: tuple[int, int], masked: bool = False, **options: Any) -> Case:
    """Window attention between any two levels. `shape` is k's, and `fine` is q's height and width."""
    name = _label("window_masked" if masked else "window", shape, fine=f"{fine[0]}x{fine[1]}", **options)
    build = partial(Call, partial(_masked_window if masked else window_cross_attention, **options))
    return Case(name, build, ((shape[0], *fine, shape[3]), shape, shape))


class _Block(OWinCA):
    """Autocasts to its inputs' dtype. Its norm and α start away from the values that would hide a fault."""

    def __init__(self, dim: int, **options: Any) -> None:
        super().__init__(dim, alpha=0.7, **options)
        nn.init.uniform_(self.norm_low.weight, 0.5, 1.5)
        nn.init.uniform_(self.norm_low.bias, -0.5, 0.5)

    def forward(self, low: Tensor, high: Tensor, key_padding_mask: Tensor | None = None) -> Tensor:
        if low.itemsize > 2:
            return super().forward(low, high, key_padding_mask)
        if low.is_meta:  # it has no autocast, which leaves the fused op's weights as they are
            unfused = architecture(low.device) == "sm_75"
            for layer in (self,) if unfused else (self.norm_high, self.key, self.value):
                layer.to(low.dtype)
            return super().forward(low, high, key_padding_mask)
        with torch.autocast(low.device.type, low.dtype):
            return super().forward(low, high, key_padding_mask)


def block(*shape: int, scale: int, **options: Any) -> Case:
    """OWinCA. `shape` is the coarse map's."""
    fine = (*shape[:2], scale * shape[2], scale * shape[3])
    name = _label("window_block", shape, scale=scale, **options)
    return Case(name, partial(_Block, shape[1], **options), (fine, shape))


def upsample(*shape: int, sizes: tuple[tuple[int, int], ...]) -> Case:
    name = _label("upsample_add", shape, sizes="+".join(f"{height}x{width}" for height, width in sizes))
    return Case(name, partial(Call, upsample_add), (shape, *((*shape[:2], *size) for size in sizes)))


def _loss(*outputs: Tensor, void: bool) -> Tensor:
    """Against soft stripes that move from image to image. `void` leaves out a corner, and halves a column."""
    batch, _, height, width = outputs[0].shape
    image, row, column = (torch.arange(size, device=outputs[0].device) for size in (batch, height, width))
    mask = (((7 * image.view(-1, 1, 1, 1) + row[:, None] + column) % 45 - 20) / 4).clamp(0, 1)
    valid = torch.ones_like(mask) if void else None
    if valid is not None:
        valid[..., 0] = 0.5
        valid[..., height // 2 :, width // 2 :] = 0
    # As a gradient scaler would, this keeps the gradients out of float16's subnormal range.
    return structure_loss(outputs, mask, valid) * (height * width)


def loss(batch: int, height: int, width: int, *, outputs: int, void: bool = False) -> Case:
    shape = (batch, 1, height, width)
    name = _label("structure_loss", shape, outputs=outputs, void=void)
    return Case(name, partial(Call, partial(_loss, void=void)), (shape,) * outputs)


def channel(*shape: int, is_complex: bool = False) -> Case:
    name = _label("complex_channel" if is_complex else "channel", shape)
    return Case(
        name, lambda: Call(channel_attention, _temperature(shape[1], shape[3])), (shape,) * 3, is_complex
    )


def fft(*shape: int, heads: int, inverse: str) -> Case:
    function, name = partial(fft_attention, inverse=inverse), _label(f"fft_{inverse}", shape, heads=heads)
    return Case(name, lambda: Call(function, _temperature(heads, shape[2] * shape[3])), (shape,))


def spectral(*shape: int, hidden: int, magnitude: bool = False) -> Case:
    name = _label("spectral_magnitude" if magnitude else "spectral_filter", shape, hidden=hidden)
    return Case(name, partial(SpectralMagnitude if magnitude else SpectralFilter, shape[1], hidden), (shape,))


def transforms(*shape: int, hidden: int) -> list[Case]:
    """The ops that take a Fourier transform. Heads have at most 16 channels."""
    gates = (spectral(*shape, hidden=hidden, magnitude=magnitude) for magnitude in (False, True))
    return [fft(*shape, heads=max(shape[1] // 16, 1), inverse="flattened"), *gates]


def channel_ops(batch: int, heads: int, channels: int, height: int, width: int, hidden: int) -> list[Case]:
    """Every op but window attention, with `channels` in a head."""
    rows, maps = (batch, heads, channels, height * width), (batch, heads * channels, height, width)
    return [
        *(channel(*rows, is_complex=is_complex) for is_complex in (False, True)),
        *(fft(*maps, heads=heads, inverse=inverse) for inverse in ("spatial", "flattened")),
        *(spectral(*maps, hidden=hidden, magnitude=magnitude) for magnitude in (False, True)),
    ]


def _layer(name: str, shape: Shape, function: Callable[..., Tensor], *weights: Shape) -> Case:
    return Case(
        _label(name, shape), lambda: Call(function, *(torch.randn(each) / 4 for each in weights)), (shape,)
    )


def _thirds(x: Tensor, *weights: Tensor) -> Tensor:
    return torch.cat(paired_conv_by_thirds(x, *weights), 1)


def thin_convs(*shape: int) -> list[Case]:
    """The channels must be a multiple of 2. The thirds have three times as many."""
    batch, channels, height, width = shape
    pair = (channels // 2, 2, 3, 3), (channels // 2, 2, 5, 5)
    return [
        _layer("paired_conv", shape, paired_conv, *pair),
        _layer("paired_thirds", (batch, 3 * channels, height, width), _thirds, *pair * 3),
        _layer("grouped_conv", shape, grouped_conv, (channels, 2, 3, 3)),
        _layer("gated_conv", shape, partial(grouped_conv, gated=True), (channels, 1, 3, 3)),
    ]


def _varied(layer: nn.Module) -> nn.Module:
    """Norms start at 1 and 0, which would hide a fault in how they are applied."""
    for name, x in layer.state_dict().items():
        if x.ndim == 1:
            x.uniform_(0.5, 1.5).sub_(name.endswith(("bias", "mean")) * 1.0)
    return layer


class BatchNormCall(nn.Module):
    """relu(norm(x)) + add, with x and add in the given layouts."""

    def __init__(self, channels: int, relu: bool, last: tuple[bool, ...], training: bool) -> None:
        super().__init__()
        self.norm, self.relu, self.last = _varied(nn.BatchNorm2d(channels)).train(training), relu, last

    def forward(self, *maps: Tensor) -> Tensor:
        x, *add = (
            x.movedim(1, 3).contiguous().movedim(3, 1) if on else x
            for x, on in zip(maps, self.last, strict=True)
        )
        return apply_norm(self.norm, x, relu=self.relu, add=add[0] if add else None)


def batch_norm(*shape: int, last: tuple[bool, ...], relu: bool = True, training: bool = True) -> Case:
    """`last` says whether x is channels-last and, if there is one, whether the added map is."""
    name = _label("batch_norm", shape, last="".join("ny"[on] for on in last), relu=relu, training=training)
    return Case(name, partial(BatchNormCall, shape[1], relu, last, training), (shape,) * len(last))


def layer_norm(*shape: int) -> Case:
    return Case(_label("layer_norm", shape), lambda: _varied(ChannelNorm(shape[1])), (shape,))


def _reverse(x: Tensor, priors: Tensor) -> Tensor:
    """Scaled so that the spectrum's sigmoid is far from flat."""
    return reverse_attention(
        x, priors.to(torch.promote_types(x.dtype, torch.float32)) / x[0, 0].numel() ** 0.5
    )


def reverse(*shape: int, priors: int) -> Case:
    name = _label("reverse_attention", shape, priors=priors)
    return Case(name, partial(Call, _reverse), (shape, (shape[0], priors, *shape[2:])))


def layer_ops(*shape: int) -> list[Case]:
    """The decoders' layers that have kernels."""
    norms = [batch_norm(*shape, last=last) for last in ((True,), (False, True))]
    return [*thin_convs(*shape), layer_norm(*shape), *norms]


def _pointwise(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return pointwise_conv([a, b], weight.to(a.dtype), bias.to(a.dtype), add=a, channels_last=True)


def library_convs(*shape: int) -> list[Case]:
    """The layers whose products are torch's own."""
    channels = shape[1]
    return [
        _layer("pointwise_conv", shape, _pointwise, (channels, 2 * channels, 1, 1), (channels,))._replace(
            shapes=(shape, shape)
        ),
        Case(
            _label("dense_conv", shape),
            lambda: _varied(ConvNormAct(channels, channels, 3, relu=False)),
            (shape,),
        ),
    ]


SMALL = [window(2, 3, 5, 24, scale=2, heads=2, window=4), *channel_ops(2, 2, 5, 5, 6, hidden=3)]
# Away from the kernels these are torch's own functions, with torch's own derivatives.
LAYERS = layer_ops(2, 4, 5, 6)
REVERSE = reverse(2, 70, 5, 7, priors=3)  # only a GPU has a kernel for it
LIBRARY_LAYERS = library_convs(2, 4, 5, 6)
LEVELS = [window(8, 16, 16, 128, scale=side, heads=8, window=side) for side in (8, 4, 2)]
PAPERS = [*LEVELS, *channel_ops(10, 8, 16, 104, 104, hidden=8), *layer_ops(10, 128, 104, 104)]
PAPERS += [
    block(8, 128, 16, 16, scale=8, heads=8, window=8),
    upsample(8, 128, 128, 128, sizes=((64, 64), (32, 32), (16, 16))),
    reverse(10, 128, 104, 104, priors=3),
    loss(8, 512, 512, outputs=1),
    loss(10, 416, 416, outputs=5),
]
NETWORK_OPS = [
    block(2, 24, 3, 4, scale=2, heads=2, window=4),
    upsample(2, 5, 7, 10, sizes=((4, 5), (2, 3))),
    loss(2, 9, 37, outputs=2),
]


def differentiate(module: nn.Module, inputs: list[Tensor], grad: Callable[[Tensor], Tensor]) -> Results:
    """The output, every gradient and every running statistic. `grad` maps the output to its gradient."""
    leaves = {f"input {index}": x.detach().requires_grad_() for index, x in enumerate(inputs)}
    out = module(*leaves.values())
    leaves |= dict(module.named_parameters())
    grads = torch.autograd.grad(out, list(leaves.values()), grad(out.detach()), materialize_grads=True)
    named = {f"gradient of {name}": x for name, x in zip(leaves, grads, strict=True)}
    return {"output": out.detach(), **named, **{name: x.clone() for name, x in module.named_buffers()}}


def _exact(x: Tensor) -> Tensor:
    return (x if x.is_cuda else x.cpu()).to(torch.complex128 if x.is_complex() else torch.float64)


def reference(module: nn.Module, inputs: list[Tensor]) -> tuple[Results, Tensor]:
    """The float64 results, and the output gradient that gave them. `module` is left as it was."""
    inputs, grads = [_exact(x) for x in inputs], []

    def grad(out: Tensor) -> Tensor:
        # Small whole numbers are exact in every dtype. Near 0, rounding could cross the kink of an abs.
        steps = noise(out.shape, out.device, out.dtype).mul(2)
        steps = torch.complex(steps.real.round(), steps.imag.round()) if out.is_complex() else steps.round()
        grads.append(steps * (out.abs() > 0.02 * out.abs().mean()))
        return grads[0]

    with use_backend("reference"):
        twin = copy.deepcopy(module).to(inputs[0].device).double()
        return differentiate(twin, inputs, grad), grads[0]


def errors(found: Results, expected: Results) -> dict[str, float]:
    """Each result's largest error over its largest value. NaN counts as infinite."""
    sizes = {name: float(x.abs().max()) for name, x in expected.items()}
    largest = max(sizes.values()) or 1.0
    # What is zero in theory, such as a bias's gradient before a batch norm, has no scale of its own.
    scales = {name: size if size > 1e-10 * largest else largest for name, size in sizes.items()}
    gaps = {
        name: (_exact(found[name]) - x).abs().nan_to_num(math.inf, math.inf) for name, x in expected.items()
    }
    return {name: float(gap.max()) / scales[name] for name, gap in gaps.items()}
