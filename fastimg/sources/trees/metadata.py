"""Finds and parses the tables that label a tree: `metadata=`, files named `metadata.*`, and other lists of images."""

import io
import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastimg.decoding.other_formats import not_data
from fastimg.errors import SourceError, UsageError
from fastimg.network.filesystems import without_query
from fastimg.options import Options
from fastimg.sources.file_types import METADATA_NAMES, is_metadata, is_table, stem_of
from fastimg.sources.files import reading
from fastimg.sources.huggingface.features import with_names
from fastimg.sources.python.values import arrow_column
from fastimg.sources.splits import SPLIT_WORDS, stated_split, usual_name
from fastimg.sources.tables.delimited import NAME_TITLES, find_name_column, normalised_title, unique_names
from fastimg.sources.tables.text import PROBED_LINES, TextTable
from fastimg.sources.text import NotText
from fastimg.sources.trees.annotation_files import AnnotationFiles, on_disk
from fastimg.sources.trees.containers import Container, Member, contents_of
from fastimg.sources.trees.folder_roles import FolderRole
from fastimg.sources.trees.name_resolver import ListLocation, NameResolver
from fastimg.sources.trees.tree import Tree
from fastimg.store.roles import LABEL_NAMES
from fastimg.system.units import listing

_KNOWN_TITLES = (*NAME_TITLES, *LABEL_NAMES, "file_names", "split")
_MAX_CANDIDATES = 32
_GIVEN = "metadata="


@dataclass
class MetadataTable:
    """A table with a column of image names."""

    location: ListLocation
    table: pa.Table
    name_columns: dict[str, str]
    """For each image column of the result, the table's column that has its names."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    given_split: str | None = None

    @property
    def origin(self) -> str:
        return self.location.origin

    @property
    def split(self) -> str | None:
        """The split that its file's name states."""
        stem = stem_of(self.origin.replace("\\", "/").rpartition(": ")[2]).lower()
        return stem if stem in SPLIT_WORDS else stated_split(self.origin.rpartition(": ")[2])

    def first_names(self) -> list[str]:
        cells = self.table[next(iter(self.name_columns.values()))][:PROBED_LINES].to_pylist()
        return [str(cell[0] if isinstance(cell, list) else cell) for cell in cells if cell not in (None, [])]


def _parse_table(
    content: bytes, location: ListLocation, resolver: NameResolver, encoding: str | None
) -> MetadataTable | None:
    """Parses a parquet or text table. None if it has no column of image names."""
    if content and (cause := not_data(content)):
        raise SourceError(f"can't read {location.origin}: {cause}")
    with reading(location.origin, "a table"):
        if content.startswith(b"PAR1"):
            table = pq.read_table(pa.BufferReader(content))
            table.validate(full=True)
            return _with_name_columns(table, location, resolver)
        text = TextTable(
            partial(io.BytesIO, content),
            location.origin,
            encoding,
            partial(resolver.can_resolve, location=location),
        )
        if not text.is_json and text.names_at is None:
            return None
        text.scan(names_as_text=True)
        table = pa.Table.from_batches(list(text.batches()), text.schema)
        names_at = None if text.is_json else table.column_names.index(text.name_column)
        if metadata := _with_name_columns(table, location, resolver, names_at):
            metadata.notes, metadata.warnings = text.notes, text.warnings
        return metadata


def _with_name_columns(
    table: pa.Table, location: ListLocation, resolver: NameResolver, names_at: int | None = None
) -> MetadataTable | None:
    """Finds the table's columns of image names. None if it has none."""
    titles = [
        tidy if (tidy := normalised_title(title)) in _KNOWN_TITLES or tidy.endswith("file_name") else title
        for title in table.column_names
    ]
    table = with_names(table, titles := unique_names(titles))
    named = {
        re.sub(r"_?file_name(s?)$", r"\1", title).removesuffix("s" * (title == "file_names"))
        or "image": title
        for title in titles
        if re.search(r"(^|_)file_names?$", title)
    }
    if not named and names_at is None:
        columns = [table[title][:PROBED_LINES].to_pylist() for title in titles]
        names_at = find_name_column(
            titles, columns, partial(resolver.can_resolve, location=location), location.origin
        )
    if not named and names_at is not None:
        named = {"image": titles[names_at]}
    return MetadataTable(location, table, named) if named else None


