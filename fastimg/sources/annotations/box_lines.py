"""Regroups a table of image paths: a line for each box becomes a row for each image, and `split` gives splits."""

import os
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastimg.options import Options
from fastimg.sources.annotations.box_columns import (
    OBJECT_LABEL_NAMES,
    as_boxes,
    box_columns,
    corners_among,
    normalised_name,
)
from fastimg.sources.rows import Field, ImageFile, Part, Rows, Source, Split, cut_by_file_size, wanted_fields
from fastimg.sources.splits import in_usual_order
from fastimg.store.boxes import is_named_like_boxes
from fastimg.store.nested import innermost, is_number, lengths, lists_of

Tables = dict[str | None, tuple[Sequence[Field], Rows]]
"""Each split's columns and all its rows, whose images are still files."""


_OF_OBJECTS = re.compile(
    "(is)?(crowd|occluded|truncated|difficult|groupof|depiction|inside)|confidence|score|area"
)


class _Lines:
    """The lines of one split, grouped by image."""

    def __init__(self, fields: Sequence[Field], rows: Rows, image: str) -> None:
        self.fields, self.rows, firsts = fields, rows, dict[Hashable, int]()
        cells = (
            os.path.normpath(cell.path) if isinstance(cell, ImageFile) else cell
            for cell in rows.columns[image]
        )
        self.owners = np.array([firsts.setdefault(key or at, at) for at, key in enumerate(cells)])
        """The first line of each line's image."""
        self.repeats = len(firsts) < len(self.owners)

    def find_objects(self, values: dict[str, pa.Array], names: list[str], box_format: str) -> set[str]:
        """Returns the columns that belong to the objects. There are none if a line has its image's whole list."""
        boxes = as_boxes({name: values[name] for name in names}, box_format)
        is_text = len(names) == 1 and pa.types.is_string(values[names[0]].type)
        if not is_text and innermost(boxes.type)[1] != 1:
            return set()
        self.counts = lengths(boxes) if is_text else np.minimum(lengths(boxes), 1)
        self.lines = np.repeat(np.arange(len(self.owners)), self.counts)
        self.items = {name: column.take(self.lines) for name, column in values.items()}
        self.items |= {names[0]: boxes.flatten()} if is_text else {}
        varying = (name for name, column in values.items() if not column.equals(column.take(self.owners)))
        self.is_plain = not (is_text or len(names) == 4 or self.repeats or (self.counts != 1).any())
        """Each image has one line, with a list of four numbers."""
        usual = (
            name
            for name in values
            if normalised_name(name) in OBJECT_LABEL_NAMES or _OF_OBJECTS.fullmatch(normalised_name(name))
        )
        return {*names, *varying, *usual}

    def joined(self, texts: Mapping[str, frozenset[str]]) -> tuple[list[Field], Rows]:
        """Merges each image's lines into one row. The keys of `texts` are the columns with a value for each object."""
        firsts, owners = np.unique(self.owners), self.owners[self.lines]
        counts, rows = np.bincount(owners, minlength=len(self.owners))[firsts], self.rows.take(firsts)
        for name in texts.keys() & self.items:
            rows.columns[name] = lists_of(self.items[name].take(np.argsort(owners, kind="stable")), counts)
        return [replace(field, object_texts=texts.get(field.name)) for field in self.fields], rows


def group_lines_by_image(tables: Tables, options: Options) -> tuple[Tables, list[str]]:
    """Returns the splits whose lines were merged into a row for each image, and warnings.

    A column that varies within some image of any split belongs to the objects, as the boxes and labels do.
    """
    splits, of_objects = {}, set[str]()
    for split, (fields, rows) in tables.items():
        values = {name: column for name, column in rows.columns.items() if isinstance(column, pa.Array)}
        names = box_columns(options.boxes, values) if options.boxes else _likely_boxes(values)
        if not names or not (image := next((field.name for field in fields if field.kind == "image"), None)):
            continue
        lines = _Lines(fields, rows, image)
        if options.box_format and (columns := lines.find_objects(values, names, options.box_format)):
            splits[split], of_objects = lines, of_objects | columns
        elif (
            not options.boxes
            and lines.repeats
            and (advice := _advice({name: values[name] for name in names}))
        ):
            return {}, [f"{rows.origin} seems to have a line for each box. {advice}"]
    if all(lines.is_plain for lines in splits.values()):
        return {}, []
    texts = dict.fromkeys(of_objects, frozenset[str]())
    for name, items in (pair for lines in splits.values() for pair in lines.items.items()):
        if normalised_name(name) in OBJECT_LABEL_NAMES and pa.types.is_string(items.type):
            texts[name] |= frozenset(items.unique().drop_null().to_pylist())
    return {split: lines.joined(texts) for split, lines in splits.items()}, []


