"""What a weights file records of its data: the images, for scoring, and the sets, for their licences."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

KEPT_BYTES = 8  # of each image file's SHA-256


class Provenance(NamedTuple):
    images: frozenset[str] = frozenset()
    mask_object: tuple[str, ...] = ()
    mask_void: tuple[str, ...] = ()
    data: frozenset[str] = frozenset()  # the sets' names

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Provenance":
        images, objects, voids, data = (tuple(record.get(name, ())) for name in cls._fields)
        return cls(frozenset(images), objects, voids, frozenset(data))

    def has_seen(self, digest: bytes) -> bool:
        return digest[:KEPT_BYTES].hex() in self.images

    def after(
        self, names: Iterable[str], digests: Iterable[bytes], objects: Sequence[str], voids: Sequence[str]
    ) -> "Provenance":
        """Once trained on these sets and images too."""
        images = self.images | {digest[:KEPT_BYTES].hex() for digest in digests}
        return Provenance(images, tuple(objects), tuple(voids), self.data | set(map(_fit_to_share, names)))

    def record(self) -> dict[str, list[str]]:
        return {name: sorted(values) for name, values in self._asdict().items()}


def _fit_to_share(name: str) -> str:
    """A set is named after its folder, and a home folder is named after its owner."""
    name = name.partition("/")[0]
    if name in ("", ".", PurePath(os.path.expanduser("~")).name):
        return "unnamed"
    return os.fsencode(name).decode(errors="replace")
