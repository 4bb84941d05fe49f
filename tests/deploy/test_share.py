import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny import owinca, photo, write

from owinca_models import load, save
from owinca_train.data.audit import digest

ODD = "<script>x</script> [a](b) | {{ 7 * 7 }}\n# *c*"


@pytest.fixture(autouse=True)
def with_test_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(2):
        write(Path(f"moths/images/{seed}.png"), photo(seed=seed))
        write(Path(f"moths/masks/{seed}.png"), (photo(seed=seed)[..., 0] > 128).astype("uint8") * 255)


def test_the_card_tells_what_is_recorded_as_text_and_without_paths(weights, tmp_path):
    model = load(weights)
    model.training_record = {
        "images": [digest(Path("moths/images/0.png"))[:8].hex()],
        "data": ["CAMO", ODD],
        "recipe": {"lr": 0.004, "init": str(tmp_path / "start.pth"), ODD: ODD},
        "epoch": 7,
        "scores": {"s_measure": 0.8123, "images": 50},
    }
    save(model, "run/model.safetensors")
    sets = ("--images", "moths/images", "--gt", "moths/masks")
    assert owinca("eval", "--weights", "run", *sets, "--flip", "--json", "test.json") == 0
    assert owinca("share", "run", "--out", "hub", "--results", "test.json") == 0
    torch.testing.assert_close(load("hub").state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in Path("hub").iterdir())
    card = ModelCard.load("hub/README.md")
    assert (card.data.pipeline_tag, card.data.license) == ("image-segmentation", None)
    for fact in (
        *("OWinCANet on test", "64 × 64", "Data: CAMO", "| lr | 0.004 |", "after epoch 7"),
        *("validation scores, not test", "| Validation | 50 | 0.812 |", "mirrored", "trained on 1 of"),
        f"| moths | 2 | {json.loads(Path('test.json').read_text())['mae']:.3f} |",
        *("carry over", "timm gives as apache-2.0"),
    ):
        assert fact in card.text
    page = MarkdownIt().enable("table").render(card.text)
    assert page.count("&lt;script&gt;x&lt;/script&gt; [a](b) | {{ 7 * 7 }}?# *c*") == 3


def test_weights_with_no_record_get_a_card_that_says_so(weights):
    assert owinca("share", weights, "--out", "hub") == 0
    text = Path("hub/README.md").read_text()
    assert all(
        gap in text for gap in ("no validation scores", "not record the names", "not record their recipe")
    )
    assert "None" not in text


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("run --out run", "replace these inputs"),
        ("run --out notes", "replace these files"),
        ("run --out other.json", "is a file"),
        ("run --out hub --results other.json", "other weights"),
        ("run --out hub --results notes/README.md", "no result"),
        ("absent --out hub", "no weights file"),
    ],
)
def test_mistakes_give_a_message_and_change_nothing(args, message, weights, capsys):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    shutil.copytree(weights.parent, "run")
    Path("notes").mkdir()
    Path("notes/README.md").write_text("mine")
    Path("other.json").write_text('{"weights": {"sha256": "00"}}')
    before = contents()
    assert owinca("share", *args.split()) == 1
    assert message in capsys.readouterr().err
    assert contents() == before