def apply_split_and_box_columns(source: Source, options: Options) -> Source:
    """For a table of image paths: divides it by its `split` column, and merges its lines into a row for each image."""
    wanted = wanted_fields(source.all_fields(), options.columns)
    names = {field.name for field in wanted}
    has_boxes = box_columns(options.boxes, names) if options.boxes else _likely_boxes(names)
    has_splits = None in source.splits and {field.kind for field in wanted if field.name == "split"} == {
        "value"
    }
    if not (has_boxes or has_splits) or not source.repeatable or not (tables := _in_memory(source)):
        advice = "its column 'split' was not used, so all rows are in one split. store.filter divides them"
        return source.reporting(warnings=[f"{source.name}: {advice}"] * bool(has_splits and source.paths))
    if has_splits and all(
        isinstance(value, str) and value for value in tables[None][1].columns["split"].to_pylist()
    ):
        fields, rows = tables.pop(None)
        stated = np.array(rows.columns.pop("split").to_pylist())
        fields = [field for field in fields if field.name != "split"]
        tables = in_usual_order(
            {str(split): (fields, rows.take(np.flatnonzero(stated == split))) for split in np.unique(stated)}
        )
    joined, warnings = group_lines_by_image(tables, options)
    tables |= joined

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        return (Part.holding(split, rows) for split, (_, rows) in tables.items() if split in wanted)

    splits = {name: Split(fields, len(rows), origin=rows.origin) for name, (fields, rows) in tables.items()}
    return cut_by_file_size(replace(source, splits=splits, parts=parts)).reporting(warnings=warnings)


def _in_memory(source: Source) -> Tables:
    """Reads all rows of a table of image paths. Empty if the table holds the images themselves."""
    tables: Tables = {}
    for name, split in source.splits.items() if source.links_files or not source.paths else ():
        pieces = []
        for rows in (rows for part in source.parts([name]) for rows in part.read()):
            cells = (cell for column in rows.columns.values() if isinstance(column, list) for cell in column)
            if not any(isinstance(cell, ImageFile) for cell in cells):
                return {}
            pieces.append(rows)
        if pieces:
            columns = {
                column: _concatenated([rows.columns[column] for rows in pieces])
                for column in pieces[0].columns
            }
            tables[name] = split.fields, Rows(columns, pieces[0].origin)
    return tables


def _concatenated(pieces: list[pa.Array]) -> pa.Array | list[object]:
    if not isinstance(pieces[0], pa.Array):
        return [cell for piece in pieces for cell in piece]
    tables = [pa.table({"": piece}) for piece in pieces]
    return pa.concat_tables(tables, promote_options="permissive")[0].combine_chunks()


def _likely_boxes(names: Collection[str]) -> list[str]:
    """The columns that look like boxes: four with usual names, four with no header, or one named like boxes."""
    if corners := corners_among(names):
        return corners[0]
    unnamed = [name for name in names if re.fullmatch(r"column_\d", name)]
    return unnamed if len(unnamed) == 4 else list(filter(is_named_like_boxes, names))[:1]


def _advice(columns: Mapping[str, pa.Array]) -> str | None:
    """Suggests `boxes=` and `box_format=` for the columns. None if their types rule out boxes."""
    if any(is_number(column.type) != (len(columns) == 4) for column in columns.values()):
        return None
    box_format = ""
    if corners := corners_among(columns):
        are_fractions = all((pc.max(column).as_py() or 0) <= 1 for column in columns.values())
        box_format = f'"{"relative_" * are_fractions}{corners[1][0]}"'
    return f'For a row for each image, give boxes="{",".join(columns)}" with box_format={box_format}'
