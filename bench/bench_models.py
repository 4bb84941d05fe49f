"""Times both whole models against their literal forms and the torch backend, eager and compiled."""

import argparse
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from harness import OURS, Form, Work, kernel_backend, parse, run_cases
from literal import LiteralNetwork, literal_loss

from owinca_models import Detector, create_model
from owinca_train.losses import structure_loss

PAPER = {"fsel": (416, 10), "owincanet": (512, 8)}  # the size, and the batch on one GPU
CPU_TRAINING_BATCH = 2


def build(
    name: str, backbone: str, size: int, batch: int, training: bool, options: argparse.Namespace
) -> Work:
    model = create_model(name, backbone, size=size, width=16 if options.tiny else 128).to(options.device)
    model.set_channels_last_weights()  # as the commands do
    images = torch.randn(batch, 3, size, size, device=options.device)
    mask = (images[:, :1] > 0).float()

    def form(network: torch.nn.Module, loss: Callable[..., torch.Tensor], backend: str) -> Form:
        network.train(training)
        leaves = list(network.parameters())
        if not training:
            return Form(lambda: network(images), leaves, backend)
        optimizer = torch.optim.Adam(leaves, 1e-4, fused=True, capturable=options.device != "cpu")
        return Form(
            lambda: loss(network(images, aux=True), mask), leaves, backend, after_backward=optimizer.step
        )

    forms = {
        OURS: form(model, structure_loss, kernel_backend(options)),
        "literal": form(LiteralNetwork(model), literal_loss, "reference"),
        "torch": form(copy.deepcopy(model), structure_loss, "torch"),
    }
    if not options.no_compile:
        forms |= {f"{label} compiled": replace(forms[label], compiled=True) for label in ("literal", "torch")}
    if options.dtype != "float32":  # as the authors train, and as --precision fp32 does
        forms |= {f"{label} fp32": replace(forms[label], float32=True) for label in ("literal", OURS)}
    return Work(forms, "literal", ("training step" if training else "forward",), profiled=True)


def decoder(backbone: str, size: int, batch: int, options: argparse.Namespace) -> Work:
    """FSEL from its backbone's maps to its loss."""
    model = create_model("fsel", backbone, size=size, width=16 if options.tiny else 128).to(options.device)
    model.set_channels_last_weights()
    images = torch.randn(batch, 3, size, size, device=options.device)
    mask = (images[:, :1] > 0).float()
    with torch.no_grad():
        maps = [x.to(getattr(torch, options.dtype)).requires_grad_() for x in model.encode(images)]

    def form(network: Detector, loss: Callable[..., torch.Tensor], backend: str) -> Form:
        def run() -> torch.Tensor:
            return loss([network.resize(x, images) for x in network.decode(maps)], mask)

        return Form(run, [*maps, *network.parameters()], backend)

    forms = {
        OURS: form(model, structure_loss, kernel_backend(options)),
        "literal": form(LiteralNetwork(model).model, literal_loss, "reference"),
    }
    if not options.no_compile:
        forms["literal compiled"] = replace(forms["literal"], compiled=True)
    return Work(forms, "literal", ("with backward",))


def cases(options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Work]]]:
    for name, (size, batch) in PAPER.items():
        batch = CPU_TRAINING_BATCH if options.device == "cpu" else batch
        settings = [("resnet50", size, 1, batch), ("pvt_v2_b4", size, 1, batch), ("resnet18", 192, 8, 8)]
        for backbone, side, *batches in [("resnet10t", 64, 1, 2)] if options.tiny else settings:
            for training, count in zip((False, True), batches, strict=True):
                label = (
                    f"{name} {backbone} {'training' if training else 'inference'} at {side} px, batch {count}"
                )
                yield label, partial(build, name, backbone, side, count, training, options)
    setting = ("resnet10t", 64, 2) if options.tiny else ("resnet50", *PAPER["fsel"])
    if options.device != "cpu" or options.tiny:
        yield "decoder of FSEL at {1} px, batch {2}".format(*setting), partial(decoder, *setting, options)


if __name__ == "__main__":
    arguments = parse(__doc__)
    run_cases(cases(arguments), arguments)
