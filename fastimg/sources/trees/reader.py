"""The reader for folders and archives of images. The package's docstring lists its steps."""

from collections.abc import Collection, Iterator

from fastimg.decoding import other_formats
from fastimg.errors import SourceError
from fastimg.format.manifest import digest_of
from fastimg.options import Options
from fastimg.sources.combining import spread_rows
from fastimg.sources.file_types import is_archive_name, is_image_file, is_metadata
from fastimg.sources.files import File, FileSet, read_file
from fastimg.sources.rows import Field, Part, Source, Split, wanted_fields
from fastimg.sources.splits import split_in_name
from fastimg.sources.trees import layout_warnings, metadata, tar_archive, zip_archive
from fastimg.sources.trees.annotation_files import AnnotationFiles
from fastimg.sources.trees.annotation_join import AnnotationJoin
from fastimg.sources.trees.containers import (
    Container,
    KnownSplits,
    LooseFiles,
    Member,
    is_image,
    members_in,
    unify_spellings,
)
from fastimg.sources.trees.file_grouping import GroupedFiles, group_samples
from fastimg.sources.trees.layout_patterns import samples_from_layout
from fastimg.sources.trees.mask_detection import with_masks
from fastimg.sources.trees.metadata import MetadataTable
from fastimg.sources.trees.name_resolver import NameResolver
from fastimg.sources.trees.parts import FILE_NAME, direct_parts, streamed_parts
from fastimg.sources.trees.split_assignment import assign_splits
from fastimg.sources.trees.table_building import build_tables, listed_rows_of
from fastimg.sources.trees.tree import SplitTable, Tree
from fastimg.sources.trees.unused_files import report_unused_files
from fastimg.sources.trees.voc_yolo_folders import read_voc_folder
from fastimg.system.units import listing


def claims(name: str) -> bool:
    return is_image_file(name) or is_archive_name(name)


def accepts(head: bytes, name: str) -> bool:
    return zip_archive.accepts(head) or tar_archive.accepts(head)


def read(files: FileSet, options: Options) -> Source:
    members, containers, stated = _list_members(files, options)
    if not (images := list(filter(is_image, members))):
        explanation = other_formats.explanation([member.name for member in members])
        raise SourceError(f"{files.name} has no images. It holds {listing(members)}{explanation}")
    # With boxes=, annotations= names tables, as metadata= does.
    has_given_table = options.metadata is not None or bool(options.boxes and options.annotations)
    has_annotations = bool(options.annotations and not options.boxes)
    has_table = has_given_table or any(is_metadata(member.name) for member in members)

    # Group the files into samples, and infer splits and classes from their paths.
    voc = None if options.layout or has_table else read_voc_folder(members, options)
    samples, lists = voc or (_samples(members, stated, options, has_table), [])
    samples.keep_order = files.keep_order
    has_classes = bool(has_table or options.layout or not has_annotations)
    tree = Tree(samples, stated, has_classes=has_classes, splits_are_given=files.splits_are_given)
    tree.warnings[:0] = (warning for container in containers for warning in container.warnings)

    # Read the annotations and tables, which override the paths.
    annotation_files = AnnotationFiles(members, options)
    resolver = NameResolver(images, samples.columns.get("mask", ()), files.name)
    annotations = AnnotationJoin(annotation_files, tree, files.name, options) if has_annotations else None
    label_tables = metadata.given_metadata(options, annotation_files, resolver) if has_given_table else []
    if not (has_given_table or samples.in_archive_order or voc):
        archives = containers[1:] if files.look_for_tables and not has_table else []
        label_tables = metadata.discover_metadata(annotation_files, archives, tree, resolver, options)
    lists += listed_rows_of(label_tables, tree, resolver)

    # Either the tables or the annotations select the rows. The other only contributes splits.
    lists_select_rows = annotations is None or has_table or (bool(lists) and not annotations.states_splits)
    statements = [lists, annotations.row_lists if annotations else []]
    row_lists, others = statements if lists_select_rows else statements[::-1]
    rest = annotations.rows() if annotations and not has_table else range(len(tree.photos))
    is_complete = has_given_table or bool(lists_select_rows and voc)
    assignment = assign_splits(tree, row_lists, others, rest, is_complete=is_complete)
    tables = build_tables(assignment, tree, options)
    if annotations:
        annotations.add_to(tables, lists_select_rows=lists_select_rows)

    tree.warnings += layout_warnings.numbered_classes(tree, tables.values())
    tree.warnings += layout_warnings.duplicate_images(tables.values())
    labels_are_given = bool(has_given_table or options.layout or options.annotations or options.boxes)
    if not (label_tables or labels_are_given or voc):
        tree.warnings += layout_warnings.misread_folders(tree, tables)
    used = annotation_files.used.union(_members_of(tables.values()) if label_tables else ())
    unused = [member for member in samples.unused if member not in used]
    report_unused_files(unused, tree, tables, options, labels_are_given)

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

    joined = _digest(label_tables, tables) if label_tables or annotations else ""
    source = Source(
        files.name, splits, parts, paths=list(dict.fromkeys(annotation_files.watched)), joined=joined
    )
    return source.reporting(dict.fromkeys(tree.notes), dict.fromkeys(tree.warnings))


