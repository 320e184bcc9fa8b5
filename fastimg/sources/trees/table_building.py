"""Builds each split's table: joins metadata to the images that it names, and adds labels from the folders."""

import re
from dataclasses import replace
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.annotations.box_lines import Tables, by_image
from fastimg.sources.file_types import extension, is_image_file
from fastimg.sources.huggingface.features import fields_of, plain_values, schema_features, with_names
from fastimg.sources.rows import Field, Rows
from fastimg.sources.text import composed
from fastimg.sources.trees.containers import Member
from fastimg.sources.trees.mask_detection import are_masks
from fastimg.sources.trees.metadata import Listing
from fastimg.sources.trees.name_resolver import Finder, no_image
from fastimg.sources.trees.split_assignment import Description
from fastimg.sources.trees.tree import Files, Selection, Table, Tree
from fastimg.store.roles import LABEL_NAMES
from fastimg.system.units import listing


def selections_of(listings: list[Listing], tree: Tree, finder: Finder) -> list[Selection]:
    """A list states its rows' splits in a column, or by its name if it is one of several."""
    selections = []
    for name_list in listings:
        tree.notes += [f"joined {name_list.origin}", *name_list.notes]
        tree.warnings += name_list.warnings
        files, values = _with_further_images(name_list, finder, tree)
        stated = values["split"].to_pylist() if "split" in values.column_names else [None]
        by_column = not name_list.given_split and all(isinstance(name, str) and name for name in stated)
        split = name_list.given_split or (name_list.split if len(listings) > 1 else None)
        values = values.drop_columns(["split"] * by_column)
        whole = Selection(name_list.origin, split, files, values, is_option=bool(name_list.given_split))
        cells = zip(*files.values(), strict=True)
        rows = [row for row, own in enumerate(cells) if None not in own and own[0]]
        selections += whole.take(rows).by_split(stated[row] if by_column else split for row in rows)
    return selections


def tables_of(description: Description, tree: Tree, options: Options) -> dict[str | None, Table]:
    tables = {
        split: _merged(own, tree) if isinstance(own[0], Selection) else _from_paths(own, tree)  # type: ignore[arg-type]
        for split, own in description.items()
    }
    lines: Tables = {
        split: (own.fields, Rows(own.files | own.values, own.origin)) for split, own in tables.items()
    }
    joined, warnings = by_image(lines, options)
    tree.warnings += warnings
    for split, (fields, rows) in joined.items():
        files = {name: rows.columns.pop(name) for name in tables[split].files}
        tables[split] = replace(tables[split], fields=list(fields), files=files, values=rows.columns)
    return tables


def _from_paths(rows: list[int], tree: Tree) -> Table:
    samples, meanings = tree.samples, tree.meanings
    has_label = any(samples.columns[own][row] for own in samples.columns.keys() & LABEL_NAMES for row in rows)
    by_class = bool(tree.classes) and meanings[rows[0]].label is not None and not has_label
    if (by_class or not samples.in_archive_order) and not samples.keep_order:
        # ImageFolder's order: by class, by folder, by name.
        rows.sort(key=lambda row: (meanings[row].label or "", *samples.names[row].rpartition("/")[::2]))
    table = Table(origin="layout=" if samples.meanings else "the paths")
    _add_columns(table, tree, rows, list(samples.columns))
    if by_class:
        table.add_labels([meanings[row].label for row in rows], tree.classes)
    return table


def _add_columns(table: Table, tree: Tree, rows: list[int], names: list[str]) -> None:
    samples, table.optional = tree.samples, tree.samples.optional
    for name in names:
        cells = [samples.columns[name][row] for row in rows]
        if any(cells) or name in samples.optional:
            is_array = all(cell and extension(cell.name) == "npy" for cell in cells)
            kind = "image" if name in samples.images else "array" if is_array else "value"
            table.add_files(name, kind, cells, samples.masks)
    for name, values in samples.values.items():
        table.add_values(Field(name), values.take(rows))


def _resolve_names(cells: list[object], name_list: Listing, finder: Finder) -> tuple[list[Any], list[object]]:
    """A member, a list of them or None for each cell, and the names that have no image."""

    def text(name: object) -> str:
        return str(name) if isinstance(name, str | int) else ""

    names = [name for cell in cells for name in (cell if isinstance(cell, list) else [cell])]
    member_of = finder.find(filter(None, map(text, names)), name_list.place)

    def resolve(cell: object) -> Member | list[Member | None] | None:
        if not isinstance(cell, list):
            return member_of.get(text(cell))
        members = [member_of.get(text(name)) for name in cell]
        return None if None in members else members

    return list(map(resolve, cells)), [name for name in names if text(name) not in member_of]


