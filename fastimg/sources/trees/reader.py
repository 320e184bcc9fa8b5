"""The reader for folders of images and for archives."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from fastimg.decoding import other_formats
from fastimg.errors import SourceError
from fastimg.format.manifest import digest_of
from fastimg.options import Options
from fastimg.sources.files import FileSet, exists, read_file
from fastimg.sources.rows import Field, Part, Source, Split, wanted_fields
from fastimg.sources.sampling import spread_rows
from fastimg.sources.signatures import is_archive_name, is_image_file
from fastimg.sources.splits import split_in_name
from fastimg.sources.trees import doubts, metadata, tar, zip
from fastimg.sources.trees.annotated import Annotated
from fastimg.sources.trees.annotation_files import AnnotationFiles, unnamed_annotations
from fastimg.sources.trees.description import Tree, describe
from fastimg.sources.trees.fetching import FILE_NAME, direct_parts, streamed_parts
from fastimg.sources.trees.finder import Finder
from fastimg.sources.trees.joining import selections_of, tables_of
from fastimg.sources.trees.lists import Listing
from fastimg.sources.trees.masks import with_masks
from fastimg.sources.trees.members import (
    Container,
    LooseFiles,
    Member,
    StatedSplits,
    members_in,
    unify_spellings,
)
from fastimg.sources.trees.samples import GroupedFiles, group_samples, is_image
from fastimg.sources.trees.stated import stated_samples
from fastimg.sources.trees.table import Table
from fastimg.sources.trees.unused import account_for
from fastimg.sources.trees.voc_folder import voc_folder
from fastimg.units import listing


def claims(name: str) -> bool:
    return is_image_file(name) or is_archive_name(name)


def accepts(head: bytes, name: str) -> bool:
    return zip.accepts(head) or tar.accepts(head)


def read(files: FileSet, options: Options) -> Source:
    members, containers, stated = _list_members(files, options)
    if not (images := list(filter(is_image, members))):
        names = [member.name for member in members]
        raise SourceError(
            f"{files.name} has no images. It holds {listing(names)}{other_formats.explanation(names)}"
        )
    named, given = AnnotationFiles(members, options), options
    is_chosen = options.metadata is not None or bool(options.boxes and options.annotations)
    options = replace(options, annotations=None) if options.boxes else options
    has_table = is_chosen or any(metadata.is_metadata(member.name) for member in members)
    voc = None if options.layout or has_table else voc_folder(members, options)
    samples, lists = voc or (_samples(members, stated, options, has_table), [])
    samples.keep_order = files.keep_order
    tree = Tree(samples, stated, has_classes=bool(has_table or options.layout or not options.annotations))
    finder = Finder(images, samples.columns.get("mask", ()), files.name)
    annotated = Annotated(named, tree, files.name, options) if options.annotations else None
    unused = [member for member in samples.unused if member not in named.used]

    nearby = [
        path for archive in containers[1:] if files.look_beside for path in metadata.beside(archive.path)
    ]
    nearby, listings, passed_over = list(dict.fromkeys(nearby)), list[Listing](), list[Listing]()
    if is_chosen:
        listings = metadata.given_listings(given, named, finder)
    elif not samples.in_archive_order and not voc:
        beside = [metadata.loose_member(path, options) for path in nearby if not has_table and exists(path)]
        listings, passed_over = metadata.found_listings([*unused, *beside], tree, finder, options)

    lists += selections_of(listings, tree, finder)
    by_annotations = annotated.selections if annotated else []
    lists_choose = has_table or (bool(lists) and not any(own.split for own in by_annotations))
    description = describe(
        tree,
        *((lists, by_annotations) if lists_choose else (by_annotations, lists)),
        [tree.row_of[image] for image in annotated.entries]
        if annotated and not has_table
        else range(len(tree.leads)),
        is_named_by_caller=files.is_named_by_caller,
        is_complete=is_chosen or (lists_choose and voc is not None),
    )
    tables = tables_of(description, tree, options)
    tables = annotated.added_to(tables, are_chosen=lists_choose) if annotated else tables

    is_stated = bool(options.layout or options.annotations or options.boxes)
    warnings = [*(warning for container in containers for warning in container.warnings), *tree.warnings]
    warnings += [*doubts.numbered_classes(tree, tables.values()), *doubts.copies(tables.values())]
    warnings += () if listings or is_stated or voc else doubts.other_readings(tree, tables)
    warnings += filter(None, [metadata.unused_lists(passed_over, tree, finder)])
    read_lists = {name_list.origin for name_list in (*listings, *passed_over)}
    used = set(_members_of(tables.values())) if listings else set()
    if not annotated and options.boxes is None:
        sidecars = (
            cell
            for name in ("json", "xml", "txt")
            for cell in samples.columns.get(name, ())
            if not options.layout
        )
        with_boxes, box_warnings = unnamed_annotations([*unused, *members_in(sidecars)], tree.leads)
        used.update(with_boxes)
        warnings += box_warnings
        is_stated |= bool(box_warnings)  # class lists and the like go with those
    unused = [member for member in unused if member.full_name not in read_lists and member not in used]
    notes, unused_warnings = account_for(unused, tree, tables, is_stated=is_chosen or is_stated)
    joined = _digest(listings, tables) if listings or annotated else ""

    splits = {}
    for name, table in tables.items():
        splits[name] = _split(table, options)
        if options.limit is not None and len(table) > options.limit:
            tables[name] = table.sample(spread_rows(len(table), options.limit))
            splits[name] = splits[name].sampled(options.limit)

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        chosen = {
            name: (tables[name], wanted_fields(splits[name].fields, options.columns)) for name in wanted
        }
        if any(container.is_stream for container in containers):
            yield from streamed_parts(chosen, containers)
        else:
            for name, (table, fields) in chosen.items():
                yield from direct_parts(name, table, fields)

    paths = list(dict.fromkeys([*nearby, *named.watched]))
    return Source(files.name, splits, parts, paths=paths, joined=joined).reporting(
        dict.fromkeys([*tree.notes, *notes]), dict.fromkeys([*warnings, *unused_warnings])
    )


def _samples(members: list[Member], stated: StatedSplits, options: Options, has_table: bool) -> GroupedFiles:
    if options.layout:
        return stated_samples(members, options.layout, stated)
    samples = group_samples(members, by_key=not has_table and not options.annotations)
    return samples if has_table else with_masks(samples)


def _split(table: Table, options: Options) -> Split:
    wants_names = FILE_NAME in (options.columns or ()) and all(
        field.name != FILE_NAME for field in table.fields
    )
    size = sum(member.size for member in _members_of([table]))
    return Split(
        [*table.fields, *([Field(FILE_NAME)] if wants_names else [])], len(table), size, origin=table.origin
    )


def _members_of(tables: Collection[Table]) -> Iterator[Member]:
    return members_in(cell for table in tables for column in table.files.values() for cell in column)


def _digest(listings: list[Listing], tables: dict[str | None, Table]) -> str:
    files = [
        [name, "\0".join(member.name for member in _members_of([table]))] for name, table in tables.items()
    ]
    return digest_of([[name_list.place.name for name_list in listings], files])


def _list_members(files: FileSet, options: Options) -> tuple[list[Member], list[Container], StatedSplits]:
    loose = LooseFiles(files.name, options.max_member_bytes, encoding=options.encoding)
    containers: list[Container] = [loose]
    members: list[Member] = []
    stated: StatedSplits = {}
    for split, split_files in files.splits.items():
        for file in split_files:
            if files.has_loose_images:
                members.append(Member(loose.decoded(file.name), file.size, loose, file.path))
                if split is not None:
                    stated[members[-1]] = split
                continue
            archive = (zip.Zip if zip.accepts(read_file(file.path, 4)) else tar.Tar)(file, options)
            containers.append(archive)
            stated[archive] = split
            members += archive.members(file, options.max_metadata_bytes)
    members += [Member(loose.decoded(file.name), file.size, loose, file.path) for file in files.tables]
    unify_spellings(members)
    if len(containers) > 2 and not options.layout:
        _drop_wrappers(members)
    return members, containers, stated


def _drop_wrappers(members: list[Member]) -> None:
    """Removes the top folder where each archive has its own around the classes: `part1/cat`, `part2/cat`."""
    tops: dict[Container, set[str]] = {}
    seconds: dict[Container, set[str]] = {}
    for container, folder in {(member.container, member.folder) for member in members if is_image(member)}:
        top, second, *_ = [*folder.split("/"), ""]
        tops.setdefault(container, set()).add(top)
        seconds.setdefault(container, set()).add(second)
    wrapped = (
        len(tops) > 1
        and all(len(folders) == 1 for folders in tops.values())
        and len(set().union(*tops.values())) > 1
    )
    if (
        wrapped
        and not any("" in folders for folders in seconds.values())
        and any(len(folders) > 1 for folders in seconds.values())
    ):
        for member in members:
            (top,) = tops.get(member.container, {""})
            if split_in_name(top) is None:
                member.name = member.name.removeprefix(f"{top}/")