def _samples(members: list[Member], stated: KnownSplits, options: Options, has_table: bool) -> GroupedFiles:
    if options.layout:
        return samples_from_layout(members, options.layout, stated)
    samples = group_samples(members, by_key=not has_table and not options.annotations)
    return samples if has_table else with_masks(samples)


def _split(table: SplitTable, options: Options) -> Split:
    wants_names = FILE_NAME in (options.columns or ()) and FILE_NAME not in (table.files | table.values)
    size = sum(member.size for member in _members_of([table]))
    return Split([*table.fields, *[Field(FILE_NAME)] * wants_names], len(table), size, origin=table.origin)


def _members_of(tables: Collection[SplitTable]) -> Iterator[Member]:
    return members_in(cell for table in tables for column in table.files.values() for cell in column)


def _digest(label_tables: list[MetadataTable], tables: dict[str | None, SplitTable]) -> str:
    files = [[split, "\0".join(member.name for member in _members_of([tables[split]]))] for split in tables]
    return digest_of([[table.location.name for table in label_tables], files])


def _list_members(files: FileSet, options: Options) -> tuple[list[Member], list[Container], KnownSplits]:
    loose = LooseFiles(files.name, options.max_member_bytes, encoding=options.encoding)
    containers: list[Container] = [loose]
    members: list[Member] = []
    stated: KnownSplits = {}
    for split, split_files in files.splits.items():
        for file in split_files:
            if files.has_loose_images:
                members.append(Member(loose.decoded(file.name), file.size, loose, file.path))
                if split is not None:
                    stated[members[-1]] = split
                continue
            archive, archive_members = _list_archive(file, options)
            containers.append(archive)
            stated[archive] = split
            members += archive_members
    members += [Member(loose.decoded(file.name), file.size, loose, file.path) for file in files.tables]
    unify_spellings(members)
    if len(containers) > 2 and not options.layout:
        _drop_wrappers(members)
    return members, containers, stated


def _list_archive(file: File, options: Options) -> tuple[Container, list[Member]]:
    if zip_archive.accepts(read_file(file.path, 4)):
        archive = zip_archive.Zip(file.path, options.max_member_bytes, encoding=options.encoding)
        return archive, archive.members()
    tar = tar_archive.Tar(file, options)
    return tar, tar.members(file, options.max_metadata_bytes)


def _drop_wrappers(members: list[Member]) -> None:
    """Removes the top folder where each archive has its own around the classes: `part1/cat`, `part2/cat`."""
    tops: dict[Container, set[str]] = {}
    seconds: dict[Container, set[str]] = {}
    for container, folder in {(member.container, member.folder) for member in members if is_image(member)}:
        top, second, *_ = [*folder.split("/"), ""]
        tops.setdefault(container, set()).add(top)
        seconds.setdefault(container, set()).add(second)
    each_has_one = set(map(len, tops.values())) == {1} and len(set().union(*tops.values())) > 1
    if each_has_one and "" not in set().union(*seconds.values()) and max(map(len, seconds.values())) > 1:
        for member in members:
            (top,) = tops.get(member.container, {""})
            if split_in_name(top) is None:
                member.name = member.name.removeprefix(f"{top}/")
