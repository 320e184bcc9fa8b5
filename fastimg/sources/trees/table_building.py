"""Builds each split's table: joins metadata to the images that it names, and adds labels from the folders."""

import re
from dataclasses import replace
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.annotations.box_lines import Tables, group_lines_by_image
from fastimg.sources.file_types import extension, is_image_file
from fastimg.sources.huggingface.features import fields_of, plain_values, schema_features, with_names
from fastimg.sources.rows import Field, FieldKind, Rows
from fastimg.sources.text import nfc
from fastimg.sources.trees.containers import Member
from fastimg.sources.trees.mask_detection import are_masks
from fastimg.sources.trees.metadata import MetadataTable
from fastimg.sources.trees.name_resolver import NameResolver, missing_images_warning
from fastimg.sources.trees.split_assignment import SplitRows
from fastimg.sources.trees.tree import Files, ListedRows, SplitTable, Tree
from fastimg.store.roles import LABEL_NAMES
from fastimg.system.units import listing


def listed_rows_of(tables: list[MetadataTable], tree: Tree, resolver: NameResolver) -> list[ListedRows]:
    """Resolves each table's image names. Its rows' split comes from a `split` column, or else its file's name."""
    row_lists = []
    for metadata in tables:
        tree.notes += [f"joined {metadata.origin}", *metadata.notes]
        tree.warnings += metadata.warnings
        files, values = _resolve_image_columns(metadata, resolver, tree)
        stated = values["split"].to_pylist() if "split" in values.column_names else [None]
        by_column = not metadata.given_split and all(isinstance(name, str) and name for name in stated)
        split = metadata.given_split or (metadata.split if len(tables) > 1 else None)
        values = values.drop_columns(["split"] * by_column)
        whole = ListedRows(metadata.origin, split, files, values, split_is_given=bool(metadata.given_split))
        cells = zip(*files.values(), strict=True)
        rows = [row for row, row_cells in enumerate(cells) if None not in row_cells and row_cells[0]]
        row_lists += whole.take(rows).by_split(stated[row] if by_column else split for row in rows)
    return row_lists


def build_tables(
    assignment: dict[str | None, SplitRows], tree: Tree, options: Options
) -> dict[str | None, SplitTable]:
    tables = {
        split: _table_from_lists(rows.lists, tree) if rows.lists else _table_from_paths(rows.samples, tree)
        for split, rows in assignment.items()
    }
    lines: Tables = {
        split: (table.fields, Rows(table.files | table.values, table.origin))
        for split, table in tables.items()
    }
    joined, warnings = group_lines_by_image(lines, options)
    tree.warnings += warnings
    for split, (fields, rows) in joined.items():
        files = {name: rows.columns.pop(name) for name in tables[split].files}
        tables[split] = replace(tables[split], fields=list(fields), files=files, values=rows.columns)
    return tables


def _table_from_paths(rows: list[int], tree: Tree) -> SplitTable:
    samples, roles = tree.samples, tree.roles
    has_label = any(
        samples.columns[name][row] for name in samples.columns.keys() & LABEL_NAMES for row in rows
    )
    by_class = bool(tree.classes) and roles[rows[0]].label is not None and not has_label
    if (by_class or not samples.in_archive_order) and not samples.keep_order:
        # ImageFolder's order: by class, by folder, by name.
        rows.sort(key=lambda row: (roles[row].label or "", *samples.names[row].rpartition("/")[::2]))
    table = SplitTable(origin="layout=" if samples.roles else "the paths")
    _add_columns(table, tree, rows, list(samples.columns))
    if by_class:
        table.add_labels([roles[row].label for row in rows], tree.classes)
    return table


def _add_columns(table: SplitTable, tree: Tree, rows: list[int], names: list[str]) -> None:
    samples, table.optional = tree.samples, tree.samples.optional
    for name in names:
        cells = [samples.columns[name][row] for row in rows]
        if any(cells) or name in samples.optional:
            is_array = all(cell and extension(cell.name) == "npy" for cell in cells)
            kind: FieldKind = "image" if name in samples.images else "array" if is_array else "value"
            table.add_files(name, kind, cells, samples.masks)
    for name, values in samples.values.items():
        table.add_values(Field(name), values.take(rows))


def _resolve_names(
    cells: list[object], metadata: MetadataTable, resolver: NameResolver
) -> tuple[list[Any], list[object]]:
    """A member, a list of them or None for each cell, and the names that have no image."""

    def text(name: object) -> str:
        return str(name) if isinstance(name, str | int) else ""

    names = [name for cell in cells for name in (cell if isinstance(cell, list) else [cell])]
    member_of = resolver.find(filter(None, map(text, names)), metadata.location)

    def resolve(cell: object) -> Member | list[Member | None] | None:
        if not isinstance(cell, list):
            return member_of.get(text(cell))
        members = [member_of.get(text(name)) for name in cell]
        return None if None in members else members

    return list(map(resolve, cells)), [name for name in names if text(name) not in member_of]


