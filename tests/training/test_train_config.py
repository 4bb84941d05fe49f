import json
import subprocess
import sys

import pytest
from training_helpers import resolve, script

from owinca_models import FSELConfig, OWinCANetConfig, create_model, save
from owinca_train.errors import UserError
from owinca_train.training import schedules
from owinca_train.training.recipes import PAPERS, PRESETS


def settings(model, line):
    return resolve(model, line.split())[1].settings()


def holds(found, **wanted):
    return {name: found[name] for name in wanted} == wanted


def test_with_data_the_defaults_are_the_papers():
    shared = {"backbone": "pvt_v2_b4", "pretrained": True, "lr": 1e-4, "hflip": True, "precision": "auto"}
    shared |= {"grad_clamp": 0, "rotate": 0, "color_jitter": 0, "uncertainty_weight": 0}
    fsel, owincanet = (settings(model, "--data x") for model in PAPERS)
    assert holds(
        fsel, **shared, size=416, epochs=180, batch_size=40, micro_batch_size=10, vflip=False, mosaic=0
    )
    assert holds(owincanet, **shared, size=512, epochs=40, batch_size=8, vflip=True, crop=0)
    assert fsel["crop"] > 0
    assert owincanet["mosaic"] > 0


def test_the_papers_networks_have_the_models_own_defaults():
    assert [config.network for config in PAPERS.values()] == [FSELConfig(), OWinCANetConfig()]


def test_schedules():
    fsel, owincanet = (config.recipe for config in PAPERS.values())
    rates = [schedules.learning_rate(fsel, step, 10) for step in (0, 599, 600, 1200, 1799)]
    assert rates == pytest.approx([1e-4, 1e-4, 1e-5, 1e-6, 1e-6])
    rates = [schedules.learning_rate(owincanet, step, 10) for step in (9, 200, 399)]
    assert rates == pytest.approx([1e-4, 1e-4 * 0.5**0.9, 1e-4 * 0.025**0.9])
    recipe = resolve("fsel", "--data x --preset authors --schedule cosine --epochs 4".split())[1].recipe  # noqa: SIM905
    assert [schedules.learning_rate(recipe, step, 10) for step in (0, 20, 40)] == pytest.approx(
        [1e-4, 5e-5, 0]
    )
    assert [schedules.uncertainty_weight(recipe, step, 10) for step in (0, 5, 10, 15)] == pytest.approx(
        [0, 1, 0, 1]
    )


def test_a_warmup_rises_to_the_schedule_and_then_leaves_it_alone():
    plain = PAPERS["fsel"].updated({"epochs": 4, "schedule": "cosine"})
    warm = plain.updated({"warmup": 0.1})
    shares = [
        schedules.learning_rate(warm.recipe, step, 10) / schedules.learning_rate(plain.recipe, step, 10)
        for step in range(40)
    ]
    assert shares == pytest.approx([0.25, 0.5, 0.75] + [1] * 37)


@pytest.mark.parametrize("model", PAPERS)
@pytest.mark.parametrize("images", [100, 300, 1000, 3000])
def test_the_quick_preset_keeps_its_length_to_within_half_an_epoch(model, images):
    config = resolve(model, ["--data", "x", "--preset", "quick"])[1]
    recipe = config.in_epochs(images).recipe
    epoch = images / recipe.batch_size
    assert abs(recipe.epochs * epoch - config.recipe.steps) <= epoch / 2
    assert config.in_epochs(10**6).recipe.epochs == 1


@pytest.mark.parametrize("flag", ["--epochs 3", "--epochs=3"])
def test_epochs_override_a_presets_steps(flag):
    assert holds(settings("fsel", f"--data x --preset quick {flag}"), epochs=3, steps=None)


def test_presets_name_only_settings_that_exist():
    for preset in PRESETS.values():
        for model, paper in PAPERS.items():
            assert preset[model].keys() <= paper.settings().keys()


def test_flags_override_a_preset_and_apply_to_the_demo():
    assert holds(settings("fsel", "--data x --preset authors --rotate 0"), grad_clamp=0.5, rotate=0, size=416)
    assert holds(
        settings("fsel", "--epochs 9 --lr 0.5"), epochs=9, lr=0.5, backbone="test_resnet", pretrained=False
    )


def test_a_file_overrides_a_preset_and_says_so_and_flags_override_both(tmp_path):
    (tmp_path / "c.json").write_text('{"lr": 0.5, "warmup": 0.5, "epochs": 7, "etb": false}')
    line = f"--data x --preset finetune --config {tmp_path}/c.json --warmup=0 --no-fsa --no_ssa"
    _, config, notes = resolve("fsel", line.split())
    assert holds(
        config.settings(), lr=0.5, warmup=0, epochs=7, steps=None, batch_size=4, fsa=False, ssa=False
    )
    assert notes == ["The saved settings override --preset finetune in --lr"]