def _sidecar_paths(archive: str) -> list[str]:
    """The paths next to an archive at which its labels may be."""
    if without_query(archive) != archive:  # a signed URL gives access to that file alone
        return []
    folder, name = os.path.split(archive)
    same_stem = (f"{name.partition('.')[0]}.{suffix}" for suffix in ("csv", "txt", "jsonl"))
    return [os.path.join(folder, sidecar) for sidecar in (*METADATA_NAMES, *same_stem)]


def given_path(options: Options) -> str | None:
    return on_disk(os.fspath(options.metadata)) if isinstance(options.metadata, str | os.PathLike) else None


def given_metadata(options: Options, files: AnnotationFiles, resolver: NameResolver) -> list[MetadataTable]:
    """The tables that the caller gave: as `metadata=`, or with `boxes=` as `annotations=`."""
    if options.metadata is not None and not given_path(options):
        with reading(_GIVEN):
            if (
                metadata := _with_name_columns(_as_table(options.metadata), ListLocation(_GIVEN), resolver)
            ) is None:
                raise SourceError(f"the metadata {options.metadata!r:.200} names none of the images")
        return [metadata]
    names = options.annotations or ()
    if options.metadata and isinstance(options.metadata, str | os.PathLike):
        names = ((None, os.fspath(options.metadata)),)
    named = ((split, member) for split, name in names for member in files.named(name))
    return [
        replace(_read_required(member, files, resolver, options), given_split=split)
        for split, member in named
    ]


def _read(member: Member, resolver: NameResolver, options: Options) -> MetadataTable | None:
    ((origin, content),) = contents_of([member], options.max_metadata_bytes)
    return _parse_table(
        content, ListLocation(origin, member.name, member.container), resolver, options.encoding
    )


def _read_required(
    member: Member, files: AnnotationFiles, resolver: NameResolver, options: Options
) -> MetadataTable:
    files.used.add(member)
    if (metadata := _read(member, resolver, options)) is None:
        raise SourceError(f"{member.full_name} names none of the images: it has no row that names one")
    return metadata


def discover_metadata(
    files: AnnotationFiles, archives: list[Container], tree: Tree, resolver: NameResolver, options: Options
) -> list[MetadataTable]:
    """Finds the tables to join, in the tree and beside `archives`, and reports unused ones that name images.

    A `metadata.*` is always joined. Any other table is joined if it names images that have no label
    otherwise. Tables that are named after splits are also joined where the folders don't give those splits.
    """
    beside = filter(None, (files.at(path) for archive in archives for path in _sidecar_paths(archive.path)))
    unused_files = (
        member for member in dict.fromkeys([*tree.samples.unused, *beside]) if member not in files.used
    )
    tables = [member for member in unused_files if is_table(member.name)]
    if named := [member for member in tables if is_metadata(member.name)]:
        return [_read_required(member, files, resolver, options) for member in named]
    if options.layout or not tables:
        return []
    # A file with an image's own name is about that image, as YOLO's boxes are, whatever its numbers look like.
    stems = {stem_of(photo.name) for photo in tree.photos} - SPLIT_WORDS.keys()
    tables = [table for table in tables if stem_of(table.name) not in stems]
    tables = [table for table in tables if "submission" not in table.name.lower()]
    tables.sort(key=lambda member: member.name.count("/"))

    rows = zip(tree.photos, tree.roles, strict=True)
    wanted = [] if options.annotations else [photo for photo, role in rows if not role.label]
    joined, others, among_wanted = {}, {}, resolver.among(wanted)
    for member in _near(tables, wanted)[:_MAX_CANDIDATES]:
        with suppress(NotText):
            found = _read(member, among_wanted, options)
            if found and _fraction_resolved(found, among_wanted) >= 0.5:
                joined[member] = found
    for member in [table for table in tables if table not in joined][:_MAX_CANDIDATES]:
        with suppress(SourceError):  # it may be about anything
            found = _read(member, resolver, options)
            # Annotations give the labels, so beside them only plain lists of a split's images count.
            if (
                found
                and _fraction_resolved(found, resolver)
                and (not options.annotations or (found.split and found.table.num_columns == 1))
            ):
                others[member] = found
    near = list(others) if options.annotations else _near(list(others), tree.photos)
    by_split = {member: others[member] for member in near if stem_of(member.name).lower() in SPLIT_WORDS}
    by_split = {
        member: found for member, found in by_split.items() if _fraction_resolved(found, resolver) >= 0.5
    }
    if (
        not joined
        and len(by_split) > 1
        and any(_changes_splits(found, tree, resolver) for found in by_split.values())
    ):
        joined = by_split
    files.used.update(joined, others)
    unused = [found for member, found in others.items() if member not in joined]
    if useful := [found.location.name for found in unused if _adds_information(found, tree, resolver)]:
        tree.warnings.append(
            f"did not use {listing(useful, 3)}, with names of the images and more than their folders say. "
            "To take the rows, labels or splits from a list, give it as metadata= (--metadata)"
        )
    else:
        tree.notes += [f"did not use {found.origin}, which says no more than the folders" for found in unused]
    return list(joined.values())


