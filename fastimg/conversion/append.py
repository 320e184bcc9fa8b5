"""Appending: the existing store, and the checks that new options, columns and rows are compatible with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from fastimg.conversion.column_types import ColumnType
from fastimg.conversion.parts import PART, PIXELS, SHAPE, Items, PartSummary
from fastimg.errors import SourceError, StoreError, UsageError
from fastimg.format.columns import POLYGONS, SOURCE_SIZE, ObjectsSpec
from fastimg.format.folder import Folder
from fastimg.format.layout import DTYPES
from fastimg.format.manifest import ROOT, ColumnSpec, Decoding, Manifest, SplitSpec, match_split
from fastimg.format.writer import ExistingArray
from fastimg.options import Options
from fastimg.sources.combining import relabelled, with_split_names
from fastimg.sources.rows import Field, Source
from fastimg.store.columns.arrow import ArrowColumn
from fastimg.store.columns.base import describe
from fastimg.store.files import LocalFiles, read_manifest
from fastimg.system.units import listing

_KIND_WORDS = {"image": "images", "images": "lists of images", "array": "arrays", "value": "plain values"}
# New images are decoded with the store's values of these options.
_INHERITED_OPTIONS = ("mode", "resize", "exif", "pixels", "quality", "enlarge", "max_size", "interpolation")


@dataclass
class ExistingStore:
    """The store that is appended to. A conversion that starts from nothing uses an empty one."""

    folder: Folder = field(default_factory=lambda: Folder(""))
    manifest: Manifest = field(default_factory=lambda: Manifest(()))
    other_files: list[str] = field(default_factory=list)
    """Files that the user added to the store's folder, such as a licence."""

    def __post_init__(self) -> None:
        self.splits: dict[str, SplitSpec] = {split.name: split for split in self.manifest.splits}

    @classmethod
    def at(cls, path: str) -> "ExistingStore":
        folder, manifest = Folder(path), read_manifest(path)
        sizes, expected = folder.sizes(), manifest.data_files()
        for name, size in expected.items():
            if sizes.get(name) != size:
                raise StoreError(
                    f"{folder.path(name)} is missing or has the wrong size, so nothing was appended. "
                    "`fastimg verify` names the rows."
                )
        return cls(folder, manifest, sorted(sizes.keys() - {ROOT, *expected, *manifest.nodes()}))

    def rows(self, split: str) -> int:
        return self.splits[split].rows if split in self.splits else 0

    def column(self, split: str, name: str) -> ColumnSpec | None:
        """The stored column that new rows continue. None for an empty split, which is written afresh."""
        columns = self.splits[split].columns if self.rows(split) else ()
        return next((column for column in columns if column.name == name), None)

    def columns(self, name: str) -> list[ColumnSpec]:
        return [column for split in self.splits if (column := self.column(split, name))]

    def arrays(self, column: ColumnSpec | None) -> dict[str, ExistingArray]:
        return {
            array.path: ExistingArray(self.folder, array) for array in (column.arrays() if column else ())
        }

    def items(self, name: str) -> list[Items]:
        """Stand-ins for the stored images, so that they count when the column's dtype and channels are chosen."""
        return [
            Items(
                PIXELS, 0, np.array([[0, 0, column.items, DTYPES.index(column.dtype), 1, 1, column.channels]])
            )
            for column in self.columns(name)
        ]

    def inherited(self, manifest: Manifest) -> list[str]:
        """The files that the new store reuses unchanged."""
        names, before = list(self.other_files), set(self.manifest.arrays())
        continued = Manifest(tuple(split for split in self.splits.values() if split.rows))
        old_arrays = {array.path: array for array in continued.arrays()}
        for array in manifest.arrays():
            if array in before:
                names += array.files()
            elif (old := old_arrays.get(array.path)) and old.grid == array.grid:
                names += map(array.shard_name, range(old.rows // old.shard_rows))
        return names

    def decoders_with(self, versions: dict[str, str]) -> dict[str, str]:
        """The store's decoder versions, with `versions` added."""
        decoders = dict(self.manifest.decoders)
        for name, version in versions.items():
            earlier = str(decoders.get(name, version)).split(", ")
            decoders[name] = ", ".join(dict.fromkeys([*earlier, version]))
        return decoders

    def mismatch(self, column: str, cause: str) -> SourceError:
        return SourceError(f"can't append to {self.folder.root}: its column {column!r} {cause}")

    def fit_options(self, given: Mapping[str, object]) -> Options:
        """Fills in `given` from the store's options, and raises if the two conflict."""
        wanted = Options.parse(given)
        if not self.splits:
            return wanted
        # An option that the store didn't record is None here, and so gets its default.
        inherited = {name: self.manifest.options.get(name) for name in _INHERITED_OPTIONS}
        has_originals = any(column.encoded for split in self.splits.values() for column in split.columns)
        inherited["keep_encoded"] = has_originals or inherited["pixels"] == "original"
        stored = Options.parse(inherited)
        chosen = {name: given[name] for name in wanted.given if name != "keep_encoded" or wanted.keep_encoded}
        may_differ = ("exif",) if stored.resizes else ("exif", "enlarge", "interpolation")
        for name in inherited:
            old, new = getattr(stored, name), getattr(wanted, name)
            if name in chosen and name not in may_differ and old not in (None, new):
                raise UsageError(
                    f"{self.folder.root} has {name}={old!r}, so rows with {name}={new!r} don't fit it"
                )
        return Options.parse(inherited | chosen)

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
        origin = source.name
        source = source.with_fields(lambda split, fields: self._fit_fields(str(split), fields, origin))
        for split in list(source.splits.values()):
            for source_field in split.fields:
                source = self._fit_classes(source, source_field, options)
        return source

    def _fit_fields(self, split: str, fields: Sequence[Field], origin: str) -> list[Field]:
        """A new split may lack columns, as a test split lacks labels."""
        given = {source_field.name: source_field for source_field in fields}
        splits = [self.splits[split]] if split in self.splits else self.splits.values()
        known = list(dict.fromkeys(column.name for split_spec in splits for column in split_spec.columns))
        if given.keys() - known or (split in self.splits and len(given) < len(known)):
            raise SourceError(
                f"can't append to {self.folder.root}: it has the columns {listing(known, 50)}, and {origin} has "
                f"{listing(given, 50)}. columns= (--columns) leaves some out."
            )
        for name, source_field in given.items():
            columns = [self.column(split, name)] if self.rows(split) else self.columns(name)
            for column in filter(None, columns):
                if source_field.kind not in _field_kinds(column):
                    raise self.mismatch(
                        name, f"holds {describe(column)}, and {origin} has {_KIND_WORDS[source_field.kind]}"
                    )
                if column.objects != (source_field.objects and source_field.objects.in_pixels()):
                    raise self.mismatch(
                        name,
                        f"holds {_describe_objects(column.objects)}, "
                        f"and {origin} has {_describe_objects(source_field.objects)}",
                    )
                given[name] = replace(source_field, mask=source_field.mask or column.kind == "mask")
        return [given[name] for name in known if name in given]

    def _fit_classes(self, source: Source, source_field: Field, options: Options) -> Source:
        name, new_classes = source_field.name, source_field.classes
        specs = [column for split in self.splits.values() for column in split.columns if column.name == name]
        classes = next((column.classes for column in specs if column.classes is not None), None)
        if classes is None and new_classes is not None and self.columns(name):
            raise self.mismatch(name, f"has no class names to match {listing(new_classes)} with")
        if classes is None or new_classes == classes:
            return source
        if (
            new_classes is not None
            and new_classes == options.classes
            and new_classes[: len(classes)] == classes
        ):
            for split in self.splits.values():  # classes= extends the stored list, in every split
                columns = (
                    replace(column, classes=new_classes)
                    if column.name == name and column.classes is not None
                    else column
                    for column in split.columns
                )
                self.splits[split.name] = replace(split, columns=tuple(columns))
            return source
        if unknown := [label for label in new_classes or () if label not in classes]:
            raise self.mismatch(
                name,
                f"has the classes {listing(classes)}, and not {listing(unknown)}. To add classes, "
                "give classes= (--classes) the store's list with the new names at its end.",
            )
        return relabelled(source, name, classes, "the store's classes")

    def fit_items(
        self,
        name: str,
        items: Items,
        column_type: ColumnType,
        parts: list[PartSummary],
        earlier: ColumnSpec | None,
    ) -> None:
        """Raises if the new items differ from the stored ones in type, channels or fixed size."""
        columns = [earlier] if earlier else self.columns(name)
        if not columns or not (earlier or len(items)):
            return
        stored, shapes = columns[0], column_type.stored_shapes(items.runs[:, SHAPE:])
        channels = stored.channels if stored.is_pixels else None
        stored_type = ColumnType(stored.kind, stored.dtype, channels)
        if column_type != stored_type or shapes.shape[1] != len(stored.item_shape):
            needed = f"{column_type.channels} channels" if column_type.channels else f"{shapes.shape[1]} axes"
            raise self.mismatch(
                name,
                f"holds {describe(stored)}, and the new rows need {column_type.kind} {column_type.dtype} with {needed}"
                + (". mode= (--mode) converts images." if channels else ""),
            )
        if (
            None in stored.item_shape
            or stored.decoding
            or any(column.item_shape != stored.item_shape for column in columns)
        ):
            return
        if len(mismatches := np.flatnonzero((shapes != stored.item_shape).any(axis=1))):
            where = next(part.where for part in parts if part.number == items.runs[mismatches[0], PART])
            raise self.mismatch(
                name,
                f"holds {describe(stored)}, and at or after {where} there is one of "
                f"{'×'.join(map(str, shapes[mismatches[0]]))}"
                + (". resize= (--resize) gives images one size." if channels else ""),
            )

    def fit_decoding(self, earlier: ColumnSpec, added: Decoding) -> Decoding:
        """One `Decoding` that covers the stored files and the new ones."""
        stored = earlier.decoding
        if stored is None or stored.mode != added.mode:
            raise self.mismatch(
                earlier.name,
                f"is decoded with mode={stored and stored.mode!r}, and the new files need mode={added.mode!r}",
            )
        return replace(
            stored,
            max_pixels=max(stored.max_pixels, added.max_pixels),
            total_pixels=stored.total_pixels + added.total_pixels,
        )

    def fit_values(
        self, name: str, kind: pa.DataType, with_nulls: str | None, earlier: ColumnSpec | None
    ) -> pa.DataType:
        """The type to store. `with_nulls` says where the first null is, if there is one."""
        if not self.columns(name):
            return kind
        column = earlier or self.columns(name)[0]
        if column.kind == "arrow":
            rows = next(split.rows for split in self.splits.values() if column in split.columns)
            files = LocalFiles(self.folder.root, self.manifest.digest)
            stored = ArrowColumn(files, column, rows).batch(0).type
        else:
            stored = pa.from_numpy_dtype(column.data.dtype)
            for size in reversed(column.item_shape):
                stored = pa.list_(stored, size)
        # New polygons take the stored dtype, and keep `SOURCE_SIZE` only if the store has that field.
        if column.objects and earlier:
            kind = pa.struct(
                stored.field(own.name) if own.name == POLYGONS and POLYGONS in stored.names else own
                for own in kind
                if own.name != SOURCE_SIZE or SOURCE_SIZE in stored.names
            )
        try:
            schemas = [pa.schema([("values", value_type)]) for value_type in (stored, kind)]
            common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            common = None
        # Whole numbers that are out of range fail as they are cast.
        fits = common == stored or (pa.types.is_integer(stored) and pa.types.is_integer(kind))
        if not fits and (earlier or common is None):
            raise self.mismatch(name, f"holds {stored}, and the new rows have {kind}")
        if earlier and earlier.kind == "array" and with_nulls is not None:
            raise self.mismatch(name, f"can't hold nulls, and there is one at or after {with_nulls}")
        return stored if earlier else kind


def _describe_objects(objects: ObjectsSpec | None) -> str:
    if objects is None:
        return "values that neither boxes= nor annotations= has marked"
    keypoints = f", {objects.keypoint_count} keypoints in {objects.keypoints!r}" if objects.keypoints else ""
    return f"{objects.in_pixels().box_format} boxes in {objects.boxes!r}{keypoints} and labels in {objects.labels!r}"


def _field_kinds(column: ColumnSpec) -> tuple[str, ...]:
    if column.is_pixels:
        return ("images" if column.starts else "image",)
    if column.kind == "arrow":
        return ("value",)
    return ("array",) if column.index or column.data.dtype.startswith("complex") else ("array", "value")
