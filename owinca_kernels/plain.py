"""When a fused path may read a layer's weights in place of calling it."""

from torch import Tensor, nn

from owinca_kernels.private import TRACED_TENSORS, has_hooks, own_parameters

_ORDINARY = (nn.Parameter, Tensor, *TRACED_TENSORS)


def is_plain(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `layer` would run `kind.forward` on ordinary weights, and nothing else.

    An adapter, a parametrisation, a hook, pruning and quantised or sharded weights all make this False.
    """
    if type(layer) is not kind or has_hooks(layer) or "forward" in layer.__dict__:
        return False
    return all(x is None or type(x) in _ORDINARY for x in own_parameters(layer))


def is_plain_conv(layer: nn.Module) -> bool:
    """A plain, square Conv2d that keeps the map's size by padding it with zeros."""
    if not is_plain(layer, nn.Conv2d):
        return False
    assert isinstance(layer, nn.Conv2d)
    side, dilation = layer.kernel_size[0], layer.dilation[0]
    geometry = (layer.kernel_size, layer.dilation, layer.stride, layer.padding, layer.padding_mode)
    reach = side // 2 * dilation
    return side % 2 == 1 and geometry == ((side, side), (dilation, dilation), (1, 1), (reach, reach), "zeros")


def is_plain_pointwise(layer: nn.Module) -> bool:
    """A plain 1×1 Conv2d with one group."""
    return is_plain_conv(layer) and (layer.kernel_size, layer.groups) == ((1, 1), 1)


def is_plain_batch_norm(layer: nn.Module) -> bool:
    """A plain BatchNorm2d with a weight, a bias, and running statistics that decay."""
    if not is_plain(layer, nn.BatchNorm2d):
        return False
    return all(getattr(layer, name) is not None for name in ("weight", "bias", "running_mean", "momentum"))
