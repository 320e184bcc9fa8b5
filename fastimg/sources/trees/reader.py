"""The reader for folders of images and for archives."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.files import FileSet, exists, read_file
from fastimg.sources.rows import Field, Part, Source, Split, wanted_fields
from fastimg.sources.signatures import IMAGE_EXTENSIONS, extension, is_archive_name
from fastimg.sources.splits import split_in_name
from fastimg.sources.trees import metadata, tar, zip
from fastimg.sources.trees.fetching import FILE_NAME, direct_parts, streamed_parts
from fastimg.sources.trees.layout import Layout, Table
from fastimg.sources.trees.lists import Finder
from fastimg.sources.trees.members import Container, LooseFiles, Member, members_in
from fastimg.sources.trees.samples import Samples, group_samples, is_image
from fastimg.units import counted, listing


def claims(name: str) -> bool:
    return extension(name) in IMAGE_EXTENSIONS or is_archive_name(name)


def accepts(head: bytes, name: str) -> bool:
    return zip.accepts(head) or tar.accepts(head)


def read(files: FileSet, options: Options) -> Source:
    source = Source(files.name, {}, lambda wanted: _parts(tables, containers, source, wanted, options))
    members, containers, stated_splits = _list_members(files, options)
    images = [member for member in members if is_image(member)]
    if not images:
        raise SourceError(
            f"{files.name} has no images. It holds {listing(member.name for member in members)}"
        )

    nearby = (
        [path for own in containers[1:] for path in metadata.beside(own.path)] if files.look_beside else []
    )
    source.paths += dict.fromkeys([*nearby, *filter(None, [metadata.given_path(options)])])
    has_table = options.metadata is not None or any(metadata.is_metadata(member.name) for member in members)
    samples = group_samples(members, by_key=not has_table)
    samples.keep_order = files.keep_order
    layout = Layout(samples, stated_splits)

    candidates = [member for member in samples.unused if metadata.is_table(member.name)]
    if not has_table and not samples.in_archive_order:
        candidates += [metadata.loose_member(path, options) for path in dict.fromkeys(nearby) if exists(path)]
    finder, listings = None, []
    if options.metadata is not None:
        finder = Finder(images, samples.columns.get("mask", ()))
        listings = [metadata.given_listing(options, members, finder)]
    elif candidates and not samples.in_archive_order:
        finder = Finder(images, samples.columns.get("mask", ()))
        listings = metadata.found_listings(candidates, layout.unlabelled(), layout.unsplit(), finder, options)
    tables = layout.tables(listings, finder, chosen=options.metadata is not None)

    for split, table in tables.items():
        fields = [
            replace(own, mask=True) if own.name == "mask" and own.kind == "image" else own
            for own in table.fields
        ]
        if FILE_NAME in (options.columns or ()) and all(own.name != FILE_NAME for own in fields):
            fields.append(Field(FILE_NAME))
        cells = (cell for column in table.files.values() for cell in column)
        size = sum(member.size for member in members_in(cells))
        source.splits[split] = Split(fields, len(table), size)
    origins = {own.origin for own in listings}
    source.notes += [f"joined {origin}" for origin in sorted(origins)] + layout.notes
    source.warnings += [warning for own in containers for warning in own.warnings] + layout.warnings
    _report_unused([member for member in samples.unused if member.full_name not in origins], samples, source)
    return source


def _list_members(
    files: FileSet, options: Options
) -> tuple[list[Member], list[Container], dict[Any, str | None]]:
    containers: list[Container] = [LooseFiles(files.name, options.max_member_bytes)]
    members: list[Member] = []
    stated: dict[Any, str | None] = {}
    for split, own_files in files.splits.items():
        for file in own_files:
            if files.has_loose_images:
                members.append(Member(file.name, file.size, containers[0], file.path))
                if split is not None:
                    stated[members[-1]] = split
                continue
            kind = zip.Zip if zip.accepts(read_file(file.path, 4)) else tar.Tar
            archive = kind(file, options.max_member_bytes)
            containers.append(archive)
            stated[archive] = split
            members += archive.members(file, options.max_metadata_bytes)
    members += [Member(file.name, file.size, containers[0], file.path) for file in files.tables]
    _drop_wrappers(members)
    return members, containers, stated


def _drop_wrappers(members: list[Member]) -> None:
    """Shards that each wrap the same class folders in a folder of their own, like `part1/cat` and `part2/cat`."""
    tops: dict[Container, set[str]] = {}
    seconds: dict[Container, set[str]] = {}
    for container, folder in {
        (member.container, member.name.rpartition("/")[0]) for member in members if is_image(member)
    }:
        top, second, *_ = [*folder.split("/"), ""]
        tops.setdefault(container, set()).add(top)
        seconds.setdefault(container, set()).add(second)
    wrapped = (
        len(tops) > 1 and all(len(own) == 1 for own in tops.values()) and len(set().union(*tops.values())) > 1
    )
    if (
        wrapped
        and not any("" in own for own in seconds.values())
        and any(len(own) > 1 for own in seconds.values())
    ):
        for member in members:
            (top,) = tops.get(member.container, {""})
            if split_in_name(top) is None:
                member.name = member.name.removeprefix(f"{top}/")


def _report_unused(unused: list[Member], samples: Samples, source: Source) -> None:
    endings = {extension(name) or name for name in samples.columns}
    orphans = [member.name for member in unused if is_image(member) or extension(member.name) in endings]
    if orphans:
        source.warnings.append(
            f"left out {counted(len(orphans), 'file')} with no image to go with: {listing(orphans, 3)}"
        )
    if len(unused) > len(orphans):
        others = set(orphans)
        names = listing((member.name for member in unused if member.name not in others), 3)
        source.notes.append(f"did not use {counted(len(unused) - len(orphans), 'other file')}: {names}")


def _parts(
    tables: dict[str | None, Table],
    containers: list[Container],
    source: Source,
    wanted: Collection[str | None],
    options: Options,
) -> Iterator[Part]:
    chosen = {
        split: (tables[split], wanted_fields(source.splits[split].fields, options.columns))
        for split in wanted
    }
    if any(container.is_stream for container in containers):
        yield from streamed_parts(chosen, containers)
    else:
        for split, (table, fields) in chosen.items():
            yield from direct_parts(split, table, fields)