def _named_files(metadata: MetadataTable, resolver: NameResolver, warnings: list[str]) -> Files:
    files, missing = {}, []
    for image, column in metadata.name_columns.items():
        files[image], lacking = _resolve_names(metadata.table[column].to_pylist(), metadata, resolver)
        missing += lacking
    if not any(next(iter(files.values()))):
        raise SourceError(f"{metadata.origin} names none of the images: it has {listing(missing, 3)}")
    if missing:
        warnings.append(missing_images_warning(metadata.origin, missing))
    return files


def _resolve_image_columns(
    metadata: MetadataTable, resolver: NameResolver, tree: Tree
) -> tuple[Files, pa.Table]:
    """Turns other columns of image names into image columns. Returns all of those, and the remaining values."""
    values = metadata.table.drop_columns(list(metadata.name_columns.values()))
    files = _named_files(metadata, resolver, tree.warnings)
    photos = next(iter(files.values()))
    for title in values.column_names:
        first = values[title][:1].to_pylist()[0]
        if not is_image_file(str(first)) or (title.lower() in LABEL_NAMES and len(files) > 1):
            continue
        try:
            resolved, _ = _resolve_names(values[title].to_pylist(), metadata, resolver)
        except SourceError:  # ambiguous names stay text
            continue
        pairs = [pair for pair in zip(photos, resolved, strict=True) if isinstance(pair[0], Member)]
        if not pairs or any(other in (None, photo) for photo, other in pairs):
            continue
        name = re.sub(r"(?i)[-_ ]?(file_?)?(path|file|name)$", "", title) or title
        if title == "image_2" and (pairs[0][1] in tree.samples.columns.get("mask", ()) or are_masks(pairs)):
            name = "mask"  # the list has no header
        if name not in files:
            files, values = files | {name: resolved}, values.drop_columns([title])
    return files, values


def _table_from_lists(pieces: list[ListedRows], tree: Tree) -> SplitTable:
    origins = listing(piece.origin for piece in pieces)
    features = [schema_features(piece.values.schema) for piece in pieces]
    if any(other != features[0] for other in features):
        raise SourceError(f"{origins} have different features, so one number could mean two classes")
    try:
        values = pa.concat_tables([piece.values for piece in pieces], promote_options="permissive")
        files = {name: [cell for piece in pieces for cell in piece.files[name]] for name in pieces[0].files}
    except (pa.ArrowException, KeyError) as error:
        raise SourceError(f"{origins} have different columns: {error}") from None
    table = SplitTable(origin=", ".join(piece.origin for piece in pieces))
    for name, cells in files.items():
        table.add_files(name, "images" if isinstance(cells[0], list) else "image", cells, tree.samples.masks)
    if values.num_columns and len(values) != len(table):
        raise SourceError(f"of {origins}, some have labels and some have none")
    photos = [photo for piece in pieces for photo in piece.photos]
    if len(files) == 1 and all(photo in tree.row_of for photo in photos):  # masks are paired by path
        _add_columns(table, tree, [tree.row_of[photo] for photo in photos], list(tree.samples.columns)[1:])
    values = with_names(values, [name + "_value" * (name in table.files) for name in values.column_names])
    for field in fields_of(values.schema, schema_features(values.schema), lambda _: []):
        column = plain_values(values[field.name].combine_chunks(), field.feature)
        table.add_values(Field(field.name, classes=field.classes, feature=field.feature), column)
    _label_by_folders(table, [tree.role_of(photo).label for photo in photos], tree, origins)
    return table


def _label_by_folders(table: SplitTable, folders: list[str | None], tree: Tree, origins: str) -> None:
    """Labels the rows by their class folders if the list has no labels.

    If the list's labels are the folders' names, they get the folders' numbers.
    """
    column = next((name for name in table.values if name.lower() in LABEL_NAMES), None)
    if column is None or not tree.classes:
        if tree.classes and None not in folders:
            table.add_labels(folders, tree.classes)
        return
    classes = {nfc(name): name for name in tree.classes}
    labels = table.values[column].to_pylist()
    if pa.types.is_string(table.values[column].type):
        outside = [label for label in labels if label is None or nfc(label) not in classes]
        if not outside:  # as in Tiny ImageNet's val_annotations.txt
            table.add_labels([classes[nfc(label)] for label in labels], tree.classes, column)
    else:
        outside = [label for label in labels if isinstance(label, int) and label >= len(classes)]
    if outside and not any(folders):
        tree.warnings.append(
            f"{origins}: labels such as {listing(dict.fromkeys(outside), 3)} are not among the other images' class "
            f"folders, {listing(tree.classes, 4)}, so the splits' labels don't agree. classes= gives one list for all"
        )
