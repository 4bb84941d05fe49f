import copy
import functools

import pytest
import torch
from training_helpers import TINY, resolve

from owinca_train.data.cache import Cache
from owinca_train.data.layouts import find_sets
from owinca_train.data.loader import Loader, split_batch
from owinca_train.losses import structure_loss
from owinca_train.normalization import normalize
from owinca_train.training.network import build
from owinca_train.training.team import Team
from owinca_train.training.trainer import Trainer


def prepare(data, model, line=""):
    config = resolve(model, [*TINY, *f"--precision fp32 --batch-size 5 --micro-batch-size 3 {line}".split()])[
        1
    ]
    pairs = find_sets(data, "train")[0].pairs
    (batches,) = Loader(
        Cache(pairs, 64, 0.1, 0), config.augmentation, 5, split_batch(5, 3, 1)[0], 0, 1
    ).steps(0, 1)
    return Trainer(build(config), config, Team("cpu"), steps_per_epoch=2), batches


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_a_step_with_the_authors_extras_is_the_written_formula(data):
    trainer, batches = prepare(data, "fsel", "--preset authors --grad-clamp 0.01")
    trainer.step = 1  # halfway through an epoch, where the extra loss weighs 2 × 1/2
    model, wanted = copy.deepcopy(trainer.model), 0
    for (images, masks), _ in batches:
        outputs = model(normalize(images), aux=True)
        loss = structure_loss(outputs, masks[:, None] / 255)
        wanted += (loss + (1 - (2 * outputs[0].sigmoid() - 1) ** 2).mean()) * len(images) / 5
    wanted.backward()
    assert gradients(model).abs().max() > 0.01
    torch.testing.assert_close(trainer.accumulate(batches), wanted)
    trainer.update()
    torch.testing.assert_close(gradients(trainer.model), gradients(model).clamp(-0.01, 0.01))


@pytest.mark.parametrize("model", ["fsel", "owincanet"])
def test_the_backbone_alone_takes_the_scaled_learning_rate(data, model):
    trainer, batches = prepare(data, model, "--lr 0.01 --backbone-lr-scale 0.1")
    before = copy.deepcopy(trainer.model)
    trainer.accumulate(batches)
    trainer.update()
    for (name, part), old in zip(trainer.model.named_children(), before.children(), strict=True):
        # Adam's first step moves a weight by the learning rate, unless its gradient is next to nothing.
        moved = max(
            (a - b).abs().max().item() for a, b in zip(part.parameters(), old.parameters(), strict=True)
        )
        assert moved == pytest.approx(0.001 if name == "backbone" else 0.01, rel=1e-3), name


def assert_keeps_the_gradients(data, model, option):
    found = []
    for line in ("", option):
        trainer, batches = prepare(data, model, line)
        trainer.accumulate(batches[:1])
        found.append(gradients(trainer.model))
    assert (found[1] - found[0]).norm() <= 1e-3 * found[0].norm()
    return trainer


@pytest.mark.parametrize("model", ["fsel", "owincanet"])
def test_grad_checkpointing(data, model):
    assert assert_keeps_the_gradients(data, model, "--grad-checkpointing").model.grad_checkpointing


@pytest.mark.slow
@pytest.mark.parametrize(("model", "compiler"), [("fsel", "aot_eager"), ("owincanet", "inductor")])
def test_compile(data, model, compiler, monkeypatch):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counting))
    assert_keeps_the_gradients(data, model, "--compile")
    assert len(graphs) == 1


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("model", ["fsel", "owincanet"])
def test_mixed_precision_is_used_and_stays_finite(data, model, precision, dtype):
    trainer, batches = prepare(data, model, f"--precision {precision}")
    seen = set()
    trainer.model.backbone.conv1[0].register_forward_hook(
        lambda _module, _input, output: seen.add(output.dtype)
    )
    assert trainer.accumulate(batches).isfinite()
    trainer.update()
    assert trainer.is_finite()
    assert seen == {dtype}
    assert trainer.scaler.is_enabled() == (precision == "fp16")