def test_a_flag_wins_even_if_it_names_the_papers_value():
    assert holds(settings("fsel", "--data x --preset quick --size 416 --lr 1e-4"), size=416, lr=1e-4)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("start") / "model.safetensors"
    save(create_model("fsel", "test_resnet", size=64, width=16, heads=2), path)
    return path


def test_a_bare_init_fine_tunes(weights, tmp_path):
    line = f"--data x --init {weights}"
    assert holds(settings("fsel", line), **PRESETS["finetune"]["fsel"], width=16)
    assert holds(settings("fsel", f"{line} --epochs 2 --lr 0.5"), steps=None, lr=0.5, backbone_lr_scale=0.01)
    (tmp_path / "config.json").write_text("{}")
    for more in ("--preset paper", f"--config {tmp_path}/config.json"):
        assert resolve("fsel", f"{line} {more}".split()).config.recipe == PAPERS["fsel"].recipe


@pytest.mark.parametrize(
    ("line", "frozen", "drop_path"),
    [
        ("", 9, 0.1),
        ("--backbone test_vit", 9, 0.1),
        ("--backbone resnet18", 0, 0),
        ("--backbone resnet18 --frozen-blocks 2", 2, 0),
        ("--no-pretrained", 0, 0),
        ("--init {}", 0, 0),
    ],
)
def test_a_preset_freezes_only_its_own_pretrained_backbone(weights, monkeypatch, line, frozen, drop_path):
    preset = {"backbone": "test_vit.r160_in1k", "frozen_blocks": 9, "drop_path": 0.1, "lr": 0.5}
    monkeypatch.setitem(PRESETS["quick"], "fsel", preset)
    found = settings("fsel", f"--data x --preset quick {line.format(weights)}")
    assert holds(found, frozen_blocks=frozen, drop_path=drop_path, lr=0.5)


def test_a_preset_adds_nothing_to_a_run_that_is_older_than_its_settings(tmp_path):
    older = {"backbone": "convnext_tiny.fb_in22k", "data": ["x"], "epochs": 5}
    (tmp_path / "config.json").write_text(json.dumps(older))
    found = settings("fsel", f"--data x --preset quick --resume --out {tmp_path}")
    assert holds(found, ema=0, weight_decay=0, frozen_blocks=0, epochs=5, steps=None)


def test_accelerate_launch_sets_the_precision_unless_a_flag_does(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert settings("fsel", "--data x")["precision"] == "bf16"
    assert settings("fsel", "--data x --precision fp32")["precision"] == "fp32"


@pytest.mark.parametrize(
    ("model", "args"),
    [
        ("fsel", ["--data", "a b", "é", "--no-etb", "--preset", "authors", "--micro-batch-size", "None"]),
        ("owincanet", ["--images", "a", "--masks", "b", "--guidance", "--alpha", "-0.5", "--lr", "1e-05"]),
        ("fsel", ["--size", "320", "480", "--best-by", "mae", "--mean", "0.5", "0.5", "0.5"]),
        ("owincanet", ["--guidance", "4", "3", "3", "2", "--backbone-weights", "w.pth"]),
    ],
)
def test_a_configuration_survives_its_file(tmp_path, model, args):
    wanted = resolve(model, args)[1].settings()
    (tmp_path / "c.json").write_text(json.dumps(wanted))
    assert settings(model, f"--config {tmp_path}/c.json") == wanted
    assert settings(model, f"--config {tmp_path}/c.json --seed 5") == wanted | {"seed": 5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs = 3", "is not a run's config"),
        ("[1]", "is not a run's config"),
        ('{"epoch": 3}', "do not exist: epoch"),
        ('{"epochs": "many"}', "(?s)epochs must be a whole number.*comes from"),
        ('{"model": "owincanet"}', "for owincanet, not fsel"),
        ('{"format_version": 2}', "later release"),
    ],
)
def test_bad_configuration_files(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(UserError, match=message):
        settings("fsel", f"--config {tmp_path}/c.json")


@pytest.mark.parametrize(
    "line",
    [
        *(
            "--size 100",
            "--size 64 100",
            "--size 64000",
            "--epochs 0",
            "--batch-size 0",
            "--lr nan",
            "--lr 0",
            "--seed -1",
        ),
        *("--val-fraction 1", "--mosaic 2", "--workers 0", "--images a", "--data", "--mask-void 3"),
        *("--mask-object red", "--photo-range 0", "--accept-changed-data"),
        *("--steps 0", "--steps 5 --epochs 2", "--warmup 2", "--backbone-lr-scale -1", "--preset quick"),
        "--preset best",
        *("--resume --overwrite", "--backbone-weights a --init b --config full.json"),
    ],
)
def test_bad_flags_are_named(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "full.json").write_text(json.dumps(PAPERS["fsel"].settings()))
    with pytest.raises(UserError, match=line.split()[0]):
        settings("fsel", line)


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", script("fsel")[1], "--help"]
    result = subprocess.run(command, capture_output=True, check=True)
    assert b"--micro-batch-size" in result.stdout
    assert b" tyro" in result.stderr
    assert not {"torch", "numpy", "cv2"} & set(result.stderr.decode().split())
