"""Finds the tables that label a tree: given by the caller, named `metadata.*`, or lists that name its images."""

import os
import posixpath
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError, UsageError
from fastimg.options import Options
from fastimg.sources.files import exists, file_at, is_url, reading
from fastimg.sources.signatures import TABLE_EXTENSIONS, extension
from fastimg.sources.splits import SPLIT_WORDS
from fastimg.sources.trees.lists import Finder, Listing, listing_of, read_listing
from fastimg.sources.trees.members import LooseFiles, Member
from fastimg.sources.values import arrow_column
from fastimg.units import format_bytes

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_PROSE = ("readme", "license", "licence", "notice", "citation", "changelog", "copying")
_MOST_CANDIDATES = 32
_GIVEN = "metadata="


def is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower() in METADATA_NAMES


def is_table(name: str) -> bool:
    return extension(name) in TABLE_EXTENSIONS and not posixpath.basename(name).lower().startswith(_PROSE)


def beside(archive: str) -> list[str]:
    """Where the labels of an archive may lie outside it."""
    folder, name = os.path.split(archive)
    stem = name.partition(".")[0]
    return [
        os.path.join(folder, own) for own in (*METADATA_NAMES, f"{stem}.csv", f"{stem}.txt", f"{stem}.jsonl")
    ]


def loose_member(path: str, options: Options) -> Member:
    return Member(
        os.path.basename(path), file_at(path).size, LooseFiles(path, options.max_metadata_bytes), path
    )


def given_path(options: Options) -> str | None:
    path = os.fspath(options.metadata) if isinstance(options.metadata, str | os.PathLike) else None
    return path if path is None or is_url(path) else os.path.abspath(os.path.expanduser(path))


def given_listing(options: Options, members: list[Member], finder: Finder) -> Listing:
    given, path = options.metadata, given_path(options)
    if path is None:
        with reading(_GIVEN):
            found = listing_of(_as_table(given), _GIVEN, "", lambda name: finder.find(name, "") is not None)
    else:
        inside = [
            member for member in members if f"/{member.name}".endswith(f"/{given}") or member.place == path
        ]
        if not exists(path) and len(inside) != 1:
            raise SourceError(
                f"the metadata file {given} does not exist, on disk or as one file in the source"
            )
        on_disk = exists(path) and not any(member.place == path for member in inside)
        found = read_member(loose_member(path, options) if on_disk else inside[0], finder, options)
    if found is None:
        raise SourceError(f"the metadata {given!r:.200} names none of the images")
    return found


def read_member(member: Member, finder: Finder, options: Options) -> Listing | None:
    if member.size > options.max_metadata_bytes:
        raise SourceError(
            f"{member.full_name} has {format_bytes(member.size)}, over the limit of "
            f"{format_bytes(options.max_metadata_bytes)}; max_metadata_bytes= (--max-metadata-bytes) raises the limit"
        )
    return read_listing(member.read(), member.full_name, posixpath.dirname(member.name), finder)


def found_listings(
    tables: list[Member], unlabelled: list[Member], unsplit: list[Member], finder: Finder, options: Options
) -> list[Listing]:
    """Other lists are looked at only for images that no class folder labels, or that no folder splits."""
    if named := [member for member in tables if is_metadata(member.name)]:
        listings = [read_member(member, finder, options) for member in named]
        if None in listings:
            raise SourceError(
                f"{named[listings.index(None)].full_name} has no file_name column, and names no image"
            )
        return list(filter(None, listings))
    by_split = [
        member
        for member in tables
        if posixpath.basename(member.name).partition(".")[0].lower() in SPLIT_WORDS
    ]
    if not unlabelled and len(by_split) > 1:
        tables, unlabelled = by_split, unsplit
    if not unlabelled:
        return []
    holders = {member.name.rpartition("/")[0] for member in unlabelled}
    above = {
        "/".join(holder.split("/")[:depth]) for holder in holders for depth in range(holder.count("/") + 2)
    }
    near = [
        m
        for m in tables
        if (folder := posixpath.dirname(m.name)) in above or posixpath.dirname(folder) in above
    ]
    wanted, own_finder, listings = set(unlabelled), Finder(unlabelled), []
    for member in sorted(near, key=lambda member: member.name.count("/"))[:_MOST_CANDIDATES]:
        if "submission" in member.name.lower():  # a competition's example answers are no labels
            continue
        if (found := read_member(member, own_finder, options)) is not None:
            names = found.table[next(iter(found.name_columns.values()))][:200].to_pylist()
            if 2 * sum(finder.find(name, found.folder) in wanted for name in names) > len(names):
                listings.append(found)
    return list(filter(None, listings))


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
                for name in dict.fromkeys(n for row in rows for n in row)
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
