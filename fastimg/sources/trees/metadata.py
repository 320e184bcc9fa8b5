"""Finds the tables that label a tree: given by the caller, named `metadata.*`, or lists that name its images."""

import os
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError, UsageError
from fastimg.network.filesystems import without_query
from fastimg.options import Options
from fastimg.sources.files import file_at, reading
from fastimg.sources.objects.values import arrow_column
from fastimg.sources.signatures import TABLE_EXTENSIONS, extension, stem_of
from fastimg.sources.splits import SPLIT_WORDS, usual_name
from fastimg.sources.text import NotText
from fastimg.sources.trees.annotation_files import AnnotationFiles, on_disk
from fastimg.sources.trees.description import Tree
from fastimg.sources.trees.finder import Finder, Place
from fastimg.sources.trees.folders import Meaning
from fastimg.sources.trees.lists import Listing, listing_of, read_listing
from fastimg.sources.trees.members import LooseFiles, Member, contents_of
from fastimg.sources.trees.unused import is_prose
from fastimg.units import listing

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_MAX_CANDIDATES = 32
_GIVEN = "metadata="


def is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower() in METADATA_NAMES


def is_table(name: str) -> bool:
    return extension(name) in TABLE_EXTENSIONS and not is_prose(name)


def beside(archive: str) -> list[str]:
    """The paths next to an archive at which its labels may be."""
    if without_query(archive) != archive:  # a signed URL gives access to that file alone
        return []
    folder, name = os.path.split(archive)
    stem = name.partition(".")[0]
    return [
        os.path.join(folder, sidecar)
        for sidecar in (*METADATA_NAMES, f"{stem}.csv", f"{stem}.txt", f"{stem}.jsonl")
    ]


def loose_member(path: str, options: Options) -> Member:
    return Member((file := file_at(path)).name, file.size, LooseFiles(path, options.max_metadata_bytes), path)


def given_path(options: Options) -> str | None:
    return on_disk(os.fspath(options.metadata)) if isinstance(options.metadata, str | os.PathLike) else None


def given_listings(options: Options, files: AnnotationFiles, finder: Finder) -> list[Listing]:
    """The tables that the caller gave: as `metadata=`, or with `boxes=` as `annotations=`."""
    given, listings = options.metadata, dict[str, Listing | None]()
    names = (
        [(None, os.fspath(given))] if given_path(options) else options.annotations if options.boxes else None
    )
    if not names:
        with reading(_GIVEN):
            listings[f"{given!r:.200}"] = listing_of(_as_table(given), Place(_GIVEN), finder)
    for split, member in ((split, member) for split, name in names or () for member in files.named(name)):
        listings[member.full_name] = (own := read_member(member, finder, options)) and replace(
            own, given_split=split
        )
    for origin in (origin for origin, own in listings.items() if own is None):
        raise SourceError(f"the metadata {origin} names none of the images")
    return list(filter(None, listings.values()))


def read_member(member: Member, finder: Finder, options: Options) -> Listing | None:
    ((origin, content),) = contents_of([member], options.max_metadata_bytes)
    return read_listing(content, Place(origin, member.name, member.container), finder, options.encoding)


def found_listings(
    files: list[Member], tree: Tree, finder: Finder, options: Options
) -> tuple[list[Listing], list[Listing]]:
    """The lists to join, and the others that name images.

    A `metadata.*` is always joined. Any other list is joined if it names images that have no label otherwise. Lists
    that are named after splits are also joined where the folders don't give those splits.
    """
    tables = [member for member in files if is_table(member.name)]
    if named := [member for member in tables if is_metadata(member.name)]:
        listings = [read_member(member, finder, options) for member in named]
        if None in listings:
            raise SourceError(f"{named[listings.index(None)].full_name} has no row that names an image")
        return list(filter(None, listings)), []
    # A file with an image's own name is about that image, as YOLO's boxes are, whatever its numbers look like.
    stems = {stem_of(lead.name) for lead in tree.leads} - SPLIT_WORDS.keys() if tables else set()
    tables = [
        table
        for table in tables
        if stem_of(table.name) not in stems and "submission" not in table.name.lower()
    ]
    if options.layout or not tables:
        return [], []
    tables.sort(key=lambda member: member.name.count("/"))

    rows = zip(tree.leads, tree.meanings, strict=True)
    wanted = [] if options.annotations else [lead for lead, meaning in rows if not meaning.label]
    joined, among_wanted = {}, finder.among(wanted)
    for member in _near(tables, wanted)[:_MAX_CANDIDATES]:
        with suppress(NotText):
            name_list = read_member(member, among_wanted, options)
            if name_list and _share_known(name_list, among_wanted) >= 0.5:
                joined[member] = name_list
    others = {}
    for member in [table for table in tables if table not in joined][:_MAX_CANDIDATES]:
        with suppress(SourceError):  # it may be about anything
            if (name_list := read_member(member, finder, options)) and _share_known(name_list, finder):
                others[member] = name_list
    if options.annotations:  # they give the labels, so only plain lists of a split's images count
        others = {member: own for member, own in others.items() if own.split and own.table.num_columns == 1}
    by_split = {
        member: others[member]
        for member in (others if options.annotations else _near(list(others), tree.leads))
        if posixpath.basename(member.name).partition(".")[0].lower() in SPLIT_WORDS
        and _share_known(others[member], finder) >= 0.5
    }
    if (
        not joined
        and len(by_split) > 1
        and any(_moves_images(own, _meanings(own, tree, finder)) for own in by_split.values())
    ):
        joined = by_split
    return list(joined.values()), [own for member, own in others.items() if member not in joined]


