"""The flags of `owinca predict`, `visualize`, `export` and `share`, which parse without torch."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from owinca_train.allocator import keep_freed_memory
from owinca_train.errors import UserError, advising_on_memory, say

if TYPE_CHECKING:
    from owinca_train.predictor import Predictor

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class Inference:
    """How the model runs."""

    device: str = "auto"
    """cpu, cuda, cuda:1, mps...; auto takes a GPU if there is one."""
    precision: Precision = "fp32"
    """bf16 and fp16 use autocast."""
    flip: bool = False
    """Average with the prediction for the mirrored image, at twice the cost."""
    batch_size: int | None = None
    """Images in a forward pass: by default 8 on a GPU and 2 on a CPU."""
    graphs: bool = True
    """On a GPU, replay the model as a CUDA graph."""
    photo_range: float | None = None
    """The value of white in photos of more than 8 bits, such as 4095. Needed where it is not evident."""

    def predictor(self, weights: str) -> "Predictor":
        from owinca_train.predictor import Predictor
        from owinca_train.tuning import should_autotune

        keep_freed_memory()
        predictor = Predictor(weights, **vars(self))
        if should_autotune(predictor.device):  # here, since the command's own progress bar follows
            say(predictor.autotune(predictor.batch_size).format_summary())
        return predictor


@dataclass(frozen=True)
class Predict:
    """Writes a grey mask for each image, at the image's own size, and a mask video for each video."""

    weights: Positional[str]
    """A model.safetensors, an FSEL authors' .pth, or hf-hub:OWNER/NAME."""
    inputs: Positional[tuple[Path, ...]]
    """Images, videos, or folders of them. Subfolders are kept."""
    out: Path
    """The folder for the results: OUT/<stem>.png, or OUT/<stem>.mp4."""
    binary: bool = False
    """Also write <stem>_binary, the object in white on black, with an outline fitted to the photo's edges."""
    overlay: bool = False
    """Also write <stem>_overlay, the photo with the object tinted and outlined."""
    cutout: bool = False
    """Also write <stem>_cutout, the object on a transparent background."""
    threshold: float = 0.5
    """For --binary, --overlay and --cutout: the probability at which the outline starts out."""
    lossless: bool = False
    """Write videos as <stem>.mkv in FFV1, which keeps every value, odd sizes and a cut-out's alpha."""
    overwrite: bool = False
    """Replace files in OUT that this command did not write. Inputs are never replaced."""
    inference: Inference = Inference()

    @advising_on_memory("lower --batch-size, or scale the largest inputs down")
    def run(self) -> int:
        from owinca_train.deploy.planning import plan
        from owinca_train.deploy.predict import predict

        if not self.inputs:
            raise UserError("name the images, videos or folders after the weights")
        if not 0 < self.threshold < 1:
            raise UserError(f"--threshold must lie between 0 and 1, got {self.threshold}")
        kinds = ["mask", *(kind for kind in ("binary", "overlay", "cutout") if getattr(self, kind))]
        work = plan(
            self.inputs,
            Path(self.weights),
            self.out,
            kinds,
            self.overwrite,
            ".mkv" if self.lossless else ".mp4",
        )
        predict(self.inference.predictor(self.weights), work, self.threshold)
        return 0


@dataclass(frozen=True)
class Visualize:
    """Draws the papers' pictures for one image: OWinCANet's features and attention, or FSEL's stages."""

    weights: Positional[str]
    """A model.safetensors, an FSEL authors' .pth, or hf-hub:OWNER/NAME."""
    image: Positional[Path]
    """The photo."""
    out: Path
    """The folder for OUT/<stem>_features.png and _attention.png, or _stages.png."""
    at: tuple[int, int] | None = None
    """The photo's pixel, x then y, whose attention window is drawn. By default, the object's strongest."""
    photo_range: float | None = None
    """The value of white in a photo of more than 8 bits, such as 4095."""

    def run(self) -> None:
        from owinca_train.deploy.pictures import visualize

        for path in visualize(self.weights, self.image, self.out, self.at, self.photo_range):
            print(f"wrote {path}")


@dataclass(frozen=True)
class Export:
    """Writes ONNX with a dynamic batch and standard, real operators, and checks it in ONNX Runtime."""

    weights: Positional[str]
    """A model.safetensors, an FSEL authors' .pth, or hf-hub:OWNER/NAME."""
    out: Path
    """The .onnx file."""

    def run(self) -> None:
        if self.out.suffix.lower() != ".onnx" or self.out.is_dir():
            raise UserError(f"--out must name a file that ends in .onnx, got {self.out}")
        try:
            from owinca_train.deploy.export import export_onnx, is_onnx
        except ModuleNotFoundError as error:
            message = f"export needs {error.name}: pip install 'owinca-kernels[export]'"
            if sys.version_info >= (3, 15):
                message += ". If pip finds no onnxruntime for this Python, export with Python 3.14"
            raise UserError(message) from error
        from owinca_models import load
        from owinca_train.deploy.outputs import refuse_replacing

        refuse_replacing([self.out], [Path(self.weights)], is_onnx, "--out")
        difference = export_onnx(load(self.weights), self.out)
        print(
            f"wrote {self.out}; in ONNX Runtime its logits are within {difference:.1e} of PyTorch's, relative"
        )


@dataclass(frozen=True)
class Share:
    """Writes a folder for the Hugging Face Hub, with the weights and a model card. It uploads nothing."""

    weights: Positional[str]
    """A model.safetensors, an FSEL authors' .pth, or hf-hub:OWNER/NAME."""
    out: Path
    """The folder for model.safetensors and README.md, neither of which may be there yet."""
    results: tuple[Path, ...] = ()
    """JSON files that `owinca eval` wrote for these weights. Their scores go on the card."""

    def run(self) -> None:
        from owinca_train.deploy.share import share

        share(self.weights, self.out, self.results)
        print(f"wrote {self.out}; read its README.md, and add a licence that the backbone and data allow")
        print(f"to publish it: hf upload OWNER/NAME {shlex.quote(str(self.out))} .")