def _named_files(name_list: Listing, finder: Finder, warnings: list[str]) -> Files:
    files, missing = {}, []
    for image, column in name_list.name_columns.items():
        files[image], lacking = _resolve_names(name_list.table[column].to_pylist(), name_list, finder)
        missing += lacking
    if not any(next(iter(files.values()))):
        raise SourceError(f"{name_list.origin} names none of the images: it has {listing(missing, 3)}")
    if missing:
        warnings.append(no_image(name_list.origin, missing))
    return files


def _with_further_images(name_list: Listing, finder: Finder, tree: Tree) -> tuple[Files, pa.Table]:
    """Turns other columns of image names into image columns. Returns all of those, and the remaining values."""
    values = name_list.table.drop_columns(list(name_list.name_columns.values()))
    files = _named_files(name_list, finder, tree.warnings)
    leads = next(iter(files.values()))
    for title in values.column_names:
        first = values[title][:1].to_pylist()[0]
        if not is_image_file(str(first)) or (title.lower() in LABEL_NAMES and len(files) > 1):
            continue
        try:
            resolved, _ = _resolve_names(values[title].to_pylist(), name_list, finder)
        except SourceError:  # ambiguous names stay text
            continue
        pairs = [pair for pair in zip(leads, resolved, strict=True) if isinstance(pair[0], Member)]
        if not pairs or any(other in (None, lead) for lead, other in pairs):
            continue
        name = re.sub(r"(?i)[-_ ]?(file_?)?(path|file|name)$", "", title) or title
        if title == "image_2" and (pairs[0][1] in tree.samples.columns.get("mask", ()) or are_masks(pairs)):
            name = "mask"  # the list has no header
        if name not in files:
            files, values = files | {name: resolved}, values.drop_columns([title])
    return files, values


def _merged(pieces: list[Selection], tree: Tree) -> Table:
    origins = listing(piece.origin for piece in pieces)
    features = [schema_features(piece.values.schema) for piece in pieces]
    if any(own != features[0] for own in features):
        raise SourceError(f"{origins} have different features, so one number could mean two classes")
    try:
        values = pa.concat_tables([piece.values for piece in pieces], promote_options="permissive")
        files = {name: [cell for piece in pieces for cell in piece.files[name]] for name in pieces[0].files}
    except (pa.ArrowException, KeyError) as error:
        raise SourceError(f"{origins} have different columns: {error}") from None
    table = Table(origin=", ".join(piece.origin for piece in pieces))
    for name, cells in files.items():
        table.add_files(name, "images" if isinstance(cells[0], list) else "image", cells, tree.samples.masks)
    if values.num_columns and len(values) != len(table):
        raise SourceError(f"of {origins}, some have labels and some have none")
    leads = [lead for piece in pieces for lead in piece.leads]
    if len(files) == 1 and all(lead in tree.row_of for lead in leads):  # masks are paired by path
        _add_columns(table, tree, [tree.row_of[lead] for lead in leads], list(tree.samples.columns)[1:])
    values = with_names(values, [name + "_value" * (name in table.files) for name in values.column_names])
    for field in fields_of(values.schema, schema_features(values.schema), lambda _: []):
        column = plain_values(values[field.name].combine_chunks(), field.feature)
        table.add_values(Field(field.name, classes=field.classes, feature=field.feature), column)
    _label(table, [tree.meaning_of(lead).label for lead in leads], tree, origins)
    return table


def _label(table: Table, folders: list[str | None], tree: Tree, origins: str) -> None:
    """Labels the rows by their class folders if the list has no labels.

    If the list's labels are the folders' names, they get the folders' numbers.
    """
    column = next((name for name in table.values if name.lower() in LABEL_NAMES), None)
    if column is None or not tree.classes:
        if tree.classes and None not in folders:
            table.add_labels(folders, tree.classes)
        return
    classes = {composed(name): name for name in tree.classes}
    labels = table.values[column].to_pylist()
    if pa.types.is_string(table.values[column].type):
        outside = [label for label in labels if label is None or composed(label) not in classes]
        if not outside:  # as in Tiny ImageNet's val_annotations.txt
            table.add_labels([classes[composed(label)] for label in labels], tree.classes, column)
    else:
        outside = [label for label in labels if isinstance(label, int) and label >= len(classes)]
    if outside and not any(folders):
        tree.warnings.append(
            f"{origins}: labels such as {listing(dict.fromkeys(outside), 3)} are not among the other images' class "
            f"folders, {listing(tree.classes, 4)}, so the splits' labels don't agree. classes= gives one list for all"
        )
