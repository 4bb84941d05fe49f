"""Builds and steps every row of docs/ablations.md from the flags written there."""

import re
from pathlib import Path

import pytest
import torch
from training_helpers import TINY, resolve

from owinca_train.data.cache import Cache
from owinca_train.data.layouts import find_sets
from owinca_train.data.loader import Loader
from owinca_train.training.network import build
from owinca_train.training.team import Team
from owinca_train.training.trainer import Trainer


def read_tables():
    tables = {}
    for section in (Path(__file__).parents[2] / "docs/ablations.md").read_text("utf-8").split("\n## ")[1:]:
        for table in section.split("\n### Table ")[1:]:
            tables[section.split()[0].lower(), int(table[0])] = re.findall(r"\| `(.+)` \|", table)
    return tables


TABLES = read_tables()
ROWS = sorted({(model, row) for (model, _), rows in TABLES.items() for row in rows})


def configure(model, row):
    return resolve(model, [*TINY, "--batch-size", "2", *row.split()])[1]


def test_each_table_has_the_papers_number_of_different_networks():
    counts = {key: len({configure(key[0], row).network for row in rows}) for key, rows in TABLES.items()}
    owincanet = {("owincanet", table): rows for table, rows in {2: 2, 3: 6, 4: 4, 5: 11}.items()}
    assert counts == owincanet | {("fsel", 3): 8, ("fsel", 4): 7}


@pytest.mark.parametrize(("model", "row"), ROWS)
def test_a_row_steps_with_every_parameter_in_use(data, model, row):
    config = configure(model, row).updated({"precision": "fp32"})
    network = build(config)
    trainer = Trainer(network, config, Team("cpu"), steps_per_epoch=1)
    (batches,) = Loader(
        Cache(find_sets(data, "train")[0].pairs, 64, config.augmentation.crop, 0),
        config.augmentation,
        2,
        [range(2)],
        0,
        1,
    ).steps(0, 1)
    before = torch.nn.utils.parameters_to_vector(p.contiguous() for p in network.parameters())
    assert trainer.accumulate(batches).isfinite()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []
    trainer.update()
    assert trainer.is_finite()
    assert not torch.equal(
        before, torch.nn.utils.parameters_to_vector(p.contiguous() for p in network.parameters())
    )