def _folder_roles(metadata: MetadataTable, tree: Tree, resolver: NameResolver) -> list[FolderRole | None]:
    """The role of the folder of each row's image. Empty if the names are ambiguous."""
    names = list(map(str, metadata.table[next(iter(metadata.name_columns.values()))].to_pylist()))
    with suppress(SourceError):
        member_of = resolver.find(names, metadata.location)
        return [tree.role_of(member_of[name]) if name in member_of else None for name in names]
    return []


def _changes_splits(metadata: MetadataTable, tree: Tree, resolver: NameResolver) -> bool:
    """Whether the list's name puts some image in another split than its folder does."""
    splits = [usual_name(role.split) for role in _folder_roles(metadata, tree, resolver) if role]
    is_default = metadata.split == "train" and splits == [None] * len(tree.photos)
    return bool(metadata.split and not is_default and set(splits) - {usual_name(metadata.split)})


def _adds_information(metadata: MetadataTable, tree: Tree, resolver: NameResolver) -> bool:
    """Whether the table says something about splits or labels that the folders don't."""
    if not (roles := _folder_roles(metadata, tree, resolver)) or _changes_splits(metadata, tree, resolver):
        return True
    folders = [role and (role.split, role.label) for role in roles]
    has_labels = any(role and role.label for role in roles)
    for title in set(metadata.table.column_names) - {next(iter(metadata.name_columns.values()))}:
        pairs = zip(folders, map(str, metadata.table[title].to_pylist()), strict=True)
        if not has_labels or len({pair for pair in pairs if pair[0]}) > len(set(filter(None, folders))):
            return True
    return False


def _near(tables: list[Member], images: list[Member]) -> list[Member]:
    """The tables in a folder above some of the images, or one level down from there."""
    holders = [folder.split("/") for folder in {member.folder for member in images}]
    above = {"/".join(pieces[:depth]) for pieces in holders for depth in range(len(pieces) + 1)}
    return [table for table in tables if table.folder in above or posixpath.dirname(table.folder) in above]


def _fraction_resolved(metadata: MetadataTable, resolver: NameResolver) -> float:
    """The fraction of a list's first names that are images."""
    names = metadata.first_names()
    return sum(resolver.can_resolve(name, metadata.location) for name in names) / max(len(names), 1)


def _as_table(given: Any) -> pa.Table:
    if isinstance(given, pa.Table):
        return given
    if hasattr(given, "__arrow_c_stream__"):
        return pa.table(given)
    if not isinstance(given, Mapping):
        rows = list(given)
        if all(isinstance(row, Mapping) for row in rows):
            names = dict.fromkeys(name for row in rows for name in row)
            given = {name: [row.get(name) for row in rows] for name in names}
        elif all(isinstance(row, str | os.PathLike) for row in rows):
            given = {"file_name": rows}
        elif all(isinstance(row, list | tuple) and len(row) == 2 for row in rows):
            given = dict(zip(("file_name", "label"), zip(*rows, strict=True), strict=True))
        else:
            raise UsageError(
                "metadata must be a path, a table, or a list of names, (name, label) pairs or dicts"
            )
    elif all(isinstance(value, str | int | float) for value in given.values()):
        given = {"file_name": list(given), "label": list(given.values())}
    return pa.table({name: arrow_column(values, name, _GIVEN) for name, values in given.items()})