def _meanings(name_list: Listing, tree: Tree, finder: Finder) -> list[Meaning | None]:
    """What the folders say of each row's image. Empty if the names have several readings."""
    names = list(map(str, name_list.table[next(iter(name_list.name_columns.values()))].to_pylist()))
    with suppress(SourceError):
        member_of = finder.find(names, name_list.place)
        return [tree.meaning_of(member_of[name]) if name in member_of else None for name in names]
    return []


def _moves_images(name_list: Listing, meanings: list[Meaning | None]) -> bool:
    """Whether the list's name puts some image in another split than its folder does."""
    splits = {usual_name(meaning.split) for meaning in meanings if meaning}
    return name_list.split is not None and bool(splits - {usual_name(name_list.split)})


def _near(tables: list[Member], images: list[Member]) -> list[Member]:
    """The tables in a folder above some of the images, or one level down from there."""
    holders = [folder.split("/") for folder in {member.folder for member in images}]
    above = {"/".join(pieces[:depth]) for pieces in holders for depth in range(len(pieces) + 1)}
    return [
        member for member in tables if member.folder in above or posixpath.dirname(member.folder) in above
    ]


def _share_known(name_list: Listing, finder: Finder) -> float:
    """The fraction of a list's first names that are images."""
    names = name_list.first_names()
    return sum(finder.knows(name, name_list.place) for name in names) / max(len(names), 1)


def unused_lists(listings: list[Listing], tree: Tree, finder: Finder) -> str | None:
    """A warning for the lists that say more than the folders do."""

    def adds_information(name_list: Listing) -> bool:
        if not (meanings := _meanings(name_list, tree, finder)) or _moves_images(name_list, meanings):
            is_everything = name_list.table.num_columns == 1 and sum(map(bool, meanings)) >= len(tree.leads)
            return not (name_list.split == "train" and tree.splits == {None} and is_everything)
        folders = [meaning and (meaning.split, meaning.label) for meaning in meanings]
        has_labels = any(meaning and meaning.label for meaning in meanings)
        for title in set(name_list.table.column_names) - {next(iter(name_list.name_columns.values()))}:
            pairs = zip(folders, map(str, name_list.table[title].to_pylist()), strict=True)
            if not has_labels or len({pair for pair in pairs if pair[0]}) > len(set(filter(None, folders))):
                return True
        return False

    if informative := [name_list.place.name for name_list in listings if adds_information(name_list)]:
        return (
            f"did not use {listing(informative, 3)}, with names of the images and more than their folders say. "
            "To take the rows, labels or splits from a list, give it as metadata= (--metadata)"
        )
    tree.notes += [
        f"did not use {name_list.origin}, which says no more than the folders" for name_list in listings
    ]
    return None


def _as_table(given: Any) -> pa.Table:
    if isinstance(given, pa.Table):
        return given
    if hasattr(given, "__arrow_c_stream__"):
        return pa.table(given)
    if not isinstance(given, Mapping):
        rows = list(given)
        if all(isinstance(row, Mapping) for row in rows):
            given = {
                name: [row.get(name) for row in rows]
                for name in dict.fromkeys(name for row in rows for name in row)
            }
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
