"""A model card for the Hugging Face Hub. It says only what the weights and their results record."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import timm
from huggingface_hub import ModelCard, ModelCardData

from owinca_models import Detector
from owinca_train.scoring.cost import Cost
from owinca_train.scoring.tables import HEADINGS, markdown, markdown_text

USE = """Install owinca-kernels. In place of `OWNER/NAME`, write the name of this repository.

```sh
owinca predict hf-hub:OWNER/NAME photos --out masks --cutout
```

```python
from owinca_train import Predictor

mask = Predictor("hf-hub:OWNER/NAME")("photo.jpg")  # the object's probability, as uint8 [H, W]
```

`owinca_models.load` takes the same name, or a copy of this folder, and gives the PyTorch model."""


def model_card(model: Detector, results: Sequence[Mapping[str, Any]]) -> ModelCard:
    """`results` are from `owinca eval`. No licence is declared, since that is for the owner to choose."""
    data = ModelCardData(
        library_name="owinca-kernels",
        pipeline_tag="image-segmentation",
        tags=["camouflaged-object-detection", "binary-segmentation", "pytorch"],
    )
    record = model.training_record
    paragraphs = [
        f"# {markdown_text(type(model).__name__)} on {markdown_text(model.config.backbone)}",
        "This model marks the object in a photo with a mask. It is built for camouflaged objects.",
        _facts(model),
        *("## Use", USE, *_own_code(model)),
        *("## Scores", *_scores(record, results)),
        *("## Training", *_training(record)),
        *("## Network options", _settings(asdict(model.config))),
        *("## Licences", *_licences(model)),
    ]
    body = "\n\n".join(paragraph.strip() for paragraph in paragraphs)
    return ModelCard(f"---\n{data.to_yaml()}\n---\n\n{body}\n")


def _facts(model: Detector) -> str:
    cost, (height, width) = Cost.of(model), np.broadcast_to(model.config.size, 2)
    headings = ["Model", "Backbone", "Input (height × width)", "Parameters", "GFLOPs for one image"]
    amounts = f"{height} × {width}", f"{cost.parameters / 1e6:.2f} M", f"{cost.flops / 1e9:.2f}"
    return markdown([headings, [model.name, model.config.backbone, *amounts]], labels=2)


def _own_code(model: Detector) -> Iterator[str]:
    if not type(model).__module__.startswith("owinca_models."):
        yield "This model is not part of owinca-kernels. First import the code that registers it."


def _settings(settings: Mapping[str, Any]) -> str:
    return markdown(
        [["Setting", "Value"], *([name, str(value)] for name, value in settings.items())], labels=2
    )


def _score_table(sets: Mapping[str, Mapping[str, float]]) -> str:
    keys = [key for key in HEADINGS if all(key in scores for scores in sets.values())]
    rows = [
        [name, str(scores.get("images", "")), *(f"{scores[key]:.3f}" for key in keys)]
        for name, scores in sets.items()
    ]
    return markdown([["Set", "Images", *(HEADINGS[key] for key in keys)], *rows])


def _scores(record: Mapping[str, Any], results: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if record.get("scores"):
        yield "These are validation scores, not test scores. The same images may have chosen the epoch."
        yield _score_table({"Validation": record["scores"]})
    else:
        yield "The weights record no validation scores."
    for result in results:
        mirrored = ", averaged with the mirrored image" if result["flip"] else ""
        yield f"Test results, from `owinca eval` in {markdown_text(result['precision'])}{mirrored}:"
        yield _score_table(result["sets"])
        for name, count in result.get("trained_on", {}).items():
            yield f"It was trained on {count} of the images of {markdown_text(name)}, which is no fair test."
    if record.get("scores") or results:
        yield (
            "Lower is better for MAE, and higher for the rest. S is the structure measure, E the enhanced"
            " alignment, wF the weighted F-measure, BIoU the Boundary IoU and MSIoU the multiscale IoU."
        )


def _training(record: Mapping[str, Any]) -> Iterator[str]:
    names = ", ".join(map(markdown_text, record.get("data") or ()))
    yield f"Data: {names}." if names else "The weights do not record the names of their data sets."
    if images := record.get("images"):
        yield (
            f"The file holds a short hash of each of its {len(images)} training images, so that `owinca eval`"
            " can leave them out. Whoever has an image's file can tell whether it was one of them."
        )
    if epoch := record.get("epoch"):
        yield f"These are the weights after epoch {epoch}."
    yield _settings(record["recipe"]) if record.get("recipe") else "The weights do not record their recipe."


def _licences(model: Detector) -> Iterator[str]:
    pretrained = timm.models.get_pretrained_cfg(model.config.backbone)
    licence = pretrained and pretrained.license
    yield "The licences of the backbone, the data sets and any starting weights carry over to this model."
    yield (
        "- **Backbone:** training starts by default from its pretrained weights, whose licence "
        + (
            f"timm gives as {markdown_text(licence)}."
            if licence
            else "timm does not state; ask their source."
        )
        + "\n- **Data:** check the terms of each set. Many, such as CAMO, allow only non-commercial use."
        + "\n- **Code:** the MIT licence of owinca-kernels covers its code, and not these weights."
    )
