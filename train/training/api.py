"""Training from Python."""

from pathlib import Path
from typing import Any

from owinca_train.errors import UserError
from owinca_train.losses import Loss
from owinca_train.training.merge import merge, typed
from owinca_train.training.recipes import paper
from owinca_train.training.session import carry_out


def train(model: str, /, *, loss: Loss | None = None, **settings: Any) -> Path:
    """Does what `owinca train MODEL` does, and returns the path of the best weights.

    Args:
        model: "fsel", "owincanet", or a name given to `owinca_models.register_model`.
        loss: In place of `owinca_train.losses.structure_loss`, with the same arguments.
        settings: The flags' names as keywords: `data=["CAMO"], batch_size=4, pretrained=False`.

    Raises:
        UserError: A ValueError that names the bad setting or file.
    """
    given = typed(settings, paper(model), with_run=True)
    if loss is not None:
        if not callable(loss) or isinstance(loss, type):
            raise UserError(f"loss must be a function of the outputs and the mask, got {loss!r}")
        given["loss"] = getattr(loss, "__name__", type(loss).__name__)
    return carry_out(merge(model, given), loss)
