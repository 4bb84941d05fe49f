"""What the names of folders and files say about their contents."""

import re
import unicodedata
from pathlib import Path
from typing import Literal

Split = Literal["train", "val", "test"]
Role = Split | Literal["aside"]  # kept from training, for a purpose that the name does not give
Kind = Literal["images", "masks", "labels"]  # labels are masks only where nothing is called a mask

ROLES: dict[Role, str] = {
    "train": "tr|trn|train|training|trainval",
    "val": "vd|val|valid|validate|validation",
    "test": "te|ts|tst|test|tests|testing",
    "aside": "holdout|heldout|eval|evaluation|dev|unseen",
}
KINDS: dict[Kind, str] = {
    "masks": "masks?|gts?|groundtruths?",
    "labels": "labels?|annotations?|anns?|segmentations?|segs?|segmentationclass",
    "images": "images?|imgs?|ims?|photos?|jpegimages",
}
FILLERS = "datasets?|data|sets?|splits?|folds?|binary|object|originals?|rgb"
KNOWN_WORD = "|".join([*ROLES.values(), *KINDS.values(), FILLERS])
TWO_WORDS = re.compile(r"\b(ground|hold|held|jpeg|segmentation) (truths?|out|images|class)\b")

MASK_MARK = (
    "masks?|gt|ground[-_ ]?truth|labels?|lab|seg|segmentation|anno?|annotation|matte|alpha|bin|binary_mask"
)
PHOTO_MARK = "image|img|im|rgb|sat|photo"
PREDICTION_MARK = "pred|prediction"


def words(name: str) -> list[str]:
    """In lower case. DIS-TE1, testA, imagesTr and TESTDATASET each have two."""
    found = []
    for run in re.findall(r"[^\W\d_]+|\d+", name):
        parts = _known_words(run.lower())
        humps = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", run).lower().split()
        found += parts or [word for hump in humps for word in _known_words(hump) or [hump]]
    return TWO_WORDS.sub(r"\1\2", " ".join(found)).split()


def _known_words(text: str) -> list[str]:
    """The known words that make up the whole text. Two letters may be chance, as in "anns" + "te"."""
    if re.fullmatch(KNOWN_WORD, text):
        return [text]
    for cut in range(len(text) - 2, 2, -1):
        if re.fullmatch(KNOWN_WORD, text[:cut]) and (rest := _known_words(text[cut:])):
            return [text[:cut], *rest]
    return [text[:-1], text[-1]] if re.fullmatch("(train|test)[a-d]", text) else []


def role_of(name: str) -> Role | None:
    parts = words(name)
    found = {role for role, pattern in ROLES.items() for word in parts if re.fullmatch(pattern, word)}
    if found == {"train", "val"}:
        return "train"
    if "train" in found and (len(found) > 1 or {"no", "non", "not"} & set(parts)):
        return "aside"
    return next((role for role in ("test", "val", "train", "aside") if role in found), None)


def kind_of(name: str) -> tuple[Kind | None, tuple[str, ...]]:
    """What a folder holds, and the rest of its name, which an image folder shares with its mask folder."""
    parts = words(name)
    kinds = (kind for kind, pattern in KINDS.items() for word in parts if re.fullmatch(pattern, word))
    own = (word for word in parts if not re.fullmatch("|".join([*KINDS.values(), FILLERS]), word))
    return next(kinds, None), tuple(own)


def is_generic(name: str) -> bool:
    """Whether the name says no more than "masks" or "test"."""
    return all(re.fullmatch(KNOWN_WORD, word) for word in words(name)) and bool(
        role_of(name) or kind_of(name)[0]
    )


def stem_of(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem)  # macOS decomposes accents


def unmarked(stem: str, marks: str) -> str:
    """x, for x_mask or mask_x."""
    match = re.fullmatch(rf"(.+?)[-_. ](?:{marks})|(?:{marks})[-_. ](.+)", stem, re.IGNORECASE | re.DOTALL)
    return match[1] or match[2] if match else stem
