"""`owinca share`: a folder that is ready for the Hugging Face Hub. Nothing is uploaded."""

import json
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from owinca_models import load, save
from owinca_models.weights import HUB_FILE
from owinca_train.deploy.card import model_card
from owinca_train.deploy.outputs import refuse_replacing, require_folder, write_text
from owinca_train.errors import UserError
from owinca_train.scoring.weights import WeightsFile

CARD_FILE = "README.md"


def share(weights: str, out: Path, results: Sequence[Path] = ()) -> None:
    source = WeightsFile.of(weights)
    require_folder(out)
    # Not even an earlier card is replaced, for its owner is expected to edit it.
    refuse_replacing([out / HUB_FILE, out / CARD_FILE], [Path(source.path)], lambda _: False, "--out")
    tested = [_read_result(path, source) for path in results]
    model = load(source.path)
    model.training_record = _without_folders(model.training_record)
    card = model_card(model, tested)
    save(model, out / HUB_FILE)
    write_text(out / CARD_FILE, str(card))


def _read_result(path: Path, weights: WeightsFile) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
        digest = result["weights"]["sha256"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is no result that names its weights; write one with `owinca eval --weights ... --json`"
        ) from error
    if digest != weights.sha256:
        raise UserError(f"{path} holds the scores of other weights; run `owinca eval` on {weights.path}")
    return result


def _without_folders(value: Any) -> Any:
    """The trainer records no path, but a user's own code may have."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if isinstance(value, str) and (path := PureWindowsPath(value)).root:  # it reads both kinds of slash
        return path.name
    return value
