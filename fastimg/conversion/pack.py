"""The second step: fixes the layout of every split, as tasks that each write their own files."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastimg.conversion.arrays import ArrayMaker
from fastimg.conversion.forms import Form, settle_form
from fastimg.conversion.items import DTYPE, Items
from fastimg.conversion.pack_items import ShardTask, common_shape, dense_cuts, place_items
from fastimg.conversion.pack_values import ValuesTask, common_type
from fastimg.conversion.parts import ORIGINALS, PIXELS, Summary, changed_form
from fastimg.conversion.report import Report
from fastimg.format.folder import Folder
from fastimg.format.layout import DTYPES, ArraySpec
from fastimg.format.manifest import ROOT, ColumnSpec, SplitSpec, group_metadata
from fastimg.format.names import FolderNames
from fastimg.options import Options
from fastimg.sources.rows import Field
from fastimg.store.indexing import Selection

PackTask = ShardTask | ValuesTask
Results = dict[str, Any]
"""What each task returned, by its name."""


class Plan:
    def __init__(
        self,
        fields: dict[str, list[Field]],
        parts: list[Summary],
        options: Options,
        scratch: Folder,
        maker: ArrayMaker,
        report: Report,
    ) -> None:
        self.tasks: list[PackTask] = []
        self._options = options
        self._scratch = scratch
        self._maker = maker
        self._report = report
        self._parts = {split: [part for part in parts if part.split == split] for split in fields}
        self._forms = self._settle_forms(fields, parts)
        folders = FolderNames()
        self._splits = [self._plan_split(split, folders.claim(split), own) for split, own in fields.items()]

    def finish(self, results: Results) -> tuple[SplitSpec, ...]:
        """Writes the metadata below the root, once every task has run."""
        splits = []
        for split, finishers in self._splits:
            columns = tuple(finish(results) for finish in finishers)
            nested = [some for column in columns for some in (column, column.encoded) if some]
            for path in (split.path, *(column.path for column in nested if column.path != column.data.path)):
                self._maker.folder.write_json(f"{path}/{ROOT}", group_metadata())
            splits.append(replace(split, columns=columns))
        return tuple(splits)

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
            name: settle_form(name, items, seen, name in masks, self._report)
            for name, items in columns.items()
        }

    def _plan_split(
        self, split: str, path: str, fields: list[Field]
    ) -> tuple[SplitSpec, list[Callable[[Results], ColumnSpec]]]:
        parts = self._parts[split]
        rows = sum(part.rows for part in parts)
        order = _row_order(parts, rows, self._options.shuffle)
        folders = FolderNames()
        names = [folders.claim(field.name) for field in fields]
        finishers = []
        for column, (field, name) in enumerate(zip(fields, names, strict=True)):
            if field.kind == "value":
                finishers.append(self._plan_values(parts, column, field, f"{path}/{name}", order))
            else:
                paths = f"{path}/{name}", f"{path}/{folders.claim(name + '.encoded')}"
                finishers.append(self._plan_images(parts, column, field, paths, order))
        return SplitSpec(split, path, rows, ()), finishers

    def _plan_values(
        self, parts: list[Summary], column: int, field: Field, path: str, order: np.ndarray | None
    ) -> Callable[[Results], ColumnSpec]:
        pieces = [(part.number, part.rows, part.values[column]) for part in parts if part.rows]
        kind = common_type(field.name, column, parts)
        task = ValuesTask(self._scratch, self._maker, field.name, path, pieces, kind, order)
        self.tasks.append(task)

        def finish(results: Results) -> ColumnSpec:
            arrays = {
                role: ArraySpec(**{**spec, "shape": tuple(spec["shape"])})
                for role, spec in results[task.name].items()
            }
            is_arrow = "index" in arrays
            return ColumnSpec(
                field.name,
                "arrow" if is_arrow else "array",
                path,
                arrays["data"],
                (None,) if is_arrow else arrays["data"].shape[1:],
                arrays.get("index"),
                arrays.get("starts"),
                field.classes,
                field.feature,
            )

        return finish

    def _plan_images(
        self,
        parts: list[Summary],
        column: int,
        field: Field,
        paths: tuple[str, str],
        order: np.ndarray | None,
    ) -> Callable[[Results], ColumnSpec]:
        forms = [(part.where, part.array_forms[column]) for part in parts if column in part.array_forms]
        for where, own in forms:
            if own != forms[0][1]:
                raise changed_form(where, field.name, own, forms[0][1])
        items = Items.gather(parts, PIXELS, column, 1 if field.kind == "array" else 3)
        if field.kind == "array":
            form = Form("array", DTYPES[items.runs[0, DTYPE]] if len(items) else "uint8")
        else:
            form = self._forms[field.name]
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
        finish = self._plan_items(field.name, paths[0], items, item_order, form, lengths)
        if not self._options.keep_encoded or field.kind == "array":
            return finish
        originals = Items.gather(parts, ORIGINALS, column, 1)
        if len(originals) < len(items):
            self._report.warnings.append(
                f"{field.name}: no originals were kept, as not every image came as a file"
            )
            return finish
        finish_originals = self._plan_items(
            field.name, paths[1], originals, item_order, Form("bytes", "uint8"), lengths
        )
        return lambda results: replace(finish(results), encoded=finish_originals(results))

    def _plan_items(
        self, name: str, path: str, items: Items, order: Selection, form: Form, lengths: np.ndarray | None
    ) -> Callable[[Results], ColumnSpec]:
        shape, maker, index = common_shape(items, form), self._maker, None
        if None in shape:
            target = maker.target(f"{path}/data", form.dtype, (), packed=True)
            index, cuts, rows = place_items(items, order, form, target.grid.shard_rows)
        else:
            target = maker.target(
                path if lengths is None else f"{path}/data", form.dtype, tuple(filter(None, shape))
            )
            cuts, rows = dense_cuts(len(order), target.grid.shard_rows), len(order)
        stops = [first for _, first in cuts[1:]] + [len(order)]
        tasks = [
            ShardTask(
                self._scratch,
                items.role,
                items.column,
                items.runs_of(order[first:stop]),
                form,
                target,
                shard,
                is_last=shard == cuts[-1][0],
            )
            for (shard, first), stop in zip(cuts, stops, strict=True)
        ]
        self.tasks += tasks

        def finish(results: Results) -> ColumnSpec:
            data = target.finish(rows, b"".join(bytes.fromhex(results[task.name]) for task in tasks))
            return ColumnSpec(
                name,
                form.kind,
                path,
                data,
                shape,
                index=None
                if index is None
                else maker.write(f"{path}/index", "int64", index.shape[1:], [index]),
                starts=None if lengths is None else maker.write_starts(f"{path}/starts", lengths),
            )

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
