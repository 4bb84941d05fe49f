import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from test_eval import in_empty_folder, make_set, only_scores, owinca, scores  # noqa: F401
from torch import nn

from owinca_models import create_model, save
from owinca_train.data.audit import digest
from owinca_train.metrics import KEYS
from owinca_train.provenance import Provenance
from owinca_train.scoring.cost import Cost
from owinca_train.scoring.runs import group_by_settings, read_runs
from owinca_train.scoring.tables import HEADINGS


def tiny(width=16):
    return create_model("owincanet", backbone="test_resnet", size=64, width=width, heads=2).eval()


def make_run(folder, seed, width=16, seen=(), **settings):
    torch.manual_seed(sum(folder.encode()))
    model = tiny(width)
    model.training_record = Provenance().after((), map(digest, seen), (), ()).record()
    save(model, f"{folder}/model.safetensors")
    config = {"model": "owincanet", "seed": seed, "width": width, "epochs": 2, "workers": 1} | settings
    Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder)


def test_seeds_share_a_row_with_the_scores_that_eval_gives(capsys):
    make_set("set/images", "set/GT", "unused")
    odd = "$x_1 & <b>|"
    runs = [
        make_run("a", 0, data=[str(Path("one").absolute())]),
        make_run(odd, 0, width=32, data=[str(Path("50%").absolute())]),
        make_run("b", 1, data=[str(Path("set/../one").absolute())], workers=4, out="b"),
        shutil.copytree("a", "copy"),
    ]
    for _ in range(2):  # the second time over its own results
        assert owinca("compare", *runs, "a", "--data", "set", "--scores", "mae", "--out", "table") == 0
    pair, single = json.loads(Path("table/comparison.json").read_text())["groups"]
    alone = [scores("--weights", run, "--data", "set") for run in "ab"]
    assert [run["sets"]["set"] for run in pair["runs"]] == list(map(only_scores, alone))
    assert [run["weights"] for run in pair["runs"]] == [one["weights"] for one in alone]
    mean, deviation = np.mean(errors := [one["mae"] for one in alone]), np.std(errors, ddof=1)
    assert pair["sets"]["set"]["mae"] == pytest.approx({"mean": mean, "deviation": deviation})
    assert single["sets"]["set"]["mae"]["deviation"] is None
    assert pair["parameters"] == sum(x.numel() for x in tiny().parameters())
    assert 0 < pair["flops"] < single["flops"]
    assert f"{mean:.3f} ± {deviation:.3f}" in capsys.readouterr().out
    head, _, first, second = Path("table/comparison.md").read_text().splitlines()
    assert head == "| Set | First run | width | data | Seeds | Params (M) | GFLOPs | MAE |"
    assert first.startswith("| set | a | 16 | one | 2 |")
    assert second.startswith(r"| set | \$x\_1 \& \<b\>\| | 32 | 50% | 1 |")
    latex = Path("table/comparison.tex").read_text()
    assert r"\$x\_1 \& \textless{}b\textgreater{}\textbar{} & 32 & 50\% &" in latex
    assert rf"{mean:.3f} $\pm$ {deviation:.3f}" in latex


def test_no_run_is_scored_on_an_image_that_any_of_them_saw():
    make_set("set/images", "set/GT", "unused")
    runs = make_run("a", 0), make_run("b", 1, seen=[Path("set/images/a.jpg")])
    assert owinca("compare", *runs, "--data", "set", "--out", "table") == 0
    assert json.loads(Path("table/comparison.json").read_text())["sets"] == {"set": {"images": 2}}


def test_a_comparison_replaces_the_previous_one():
    make_set("set/images", "set/GT", "unused")
    for run in (make_run("a", 0), make_run("b", 1)):
        assert owinca("compare", run, "--data", "set", "--out", "table") == 0
    assert json.loads(Path("table/comparison.json").read_text())["groups"][0]["runs"][0]["seed"] == 1


def test_a_repeated_seed_and_an_unfinished_run_stand_apart():
    runs = [make_run(name, seed) for name, seed in zip("abcd", (0, 0, 1, 2), strict=True)]
    Path("d/scores.json").write_text('{"epochs": [{"epoch": 1}]}')
    groups = group_by_settings(read_runs(runs))
    assert ["".join(run.folder.name for run in group) for group in groups] == ["ac", "b", "d"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--data set", "name the runs"),
        ("a", "--data"),
        ("a set --data set", "set holds no config.json"),
        ("broken --data set", "config.json is damaged"),
        ("a --data set --scores s", "s_measure"),
        ("a --data set --out notes", "choose another --out"),
    ],
)
def test_mistakes_give_a_message(args, message, capsys):
    make_set("set/images", "set/GT", "unused")
    (shutil.copytree(make_run("a", 0), Path("broken")) / "config.json").write_text("[1")
    Path("notes").mkdir()
    Path("notes/comparison.md").write_text("mine")
    assert owinca("compare", *args.split()) == 1
    assert message in capsys.readouterr().err
    assert Path("notes/comparison.md").read_text() == "mine"


def test_attention_is_counted():
    class Attention(nn.Conv2d):
        def forward(self, images):
            tokens = super().forward(images).flatten(2).mT[:, None].contiguous()
            return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)

    model = Attention(3, 8, 1)
    model.config = replace(tiny().config, size=32)
    assert Cost.of(model) == (32, 2 * 1024 * 3 * 8 + 4 * 1024**2 * 8)


def test_every_score_has_a_heading():
    assert tuple(HEADINGS) == KEYS
