"""The second step of a conversion: chooses the layout of every split, and plans the tasks that write it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastimg.conversion.append import ExistingStore
from fastimg.conversion.column_types import ColumnType, choose_palette, choose_type
from fastimg.conversion.events import EventCounts, warnings_for
from fastimg.conversion.parts import (
    DTYPE,
    FILES,
    ORIGINALS,
    PART,
    PIXELS,
    SHAPE,
    Items,
    PartSummary,
    changed_form_error,
    part_file,
)
from fastimg.conversion.report import Report
from fastimg.conversion.shards import (
    ShardTask,
    ValuesTask,
    common_shape,
    common_type,
    dense_cuts,
    place_items,
)
from fastimg.format import layout
from fastimg.format.folder import Folder
from fastimg.format.layout import DTYPES
from fastimg.format.manifest import ColumnSpec, Decoding, FolderNames, SplitSpec
from fastimg.format.writer import ArrayMaker
from fastimg.options import Options
from fastimg.sources.rows import Field
from fastimg.store.indexing import Selection, as_array

_PackTask = ShardTask | ValuesTask
Results = dict[str, Any]
"""What each task returned, by its name."""
_Finisher = Callable[[Results], ColumnSpec]
"""Completes one column, once its tasks have run."""
_BYTES = ColumnType("bytes", "uint8")


class PackPlan:
    """Run its `tasks` in any order, then give their results to `finish`."""

    def __init__(
        self,
        fields: dict[str, list[Field]],
        parts: list[PartSummary],
        options: Options,
        scratch: Folder,
        store: Folder,
        existing: ExistingStore,
    ) -> None:
        self.tasks: list[_PackTask] = []
        self.report = Report("")
        """Only its notes and warnings are filled in."""
        self._options = options
        self._scratch = scratch
        self._store = store
        self._existing = existing
        self._checksums = {name: checksum for part in parts for name, checksum in part.checksums.items()}
        self._parts = {split: [part for part in parts if part.split == split] for split in fields}
        self._events: EventCounts = Counter()
        for part in parts:
            self._events.update(part.events)
        self.report.warnings += warnings_for(self._events)
        self._types = self._choose_types(fields)
        by_name = {field.name: field for split_fields in fields.values() for field in split_fields}
        self._palettes = {
            name: self._palette(field)
            for name, field in by_name.items()
            if self._types.get(name) == ColumnType("mask", "uint8", 1)
        }
        folders = FolderNames(split.path for split in existing.splits.values())
        self._splits = [
            self._plan_split(
                split,
                existing.splits[split].path if split in existing.splits else folders.claim(split),
                split_fields,
            )
            for split, split_fields in fields.items()
            if split not in existing.splits or any(part.rows for part in self._parts[split])
        ]

    def finish(self, results: Results) -> tuple[SplitSpec, ...]:
        """Writes the checksums and the small arrays, once every task has run."""

        def with_palette(column: ColumnSpec) -> ColumnSpec:
            return replace(column, palette=self._palettes.get(column.name))

        new = {
            split.name: replace(split, columns=tuple(with_palette(finish(results)) for finish in finishers))
            for split, finishers in self._splits
        }
        return tuple((self._existing.splits | new).values())

    def _choose_types(self, fields: dict[str, list[Field]]) -> dict[str, ColumnType]:
        """An image column has one type in all splits, so that one model can read them all."""
        columns: dict[str, list[Items]] = {}
        masks = set(self._options.masks)
        for split, split_fields in fields.items():
            for column, field in enumerate(split_fields):
                if field.kind.startswith("image"):
                    columns.setdefault(field.name, []).append(
                        Items.gather(self._parts[split], PIXELS, column, 3)
                    )
                    masks |= {field.name} if field.mask else set()
        return {
            name: choose_type(
                name, [*items, *self._existing.items(name)], self._events, name in masks, self.report
            )
            for name, items in columns.items()
        }

    def _palette(self, field: Field) -> tuple[int, ...] | None:
        """A column has one palette in all splits, so an append keeps the stored one."""
        stored = self._existing.columns(field.name)
        if stored and stored[0].palette is None:
            return None
        return choose_palette(
            field.name, self._events, stored[0].palette if stored else field.palette, self.report
        )

    def _plan_split(self, split: str, path: str, fields: list[Field]) -> tuple[SplitSpec, list[_Finisher]]:
        parts = self._parts[split]
        rows = sum(part.rows for part in parts)
        order = _row_order(parts, rows, self._options.shuffle)
        folders = FolderNames()
        names = [folders.claim(field.name) for field in fields]
        finishers = []
        for column, (field, name) in enumerate(zip(fields, names, strict=True)):
            earlier = self._existing.column(split, field.name)
            column_path = earlier.path if earlier else f"{path}/{name}"
            if field.kind == "value":
                finishers.append(self._plan_values(split, column, field, column_path, order, earlier))
            else:
                encoded = f"{path}/{folders.claim(name + '.encoded')}"
                paths = column_path, earlier.encoded.path if earlier and earlier.encoded else encoded
                finishers.append(self._plan_images(parts, column, field, paths, order, earlier))
        return SplitSpec(split, path, self._existing.rows(split) + rows, ()), finishers

    def _maker(self, earlier: ColumnSpec | None) -> ArrayMaker:
        return ArrayMaker(self._store, layout.SIZING, self._existing.arrays(earlier))

    def _plan_values(
        self,
        split: str,
        column: int,
        field: Field,
        path: str,
        order: np.ndarray | None,
        earlier: ColumnSpec | None,
    ) -> _Finisher:
        parts = self._parts[split]
        pieces = [(part.number, part.rows, part.values[column]) for part in parts if part.rows]
        with_nulls = next((part.where for part in parts if part.rows and part.values[column].has_nulls), None)
        kind = self._existing.fit_values(
            field.name, common_type(field.name, column, parts), with_nulls, earlier
        )
        task = ValuesTask(
            self._scratch,
            self._maker(earlier),
            field.name,
            path,
            pieces,
            kind,
            order,
            earlier,
            self._existing.rows(split),
        )
        self.tasks.append(task)

        def finish(results: Results) -> ColumnSpec:
            data, index, starts = results[task.name]
            kind, shape = ("arrow", (None,)) if index else ("array", data.shape[1:])
            feature = earlier.feature if earlier else field.feature
            column = ColumnSpec(field.name, kind, path, data, shape, index, starts, field.classes, feature)
            return replace(column, objects=field.objects and field.objects.in_pixels())

        return finish

    def _plan_images(
        self,
        parts: list[PartSummary],
        column: int,
        field: Field,
        paths: tuple[str, str],
        order: np.ndarray | None,
        earlier: ColumnSpec | None,
    ) -> _Finisher:
        forms = [(part.where, part.array_forms[column]) for part in parts if column in part.array_forms]
        for where, array_form in forms:
            if array_form != forms[0][1]:
                raise changed_form_error(where, field.name, array_form, forms[0][1])
        items = Items.gather(parts, PIXELS, column, 1 if field.kind == "array" else 3)
        if field.kind == "array":
            column_type = ColumnType("array", DTYPES[items.runs[0, DTYPE]] if len(items) else "uint8")
        else:
            column_type = self._types[field.name]
        self._existing.fit_items(field.name, items, column_type, parts, earlier)
        item_order: Selection = range(len(items)) if order is None else order
        lengths = None
        if field.kind == "images":
            lengths = np.concatenate(
                [np.empty(0, np.int64), *(part.list_lengths[column] for part in parts if part.rows)]
            )
            if order is not None:
                firsts, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
                shifts = firsts - (np.cumsum(lengths) - lengths)
                item_order = np.repeat(shifts, lengths) + np.arange(len(items))
        if self._options.pixels == "raw" or field.kind == "array":
            finish = self._plan_items(field.name, paths[0], items, item_order, column_type, lengths, earlier)
        else:
            finish = self._plan_files(
                parts, field, paths[0], items, item_order, column_type, lengths, earlier
            )
        if not (earlier.encoded if earlier else self._options.keeps_second_copy) or field.kind == "array":
            return finish
        originals = Items.gather(parts, ORIGINALS, column, 1)
        if len(originals) < len(items):
            if earlier:
                raise self._existing.mismatch(
                    field.name, "keeps its originals, and not every new image came as a file"
                )
            self.report.warnings.append(
                f"{field.name}: no originals were kept, as not every image came as a file"
            )
            return finish
        finish_originals = self._plan_items(
            field.name, paths[1], originals, item_order, _BYTES, lengths, earlier and earlier.encoded
        )
        return lambda results: replace(finish(results), encoded=finish_originals(results))

    def _plan_files(
        self,
        parts: list[PartSummary],
        field: Field,
        path: str,
        images: Items,
        order: Selection,
        column_type: ColumnType,
        lengths: np.ndarray | None,
        earlier: ColumnSpec | None,
    ) -> _Finisher:
        """Image files are packed as bytes. Their index also holds each one's size, flags and checksum."""
        sizes = np.concatenate(
            [lines[:, SHAPE : SHAPE + 2] for lines in (images.runs[:0], *images.lines(order))]
        )
        checks = [part.file_checks[images.column] for part in parts if images.column in part.file_checks]
        details = np.column_stack([sizes, np.concatenate([sizes[:0], *checks])[as_array(order)]])
        mode = (self._options.mode or field.mode) if self._options.pixels == "original" else None
        areas, shape = sizes.prod(axis=1), common_shape(images, column_type)
        decoding = Decoding(
            self._options.pixels, column_type.dtype, mode, int(areas.max(initial=0)), int(areas.sum())
        )
        if earlier is not None:
            decoding = self._existing.fit_decoding(earlier, decoding)
            is_alike = not len(images) or shape == earlier.item_shape
            shape = earlier.item_shape if is_alike else (None, None, *earlier.item_shape[2:])
        files = Items.gather(parts, FILES, images.column, 1)
        finish = self._plan_items(field.name, path, files, order, _BYTES, lengths, earlier, details)
        return lambda results: replace(
            finish(results), kind=column_type.kind, item_shape=shape, decoding=decoding
        )

    def _plan_items(
        self,
        name: str,
        path: str,
        items: Items,
        order: Selection,
        column_type: ColumnType,
        lengths: np.ndarray | None,
        earlier: ColumnSpec | None,
        details: np.ndarray | None = None,
    ) -> _Finisher:
        """`details` are further columns for the index."""
        shape = earlier.item_shape if earlier and column_type != _BYTES else common_shape(items, column_type)
        maker, index = self._maker(earlier), None
        if None in shape:
            target = maker.target(f"{path}/data", column_type.dtype, (), packed=True)
            index, cuts, rows = place_items(items, order, column_type, target)
            index = index if details is None else np.column_stack([index, details])
        else:
            target = maker.target(
                path if lengths is None else f"{path}/data", column_type.dtype, tuple(filter(None, shape))
            )
            cuts, rows = dense_cuts(len(order), target), target.first_row + len(order)
        tasks = []
        for (shard, first), stop in zip(cuts, [*(first for _, first in cuts[1:]), len(order)], strict=True):
            runs = items.runs_of(order[first:stop])
            files = (
                part_file(part, items.file_kind, items.column) for part in np.unique(runs[:, PART]).tolist()
            )
            inputs, is_last = {file: self._checksums[file] for file in files}, shard == cuts[-1][0]
            source = self._scratch, items.file_kind, items.column, runs
            tasks.append(ShardTask(*source, column_type, target, shard, is_last, inputs))
        self.tasks += tasks

        def finish(results: Results) -> ColumnSpec:
            data = target.finish(rows, b"".join(bytes.fromhex(results[task.name]) for task in tasks))
            column = ColumnSpec(name, column_type.kind, path, data, shape)
            if index is not None:
                column = replace(
                    column, index=maker.write(f"{path}/index", "int64", index.shape[1:], [index])
                )
            if lengths is not None:
                starts = maker.write_starts(f"{path}/starts", earlier.items if earlier else 0, lengths)
                column = replace(column, starts=starts)
            return column

        return finish


def _row_order(parts: list[PartSummary], rows: int, seed: int | None) -> np.ndarray | None:
    """Which decoded row goes to each place, or None if they are in order as they are."""
    order = None
    if any(part.positions is not None for part in parts):
        keys = [np.zeros(part.rows, np.int64) if part.positions is None else part.positions for part in parts]
        positions = np.concatenate([key + (part.member << 44) for key, part in zip(keys, parts, strict=True)])
        if (positions[1:] < positions[:-1]).any():
            order = positions.argsort(kind="stable")
    if seed is not None:
        shuffled = np.random.default_rng(seed).permutation(rows)
        order = shuffled if order is None else order[shuffled]
    return order
