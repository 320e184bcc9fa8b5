"""The store that is appended to, and whether new rows fit it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastimg.conversion.forms import Form
from fastimg.conversion.items import PART, SHAPE, Items
from fastimg.conversion.parts import PIXELS, Summary
from fastimg.errors import SourceError, StoreError, UsageError
from fastimg.format.folder import Folder
from fastimg.format.layout import DTYPES
from fastimg.format.manifest import PIXEL_KINDS, ROOT, ColumnSpec, Manifest, SplitSpec
from fastimg.format.names import match_split
from fastimg.format.writer import Head
from fastimg.options import Options
from fastimg.sources.combining import relabelled, with_split_names
from fastimg.sources.rows import Field, Source
from fastimg.store.arrow_column import ArrowColumn
from fastimg.store.columns import describe
from fastimg.store.files import LocalFiles, read_manifest
from fastimg.units import listing

_KIND_WORDS = {"image": "images", "images": "lists of images", "array": "arrays", "value": "plain values"}


@dataclass
class Base:
    """With no splits, it stands for a conversion that starts from nothing."""

    folder: Folder = field(default_factory=lambda: Folder(""))
    manifest: Manifest = field(default_factory=lambda: Manifest(()))
    other_files: list[str] = field(default_factory=list)
    """What somebody has put into the store's folder, such as a licence."""

    def __post_init__(self) -> None:
        self.splits: dict[str, SplitSpec] = {split.name: split for split in self.manifest.splits}

    @classmethod
    def at(cls, path: str) -> "Base":
        folder, manifest = Folder(path), read_manifest(path)
        sizes, own = folder.sizes(), manifest.data_files()
        for name, size in own.items():
            if sizes.get(name) != size:
                raise StoreError(
                    f"{folder.path(name)} is missing or has the wrong size, so nothing was appended. "
                    "`fastimg verify` names the rows."
                )
        return cls(folder, manifest, sorted(sizes.keys() - {ROOT, *own, *manifest.nodes()}))

    def rows(self, split: str) -> int:
        return self.splits[split].rows if split in self.splits else 0

    def column(self, split: str, name: str) -> ColumnSpec | None:
        """The column that new rows go on from. An empty split has settled nothing, and is written afresh."""
        columns = self.splits[split].columns if self.rows(split) else ()
        return next((column for column in columns if column.name == name), None)

    def columns(self, name: str) -> list[ColumnSpec]:
        return [column for split in self.splits if (column := self.column(split, name))]

    def heads(self, column: ColumnSpec | None) -> dict[str, Head]:
        return {array.path: Head(self.folder, array) for array in (column.arrays() if column else ())}

    def items(self, name: str) -> list[Items]:
        """Stand-ins for the stored images, which count when a column's form is settled."""
        return [
            Items(
                PIXELS, 0, np.array([[0, 0, own.items, DTYPES.index(own.data.dtype), 1, 1, _channels(own)]])
            )
            for own in self.columns(name)
        ]

    def inherited(self, manifest: Manifest) -> list[str]:
        """The files that the new store takes over as they are."""
        names, before = list(self.other_files), set(self.manifest.arrays())
        continued = Manifest(tuple(split for split in self.splits.values() if split.rows))
        heads = {array.path: array for array in continued.arrays()}
        for array in manifest.arrays():
            if array in before:
                names += array.files()
            elif (head := heads.get(array.path)) and head.grid == array.grid:
                names += map(array.shard_name, range(head.rows // head.shard_rows))
        return names

    def decoders_with(self, versions: dict[str, str]) -> dict[str, str]:
        """Every version that has decoded some of the rows."""
        decoders = dict(self.manifest.decoders)
        for name, version in versions.items():
            earlier = str(decoders.get(name, version)).split(", ")
            decoders[name] = ", ".join(dict.fromkeys([*earlier, version]))
        return decoders

    def misfit(self, column: str, cause: str) -> SourceError:
        return SourceError(f"can't append to {self.folder.root}: its column {column!r} {cause}")

    def fit_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """New images are treated as the stored ones were."""
        options = {name: self.manifest.options.get(name) for name in ("mode", "resize", "exif")}
        options["keep_encoded"] = any(own.encoded for split in self.splits.values() for own in split.columns)
        stored, wanted = Options.parse(options), Options.parse(given)
        for name in ("mode", "resize", "keep_encoded"):
            old, new = getattr(stored, name), getattr(wanted, name)
            if self.splits and new and old not in (None, new):
                raise UsageError(
                    f"{self.folder.root} has {name}={old!r}, so rows with {name}={new!r} don't fit it"
                )
        chosen = {name: value for name, value in given.items() if value is not None}
        return {**options, **chosen, "keep_encoded": stored.keep_encoded or wanted.keep_encoded}

    def fit_source(self, source: Source, options: Options) -> Source:
        """The source with the store's names for splits, order of columns, and numbers for classes."""
        if not self.splits:
            return source
        names = {name: match_split(str(name), self.splits) or str(name) for name in source.splits}
        if source.unnamed and options.split is None and names["train"] not in self.splits:
            if len(self.splits) > 1:
                raise UsageError(
                    f"{self.folder.root} has the splits {listing(self.splits)}. Choose one with split="
                )
            names["train"] = next(iter(self.splits))
        if len(set(names.values())) == len(names):
            source = with_split_names(source, names)
        for name, split in source.splits.items():
            split.fields = self._fit_fields(str(name), split.fields, source.name)
        for split in list(source.splits.values()):
            for own in split.fields:
                source = self._fit_classes(source, own, options)
        return source

    def _fit_fields(self, split: str, fields: list[Field], origin: str) -> list[Field]:
        """A new split may lack columns, as a test split lacks labels."""
        given = {own.name: own for own in fields}
        splits = [self.splits[split]] if split in self.splits else self.splits.values()
        known = list(dict.fromkeys(column.name for own in splits for column in own.columns))
        if given.keys() - known or (split in self.splits and len(given) < len(known)):
            raise SourceError(
                f"can't append to {self.folder.root}: it has the columns {listing(known, 50)}, and {origin} has "
                f"{listing(given, 50)}. columns= (--columns) leaves some out."
            )
        for name, own in given.items():
            for column in (
                filter(None, [self.column(split, name)]) if self.rows(split) else self.columns(name)
            ):
                if own.kind not in _field_kinds(column):
                    raise self.misfit(
                        name, f"holds {describe(column)}, and {origin} has {_KIND_WORDS[own.kind]}"
                    )
                given[name] = replace(own, mask=own.mask or column.kind == "mask")
        return [given[name] for name in known if name in given]

    def _fit_classes(self, source: Source, own: Field, options: Options) -> Source:
        specs = [
            column for split in self.splits.values() for column in split.columns if column.name == own.name
        ]
        classes = next((column.classes for column in specs if column.classes is not None), None)
        if classes is None and own.classes is not None and self.columns(own.name):
            raise self.misfit(own.name, f"has no class names to match {listing(own.classes)} with")
        if classes is None or own.classes == classes:
            return source
        if (
            own.classes is not None
            and own.classes == options.classes
            and own.classes[: len(classes)] == classes
        ):
            for name, split in self.splits.items():
                columns = (
                    replace(one, classes=own.classes)
                    if one.name == own.name and one.classes is not None
                    else one
                    for one in split.columns
                )
                self.splits[name] = replace(split, columns=tuple(columns))
            return source
        if unknown := [name for name in own.classes or () if name not in classes]:
            raise self.misfit(
                own.name,
                f"has the classes {listing(classes)}, and not {listing(unknown)}. To add classes, "
                "give classes= (--classes) the store's list with the new names at its end.",
            )
        return relabelled(source, own.name, classes, "the store's classes")

    def fit_items(
        self, name: str, items: Items, form: Form, parts: list[Summary], earlier: ColumnSpec | None
    ) -> None:
        columns = [earlier] if earlier else self.columns(name)
        if not columns or not (earlier or len(items)):
            return
        stored, shapes = columns[0], form.stored_shapes(items.runs[:, SHAPE:])
        channels = _channels(stored) if stored.kind in PIXEL_KINDS else None
        if form != Form(stored.kind, stored.data.dtype, channels) or shapes.shape[1] != len(
            stored.item_shape
        ):
            needed = f"{form.channels} channels" if form.channels else f"{shapes.shape[1]} axes"
            raise self.misfit(
                name,
                f"holds {describe(stored)}, and the new rows need {form.kind} {form.dtype} with {needed}"
                + (". mode= (--mode) converts images." if channels else ""),
            )
        if None in stored.item_shape or any(own.item_shape != stored.item_shape for own in columns):
            return
        if len(other := np.flatnonzero((shapes != stored.item_shape).any(axis=1))):
            where = next(part.where for part in parts if part.number == items.runs[other[0], PART])
            raise self.misfit(
                name,
                f"holds {describe(stored)}, and at or after {where} there is one of "
                f"{'×'.join(map(str, shapes[other[0]]))}"
                + (". resize= (--resize) gives images one size." if channels else ""),
            )

    def fit_values(
        self, name: str, kind: pa.DataType, with_nulls: str | None, earlier: ColumnSpec | None
    ) -> pa.DataType:
        """The type to store. `with_nulls` says where the first null is, if there is one."""
        if not self.columns(name):
            return kind
        column = earlier or self.columns(name)[0]
        if column.kind == "arrow":
            rows = next(own.rows for own in self.splits.values() if column in own.columns)
            stored = (
                ArrowColumn(LocalFiles(self.folder.root, self.manifest.digest), column, rows).batch(0).type
            )
        else:
            stored = pa.from_numpy_dtype(column.data.dtype)
            for size in reversed(column.item_shape):
                stored = pa.list_(stored, size)
        try:
            schemas = [pa.schema([("values", own)]) for own in (stored, kind)]
            common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            common = None
        # Whole numbers that are out of range fail as they are cast.
        fits = common == stored or (pa.types.is_integer(stored) and pa.types.is_integer(kind))
        if not fits and (earlier or common is None):
            raise self.misfit(name, f"holds {stored}, and the new rows have {kind}")
        if earlier and earlier.kind == "array" and with_nulls is not None:
            raise self.misfit(name, f"can't hold nulls, and there is one at or after {with_nulls}")
        return stored if earlier else kind


def _channels(column: ColumnSpec) -> int:
    return next(filter(None, column.item_shape[2:]), 1)


def _field_kinds(column: ColumnSpec) -> tuple[str, ...]:
    if column.kind in PIXEL_KINDS:
        return ("images" if column.starts else "image",)
    if column.kind == "arrow":
        return ("value",)
    return ("array",) if column.index or column.data.dtype.startswith("complex") else ("array", "value")
