"""Tables with a line for each box, which become a row for each image."""

import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastimg.options import Options
from fastimg.sources.annotations.columns import LABEL_NAMES, as_boxes, box_columns, corners_among, plain_name
from fastimg.sources.linked import cut_by_file_size
from fastimg.sources.rows import Field, ImageFile, Part, Rows, Source, wanted_fields
from fastimg.store.finding_boxes import is_named_like_boxes
from fastimg.store.nested import innermost, is_number, lengths, lists_of

Lines = tuple[Sequence[Hashable], dict[str, pa.Array]]
"""Each line's image, and the table's other columns."""


class ByImage:
    """Groups the lines of all splits alike. A column that varies within some image belongs to the objects."""

    def __init__(self, splits: Mapping[str | None, Lines], options: Options, origin: str) -> None:
        self.first_lines: dict[str | None, np.ndarray] = {}
        """For each split that was grouped, the first line of each image."""
        self.warnings: list[str] = []
        self._lines: dict[str | None, tuple[np.ndarray, np.ndarray]] = {}
        self._texts: dict[str, set[str]] = {}
        self._boxes: dict[str | None, dict[str, pa.Array]] = {}
        is_needed = False
        for split, (images, values) in splits.items():
            if options.boxes is None:
                if (advice := _advice(values)) and len(set(images)) < len(images):
                    self.warnings = [
                        f"{origin} seems to have a line for each box, and each line became a row. For a row for "
                        f"each image, give {advice} (--boxes, --box-format)"
                    ]
            elif (names := box_columns(options.boxes, values)) and (
                counts := self._counts(split, names, values, options)
            ) is not None:
                firsts: dict[Hashable, int] = {}
                owners = np.array([firsts.setdefault(image, line) for line, image in enumerate(images)])
                self.first_lines[split] = np.array(list(firsts.values()))
                self._lines[split] = owners, np.repeat(np.arange(len(owners)), counts)
                is_needed |= len(firsts) < len(owners) or bool((counts != 1).any())
                for name, column in values.items():
                    if name in names or plain_name(name) in LABEL_NAMES or _varies(column, owners):
                        self._texts.setdefault(name, set())
        self.first_lines = self.first_lines if is_needed else {}
        for split in self.first_lines:
            for name, column in splits[split][1].items():
                if (
                    name in self._texts
                    and plain_name(name) in LABEL_NAMES
                    and pa.types.is_string(column.type)
                ):
                    self._texts[name].update(
                        column.take(self._lines[split][1]).drop_null().unique().to_pylist()
                    )

    def column(self, split: str | None, field: Field, values: pa.Array) -> tuple[Field, pa.Array]:
        """A column of a grouped split, with a row for each image."""
        firsts, (owners, lines) = self.first_lines[split], self._lines[split]
        if field.name not in self._texts:
            return field, values.take(firsts)
        items = self._boxes[split][field.name] if field.name in self._boxes[split] else values.take(lines)
        counts = np.bincount(owners[lines], minlength=len(owners))[firsts]
        lists = lists_of(items.take(np.argsort(owners[lines], kind="stable")), counts)
        return replace(field, feature=None, object_texts=frozenset(self._texts[field.name])), lists

    def _counts(
        self, split: str | None, names: list[str], values: Mapping[str, pa.Array], options: Options
    ) -> np.ndarray | None:
        """The boxes on each line. None if a line is an image's whole list already."""
        boxes, kind = (
            as_boxes({name: values[name] for name in names}, str(options.box_format)),
            values[names[0]].type,
        )
        self._boxes[split] = {}
        if pa.types.is_string(kind) and len(names) == 1:
            self._boxes[split] = {names[0]: boxes.flatten()}
            return lengths(boxes)
        is_one_box = innermost(boxes.type)[1] == 1 and not pa.types.is_null(innermost(boxes.type)[0])
        return np.minimum(lengths(boxes), 1) if is_one_box else None


def by_image(source: Source, options: Options) -> Source:
    """For a table that gives its images by their paths. Its lines are all held in memory."""
    fields = {name: wanted_fields(split.fields, options.columns) for name, split in source.splits.items()}
    names = {field.name for split_fields in fields.values() for field in split_fields}
    has_boxes = box_columns(options.boxes, names) if options.boxes else _box_names(names)
    if not has_boxes or not source.repeatable or (source.paths and not source.links_files):
        return source
    tables: dict[str | None, Rows] = {}
    lines: dict[str | None, Lines] = {}
    for split, split_fields in fields.items():
        image, pieces = next((field.name for field in split_fields if field.kind == "image"), None), []
        for rows in (rows for part in source.parts([split]) for rows in part.read()):
            if image is None or not any(isinstance(cell, ImageFile) for cell in rows.columns[image]):
                return source
            pieces.append(rows)
        if image is not None and pieces:
            arrow = [field.name for field in split_fields if field.kind == "value"]
            table = pa.concat_tables(
                [pa.table({name: rows.columns[name] for name in arrow}) for rows in pieces],
                promote_options="permissive",
            )
            values = {name: table[name].combine_chunks() for name in arrow}
            cells = {
                name: [cell for rows in pieces for cell in rows.columns[name]]
                for name in pieces[0].columns.keys() - values
            }
            tables[split] = Rows(cells | values, pieces[0].origin)
            lines[split] = (
                [cell if isinstance(cell, ImageFile) else line for line, cell in enumerate(cells[image])],
                values,
            )
    grouped, splits = ByImage(lines, options, source.name), dict(source.splits)
    for split, firsts in grouped.first_lines.items():
        tables[split], values = tables[split].take(firsts), lines[split][1]
        columns = {
            field.name: grouped.column(split, field, values[field.name])
            for field in fields[split]
            if field.name in values
        }
        tables[split].columns |= {name: column for name, (_, column) in columns.items()}
        new_fields = [columns.get(field.name, [field])[0] for field in splits[split].fields]
        splits[split] = replace(splits[split], fields=new_fields, rows=len(firsts))

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        return (Part.holding(split, tables[split]) for split in wanted if split in tables)

    if grouped.first_lines:
        return cut_by_file_size(replace(source, splits=splits, parts=parts))
    return source.reporting(warnings=grouped.warnings)


def _varies(column: pa.Array, owners: np.ndarray) -> bool:
    return not column.equals(column.take(owners))


def _box_names(names: Collection[str]) -> list[str]:
    """The columns that may be boxes: four with usual names, four with no header, or one."""
    unnamed = [name for name in names if re.fullmatch(r"column_\d", name)]
    corners = corners_among(names)
    return (
        corners[0]
        if corners
        else unnamed
        if len(unnamed) == 4
        else list(filter(is_named_like_boxes, names))[:1]
    )


def _advice(values: Mapping[str, pa.Array]) -> str | None:
    """The options that mark the table's boxes, if it has any."""
    names = _box_names(values)
    if not names or is_number(values[names[0]].type) != (len(names) == 4):
        return None
    if not (corners := corners_among(names)):
        return f'boxes="{",".join(names)}" with box_format='
    are_fractions = all(
        is_number(values[name].type) and (pc.max(values[name]).as_py() or 0) <= 1 for name in names
    )
    return f'boxes="{",".join(names)}", box_format="{"relative_" * are_fractions}{corners[1][0]}"'
