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

Tables = dict[str | None, tuple[Sequence[Field], Rows]]
"""Each split's columns and all its rows, whose images are still files."""


class _Lines:
    """One split's lines, and which belong to one image."""

    def __init__(self, fields: Sequence[Field], rows: Rows, image: str) -> None:
        self.fields, self.rows, firsts = fields, rows, dict[Hashable, int]()
        self.owners = np.array(
            [firsts.setdefault(own or at, at) for at, own in enumerate(rows.columns[image])]
        )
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
        return {*names, *varying, *(name for name in values if plain_name(name) in LABEL_NAMES)}

    def joined(self, texts: Mapping[str, frozenset[str]]) -> tuple[list[Field], Rows]:
        """`texts` has the objects' columns."""
        firsts, owners = np.unique(self.owners), self.owners[self.lines]
        counts, rows = np.bincount(owners, minlength=len(self.owners))[firsts], self.rows.take(firsts)
        for name in texts.keys() & self.items:
            rows.columns[name] = lists_of(self.items[name].take(np.argsort(owners, kind="stable")), counts)
        return [
            replace(own, feature=None, object_texts=texts[own.name]) if own.name in texts else own
            for own in self.fields
        ], rows


def by_image(tables: Tables, options: Options) -> tuple[Tables, list[str]]:
    """The splits whose lines were joined, and warnings.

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
        elif not options.boxes and lines.repeats and (advice := _advice({own: values[own] for own in names})):
            return {}, [
                f"{rows.origin} seems to have a line for each box, and each line became a row. {advice}"
            ]
    if not any(lines.repeats or (lines.counts != 1).any() for lines in splits.values()):
        return {}, []
    texts = dict.fromkeys(of_objects, frozenset[str]())
    for name, items in (pair for lines in splits.values() for pair in lines.items.items()):
        if plain_name(name) in LABEL_NAMES and pa.types.is_string(items.type):
            texts[name] |= frozenset(items.unique().drop_null().to_pylist())
    return {split: lines.joined(texts) for split, lines in splits.items()}, []


def with_lines_joined(source: Source, options: Options) -> Source:
    """For a table that gives its images by their paths. Its lines are all held in memory."""
    names = {field.name for field in wanted_fields(source.all_fields(), options.columns)}
    has_boxes = box_columns(options.boxes, names) if options.boxes else _likely_boxes(names)
    if not has_boxes or not source.repeatable or (source.paths and not source.links_files):
        return source
    tables: Tables = {}
    for name, split in source.splits.items():
        pieces = []
        for rows in (rows for part in source.parts([name]) for rows in part.read()):
            cells = (cell for column in rows.columns.values() if isinstance(column, list) for cell in column)
            if not any(isinstance(cell, ImageFile) for cell in cells):
                return source
            pieces.append(rows)
        tables |= {name: (split.fields, _concatenated(pieces))} if pieces else {}
    joined, warnings = by_image(tables, options)
    splits = {
        name: replace(source.splits[name], fields=own, rows=len(rows)) for name, (own, rows) in joined.items()
    }

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        return (
            Part.holding(split, rows) for split, (_, rows) in (tables | joined).items() if split in wanted
        )

    if joined:
        source = cut_by_file_size(replace(source, splits={**source.splits, **splits}, parts=parts))
    return source.reporting(warnings=warnings)


def _concatenated(pieces: list[Rows]) -> Rows:
    whole = Rows({}, pieces[0].origin)
    for name, first in pieces[0].columns.items():
        if isinstance(first, pa.Array):
            tables = [pa.table({name: rows.columns[name]}) for rows in pieces]
            whole.columns[name] = pa.concat_tables(tables, promote_options="permissive")[
                name
            ].combine_chunks()
        else:
            whole.columns[name] = [cell for rows in pieces for cell in rows.columns[name]]
    return whole


def _likely_boxes(names: Collection[str]) -> list[str]:
    """Four columns with usual names, four with no header, or one."""
    if corners := corners_among(names):
        return corners[0]
    unnamed = [name for name in names if re.fullmatch(r"column_\d", name)]
    return unnamed if len(unnamed) == 4 else list(filter(is_named_like_boxes, names))[:1]


def _advice(columns: Mapping[str, pa.Array]) -> str | None:
    """None if they can't be boxes after all."""
    if any(is_number(column.type) != (len(columns) == 4) for column in columns.values()):
        return None
    box_format = ""
    if corners := corners_among(columns):
        are_fractions = all((pc.max(column).as_py() or 0) <= 1 for column in columns.values())
        box_format = f'"{"relative_" * are_fractions}{corners[1][0]}"'
    return (
        f'For a row for each image, give boxes="{",".join(columns)}" (--boxes) with box_format={box_format}'
    )
