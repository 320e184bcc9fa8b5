"""Which of a store's columns holds the images, and which the labels."""

import re
from typing import Protocol

from fastimg.errors import UsageError
from fastimg.format.manifest import PIXEL_KINDS
from fastimg.store.columns.base import Column
from fastimg.system.units import listing

_IMAGE_NAMES = ("image", "img")
LABEL_NAMES = ("label", "labels", "cls", "class", "target", "fine_label", "category", "class_id", "y")


class _Store(Protocol):
    """A `BaseStore`, which can't be imported here because it imports this file."""

    path: str

    @property
    def columns(self) -> list[str]: ...

    def __getitem__(self, name: str, /) -> Column: ...


def choose(candidates: list[str], preferred: tuple[str, ...], what: str, remedy: str) -> str | None:
    """The only candidate, or the only one with a preferred name; None if there are no candidates."""
    best = [name for name in candidates if name.lower() in preferred] or candidates
    if len(best) > 1:
        raise UsageError(f"several columns have {what}: {listing(candidates, 50)}. Choose one with {remedy}")
    return best[0] if best else None


def image_column(store: _Store, remedy: str = "image=") -> str:
    for kind in PIXEL_KINDS:
        names = [name for name in store.columns if store[name].spec.kind == kind]
        if (name := choose(names, _IMAGE_NAMES, "images", remedy)) is not None:
            return name
    raise UsageError(f"{store.path} has no image column; its columns are {listing(store.columns, 50)}")


def target_column(store: _Store, image: str) -> str | None:
    """The column that holds labels, going by class names, then masks and the usual names."""
    specs = [store[name].spec for name in store.columns if name != image]
    candidates = [
        spec.name
        for spec in specs
        if spec.classes is not None or spec.kind == "mask" or spec.name.lower() in LABEL_NAMES
    ] or [spec.name for spec in specs if re.search("label|class", spec.name.lower())]
    if not candidates and len(specs) == 1 and specs[0].kind == "array" and not specs[0].item_shape:
        (only,) = specs
        if only.dtype.startswith(("int", "uint")) and not re.search(
            "id|index|row|column_", only.name.lower()
        ):
            return only.name
    return choose(candidates, LABEL_NAMES[:2], "labels", "target=")
