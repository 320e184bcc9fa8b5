"""The root metadata: what a store holds, and the digest that identifies it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import xxhash

from fastimg.format.layout import ArraySpec

FORMAT_VERSION = 1
ROOT = "zarr.json"
PIXEL_KINDS = ("image", "mask")
KINDS = (*PIXEL_KINDS, "array", "arrow", "bytes")


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def group_metadata(attributes: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}


@dataclass(frozen=True)
class ColumnSpec:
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

    @property
    def items(self) -> int:
        return (self.index or self.data).rows

    def content(self) -> Any:
        """JSON that stands for the column's values."""
        return [
            self.kind,
            self.classes,
            [(array.dtype, array.shape, array.digest) for array in self.arrays()],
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
        return [own for column in self.columns for own in (column, column.encoded) if own]


@dataclass(frozen=True)
class Manifest:
    splits: tuple[SplitSpec, ...]
    options: dict[str, Any] = field(default_factory=dict)
    decoders: dict[str, str] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        return digest_of(self._body())

    @property
    def stored_bytes(self) -> int:
        return sum(array.stored_bytes for array in self.arrays())

    def arrays(self) -> Iterator[ArraySpec]:
        return (array for split in self.splits for column in split.columns for array in column.arrays())

    def nodes(self) -> dict[str, dict[str, Any]]:
        """The Zarr metadata below the root, by file name. Only other programs read it."""
        groups = [own.path for split in self.splits for own in split.with_originals()]
        nodes = {f"{path}/{ROOT}": group_metadata() for path in (*groups, *(own.path for own in self.splits))}
        return nodes | {f"{array.path}/{ROOT}": array.zarr_metadata() for array in self.arrays()}

    def data_files(self) -> dict[str, int]:
        """The size of every shard and list of checksums, by file name."""
        return {name: size for array in self.arrays() for name, size in array.files().items()}

    def zarr_metadata(self) -> dict[str, Any]:
        return group_metadata({"fastimg": {**self._body(), "digest": self.digest}})

    def _body(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, **asdict(self)}
