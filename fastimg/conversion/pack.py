"""The second step: fixes the layout of every split, as tasks that each write their own files."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastimg.conversion.arrays import ArrayMaker
from fastimg.conversion.base import Base
from fastimg.conversion.forms import Form, settle_form
from fastimg.conversion.items import DTYPE, PART, Items
from fastimg.conversion.pack_items import ShardTask, common_shape, dense_cuts, place_items
from fastimg.conversion.pack_values import ValuesTask, common_type
from fastimg.conversion.parts import ORIGINALS, PIXELS, Summary, changed_form, part_file
from fastimg.conversion.report import Report
from fastimg.format import layout
from fastimg.format.folder import Folder
from fastimg.format.layout import DTYPES
from fastimg.format.manifest import ColumnSpec, SplitSpec
from fastimg.format.names import FolderNames
from fastimg.options import Options
from fastimg.sources.rows import Field
from fastimg.store.indexing import Selection

PackTask = ShardTask | ValuesTask
Results = dict[str, Any]
"""What each task returned, by its name."""
Finisher = Callable[[Results], ColumnSpec]


class Plan:
    def __init__(
        self,
        fields: dict[str, list[Field]],
        parts: list[Summary],
        options: Options,
        scratch: Folder,
        store: Folder,
        base: Base,
    ) -> None:
        self.tasks: list[PackTask] = []
        self.report = Report("")
        """Has the notes and warnings."""
        self._options = options
        self._scratch = scratch
        self._store = store
        self._base = base
        self._checksums = {name: checksum for part in parts for name, checksum in part.checksums.items()}
        self._parts = {split: [part for part in parts if part.split == split] for split in fields}
        self._forms = self._settle_forms(fields, parts)
        folders = FolderNames(split.path for split in base.splits.values())
        self._splits = [
            self._plan_split(
                split, base.splits[split].path if split in base.splits else folders.claim(split), own
            )
            for split, own in fields.items()
            if split not in base.splits or any(part.rows for part in self._parts[split])
        ]

    def finish(self, results: Results) -> tuple[SplitSpec, ...]:
        """Writes the checksums and the small arrays, once every task has run."""
        new = {
            split.name: replace(split, columns=tuple(finish(results) for finish in finishers))
            for split, finishers in self._splits
        }
        return tuple((self._base.splits | new).values())

    def _settle_forms(self, fields: dict[str, list[Field]], parts: list[Summary]) -> dict[str, Form]:
        """An image column has one form in all splits, so that one model can read them all."""
        seen: Counter[tuple[str, str]] = Counter()
        for part in parts:
            seen.update(part.seen)
        columns: dict[str, list[Items]] = {}
        masks = set(self._options.masks)
        for split, own in fields.items():
            for column, field in enumerate(own):
                if field.kind.startswith("image"):
                    columns.setdefault(field.name, []).append(
                        Items.gather(self._parts[split], PIXELS, column, 3)
                    )
                    masks |= {field.name} if field.mask else set()
        return {
            name: settle_form(name, [*items, *self._base.items(name)], seen, name in masks, self.report)
            for name, items in columns.items()
        }

    def _plan_split(self, split: str, path: str, fields: list[Field]) -> tuple[SplitSpec, list[Finisher]]:
        parts = self._parts[split]
        rows = sum(part.rows for part in parts)
        order = _row_order(parts, rows, self._options.shuffle)
        folders = FolderNames()
        names = [folders.claim(field.name) for field in fields]
        finishers = []
        for column, (field, name) in enumerate(zip(fields, names, strict=True)):
            earlier = self._base.column(split, field.name)
            own = earlier.path if earlier else f"{path}/{name}"
            if field.kind == "value":
                finishers.append(self._plan_values(split, column, field, own, order, earlier))
            else:
                encoded = f"{path}/{folders.claim(name + '.encoded')}"
                paths = own, earlier.encoded.path if earlier and earlier.encoded else encoded
                finishers.append(self._plan_images(parts, column, field, paths, order, earlier))
        return SplitSpec(split, path, self._base.rows(split) + rows, ()), finishers

    def _maker(self, earlier: ColumnSpec | None) -> ArrayMaker:
        return ArrayMaker(self._store, layout.SIZING, self._base.heads(earlier))

    def _plan_values(
        self,
        split: str,
        column: int,
        field: Field,
        path: str,
        order: np.ndarray | None,
        earlier: ColumnSpec | None,
    ) -> Finisher:
        parts = self._parts[split]
        pieces = [(part.number, part.rows, part.values[column]) for part in parts if part.rows]
        with_nulls = next((part.where for part in parts if part.rows and part.values[column].has_nulls), None)
        kind = self._base.fit_values(field.name, common_type(field.name, column, parts), with_nulls, earlier)
        task = ValuesTask(
            self._scratch,
            self._maker(earlier),
            field.name,
            path,
            pieces,
            kind,
            order,
            earlier,
            self._base.rows(split),
        )
        self.tasks.append(task)

        def finish(results: Results) -> ColumnSpec:
            data, index, starts = results[task.name]
            kind, shape = ("arrow", (None,)) if index else ("array", data.shape[1:])
            feature = earlier.feature if earlier else field.feature
            return ColumnSpec(field.name, kind, path, data, shape, index, starts, field.classes, feature)

        return finish

    def _plan_images(
        self,
        parts: list[Summary],
        column: int,
        field: Field,
        paths: tuple[str, str],
        order: np.ndarray | None,
        earlier: ColumnSpec | None,
    ) -> Finisher:
        forms = [(part.where, part.array_forms[column]) for part in parts if column in part.array_forms]
        for where, own in forms:
            if own != forms[0][1]:
                raise changed_form(where, field.name, own, forms[0][1])
        items = Items.gather(parts, PIXELS, column, 1 if field.kind == "array" else 3)
        if field.kind == "array":
            form = Form("array", DTYPES[items.runs[0, DTYPE]] if len(items) else "uint8")
        else:
            form = self._forms[field.name]
        self._base.fit_items(field.name, items, form, parts, earlier)
        item_order: Selection = range(len(items)) if order is None else order
        lengths = None
        if field.kind == "images":
            lengths = np.concatenate(
                [np.empty(0, np.int64), *(p.list_lengths[column] for p in parts if p.rows)]
            )
            if order is not None:
                firsts, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
                item_order = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths) + np.arange(
                    len(items)
                )
        finish = self._plan_items(field.name, paths[0], items, item_order, form, lengths, earlier)
        if not (earlier.encoded if earlier else self._options.keep_encoded) or field.kind == "array":
            return finish
        originals = Items.gather(parts, ORIGINALS, column, 1)
        if len(originals) < len(items):
            if earlier:
                raise self._base.misfit(
                    field.name, "keeps its originals, and not every new image came as a file"
                )
            self.report.warnings.append(
                f"{field.name}: no originals were kept, as not every image came as a file"
            )
            return finish
        finish_originals = self._plan_items(
            field.name,
            paths[1],
            originals,
            item_order,
            Form("bytes", "uint8"),
            lengths,
            earlier and earlier.encoded,
        )
        return lambda results: replace(finish(results), encoded=finish_originals(results))

    def _plan_items(
        self,
        name: str,
        path: str,
        items: Items,
        order: Selection,
        form: Form,
        lengths: np.ndarray | None,
        earlier: ColumnSpec | None,
    ) -> Finisher:
        shape, maker, index = (
            earlier.item_shape if earlier else common_shape(items, form),
            self._maker(earlier),
            None,
        )
        if None in shape:
            target = maker.target(f"{path}/data", form.dtype, (), packed=True)
            index, cuts, rows = place_items(items, order, form, target)
        else:
            target = maker.target(
                path if lengths is None else f"{path}/data", form.dtype, tuple(filter(None, shape))
            )
            cuts, rows = dense_cuts(len(order), target), target.first_row + len(order)
        tasks = []
        for (shard, first), stop in zip(cuts, [*(first for _, first in cuts[1:]), len(order)], strict=True):
            runs = items.runs_of(order[first:stop])
            files = (part_file(part, items.role, items.column) for part in np.unique(runs[:, PART]).tolist())
            inputs, is_last = {file: self._checksums[file] for file in files}, shard == cuts[-1][0]
            tasks.append(
                ShardTask(self._scratch, items.role, items.column, runs, form, target, shard, is_last, inputs)
            )
        self.tasks += tasks

        def finish(results: Results) -> ColumnSpec:
            data = target.finish(rows, b"".join(bytes.fromhex(results[task.name]) for task in tasks))
            column = ColumnSpec(name, form.kind, path, data, shape)
            if index is not None:
                column = replace(
                    column, index=maker.write(f"{path}/index", "int64", index.shape[1:], [index])
                )
            if lengths is not None:
                starts = maker.write_starts(f"{path}/starts", earlier.items if earlier else 0, lengths)
                column = replace(column, starts=starts)
            return column

        return finish


def _row_order(parts: list[Summary], rows: int, seed: int | None) -> np.ndarray | None:
    """Which decoded row goes to each place, or None if they are in order as they are."""
    order = None
    if any(part.positions is not None for part in parts):
        keys = [np.zeros(part.rows, np.int64) if part.positions is None else part.positions for part in parts]
        positions = np.concatenate([own + (part.member << 44) for own, part in zip(keys, parts, strict=True)])
        if (positions[1:] < positions[:-1]).any():
            order = positions.argsort(kind="stable")
    if seed is not None:
        shuffled = np.random.default_rng(seed).permutation(rows)
        order = shuffled if order is None else order[shuffled]
    return order
