"""The manifest: the metadata in a store's root `zarr.json`, its digest, and the names of its splits and folders."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, astuple, dataclass, field
from functools import cached_property
from typing import Any

import xxhash

from fastimg.format.columns import ObjectsSpec
from fastimg.format.layout import ArraySpec

FORMAT_VERSION = 2
"""The newest version. A store is written in the oldest version that can hold it."""
ROOT = "zarr.json"
PIXEL_KINDS = ("image", "mask")
KINDS = (*PIXEL_KINDS, "array", "arrow", "bytes")
FILE_FORMS = ("original", "jpeg")
# Left out of the JSON where they are None, so that a store that needs none of them stays format 1.
_FORMAT_2_KEYS = ("decoding", "objects", "palette")


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def _group_metadata(attributes: dict[str, object] | None = None) -> dict[str, object]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}


@dataclass(frozen=True)
class Decoding:
    """What it takes to get pixels from a column whose items are image files."""

    pixels: str
    """One of `FILE_FORMS`: where the files came from."""
    dtype: str
    mode: str | None
    max_pixels: int
    """The pixels in the largest image. No file can make a reader allocate more."""
    total_pixels: int


@dataclass(frozen=True)
class ColumnSpec:
    """Its `role` says what the values mean, and its `encoding` how they lie in the arrays."""

    name: str
    kind: str
    path: str
    data: ArraySpec
    item_shape: tuple[int | None, ...]
    index: ArraySpec | None = None
    """Offset and shape of each item, where `data` holds items back to back."""
    starts: ArraySpec | None = None
    """First item of each row for lists of images; first row of each batch for Arrow."""
    classes: tuple[str, ...] | None = None
    feature: Any = None
    """The column's Hugging Face feature, kept for export."""
    encoded: "ColumnSpec | None" = None
    """The original files, where `keep_encoded` kept them."""
    decoding: Decoding | None = None
    objects: ObjectsSpec | None = None
    palette: tuple[int, ...] | None = None
    """A mask's colours: red, green and blue for each value in turn."""

    @property
    def role(self) -> str:
        return self.kind if self.is_pixels else "objects" if self.objects else "value"

    @property
    def is_pixels(self) -> bool:
        return self.kind in PIXEL_KINDS

    @property
    def encoding(self) -> str:
        if self.kind == "arrow":
            return "arrow"
        return "files" if self.decoding else "packed" if self.index else "dense"

    @property
    def dtype(self) -> str:
        """The dtype that readers get. For image files, that is the pixels' and not that of `data`."""
        return (self.decoding or self.data).dtype

    @property
    def version(self) -> int:
        """The oldest format that can hold it."""
        has_new_keys = any(getattr(self, key) is not None for key in _FORMAT_2_KEYS)
        return 2 if has_new_keys or (self.is_pixels and self.channels > 4) else 1

    @property
    def items(self) -> int:
        return (self.index or self.data).rows

    @property
    def channels(self) -> int:
        """Only for images and masks."""
        return (*self.item_shape, 1)[2] or 1

    def content(self) -> list[object]:
        """JSON that identifies the column's values. Saved loader states hold its hash, so it must not change."""
        return [
            self.kind,
            self.classes,
            [(array.dtype, array.shape, array.digest) for array in self.arrays()],
            *([astuple(self.decoding), self.item_shape] if self.decoding else []),
            *filter(None, [self.objects and astuple(self.objects), self.palette]),
        ]

    def arrays(self) -> Iterator[ArraySpec]:
        yield from (array for array in (self.data, self.index, self.starts) if array)
        if self.encoded:
            yield from self.encoded.arrays()


@dataclass(frozen=True)
class SplitSpec:
    name: str
    path: str
    rows: int
    columns: tuple[ColumnSpec, ...]

    def with_originals(self) -> list[ColumnSpec]:
        return [spec for column in self.columns for spec in (column, column.encoded) if spec]


@dataclass(frozen=True)
class Manifest:
    splits: tuple[SplitSpec, ...]
    options: dict[str, Any] = field(default_factory=dict)
    """A store of an earlier version may lack some options, which then have their defaults."""
    decoders: dict[str, str] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        return digest_of(self._body())

    @property
    def version(self) -> int:
        return max((column.version for split in self.splits for column in split.columns), default=1)

    @property
    def stored_bytes(self) -> int:
        return sum(array.stored_bytes for array in self.arrays())

    def arrays(self) -> Iterator[ArraySpec]:
        return (array for split in self.splits for column in split.columns for array in column.arrays())

    def nodes(self) -> dict[str, dict[str, object]]:
        """The Zarr metadata below the root, by file name. Only other programs read it."""
        groups = [column.path for split in self.splits for column in split.with_originals()]
        nodes = {
            f"{path}/{ROOT}": _group_metadata() for path in (*groups, *(split.path for split in self.splits))
        }
        return nodes | {f"{array.path}/{ROOT}": array.zarr_metadata() for array in self.arrays()}

    def data_files(self) -> dict[str, int]:
        """The size of every shard and list of checksums, by file name."""
        return {name: size for array in self.arrays() for name, size in array.files().items()}

    def zarr_metadata(self) -> dict[str, object]:
        return _group_metadata({"fastimg": {**self._body(), "digest": self.digest}})

    def _body(self) -> dict[str, object]:
        return {"format": self.version, **asdict(self, dict_factory=_without_unused_keys)}


def _without_unused_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    return {key: value for key, value in pairs if value is not None or key not in _FORMAT_2_KEYS}


# ---- Names of splits, and safe folder names for splits and columns ----

SPLIT_SYNONYMS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_UNSAFE = re.compile(r"[^A-Za-z0-9_.\-]")
_RESERVED = re.compile(r"(zarr\.json|(con|prn|aux|nul|com\d|lpt\d)(\..*)?|__.*|\..*|.*\.|)", re.IGNORECASE)
_SEGMENT = r"[A-Za-z0-9_\-][A-Za-z0-9_.\-]*"
_PATH = re.compile(rf"{_SEGMENT}(/{_SEGMENT})*")


def is_safe_path(path: str) -> bool:
    return _PATH.fullmatch(path) is not None


class FolderNames:
    """Hands out names that are valid in Zarr and on every filesystem, and differ in more than case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.lower() for name in taken}

    def claim(self, wanted: str) -> str:
        stem = _UNSAFE.sub("_", wanted)[:100]
        if _RESERVED.fullmatch(stem):
            stem = f"x{stem}x"
        name, number = stem, 1
        while name.lower() in self._taken:
            number += 1
            name = f"{stem}-{number}"
        self._taken.add(name.lower())
        return name


def match_split(wanted: str, names: Iterable[str]) -> str | None:
    """The split that `wanted` means: "val", "valid" and "validation" find each other."""
    names = list(names)
    if wanted in names:
        return wanted
    alike = [name for name in names if SPLIT_SYNONYMS.get(name, name) == SPLIT_SYNONYMS.get(wanted)]
    return alike[0] if len(alike) == 1 else None
