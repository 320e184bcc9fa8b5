"""Opens a source that is given as paths or URLs: picks the reader by the files' content, and runs it."""

import os
from collections.abc import Sequence
from dataclasses import replace

from fastimg.decoding import other_formats
from fastimg.errors import SourceError, UsageError
from fastimg.options import MODES, Options
from fastimg.sources import idx, numpy_files
from fastimg.sources.annotations.yolo import is_yaml
from fastimg.sources.combining import relabelled, with_modes
from fastimg.sources.data_files import FILE_READERS, FileReader, are_images, choose_files
from fastimg.sources.file_types import is_table, looks_like_image
from fastimg.sources.files import File, FileSet, file_at, is_folder, names_below_top, read_file, require, walk
from fastimg.sources.huggingface.card import partial_split_warnings
from fastimg.sources.identity import files_under, stamp_of
from fastimg.sources.rows import Source
from fastimg.sources.splits import SPLIT_WORDS, group_by_split
from fastimg.sources.tables import arrow, parquet
from fastimg.sources.trees import reader as trees
from fastimg.sources.trees import tar_archive
from fastimg.system.units import listing

_HEAD_BYTES = 1 << 14


def read_paths(paths: Sequence[str], options: Options) -> Source:
    if len(paths) == 1 and is_yaml(paths[0]) and os.path.isfile(paths[0]):  # YOLO's way to name a dataset
        return read_paths([os.path.dirname(paths[0])], replace(options, annotations=((None, paths[0]),)))
    source = read_files(*_choose(paths, options))
    has_images = any(field.kind != "value" for field in source.all_fields())
    if options.boxes and not has_images and all(is_table(path) and os.path.isfile(path) for path in paths):
        # Tables of boxes that have only their images' names are about the folder that they are in.
        folder = os.path.commonpath(list(map(os.path.dirname, paths)))
        return read_paths([folder], replace(options, annotations=tuple((None, path) for path in paths)))
    return _with_file_identity(source, paths)


def read_trees_together(groups: list[tuple[str | None, list[str]]], options: Options) -> Source | None:
    """Reads several image folders or archives as one tree, so that they share one list of classes.

    Each group is a split's name, or None if the caller gave none, and its paths. Returns None for any other
    files.
    """
    name = ", ".join(paths[0] for _, paths in groups)
    whole = FileSet(name, {}, splits_are_given=groups[0][0] is not None)
    kinds = set()
    for split, paths in groups:
        if len(paths) > 1 and any(map(is_folder, paths)):
            return None
        files = _choose(paths, options)[0]
        group_files, are_loose = files.all(), files.has_loose_images
        kinds.add(are_loose)
        if len(kinds) > 1 or not (are_loose or all(_reader_of(file) is trees for file in group_files)):
            return None
        folder = os.path.basename(paths[0].rstrip("/"))
        if split is None and are_loose and folder.lower() in SPLIT_WORDS:
            split = folder.lower()
        elif split is None and are_loose and not any("/" in file.name for file in group_files):
            group_files = [replace(file, name=f"{folder}/{file.name}") for file in group_files]
        is_stated = options.layout or options.annotations
        if not is_stated and any(is_table(file.name) for file in (*group_files, *files.tables)):
            return None  # names in lists are relative to their own root
        whole.splits.setdefault(split, []).extend(group_files)
        whole.has_loose_images = are_loose
        whole.notes += files.notes
        whole.warnings += files.warnings
    return _with_file_identity(read_files(whole, options), [path for _, paths in groups for path in paths])


def _choose(paths: Sequence[str], options: Options) -> tuple[FileSet, Options]:
    for path in paths:
        require(path)
    if len(paths) > 1 or not is_folder(paths[0]):
        return _named_files(paths, options)
    files = walk(paths[0])
    return arrow.saved_dataset(paths[0], files) or choose_files(paths[0], files, options), options


def _with_file_identity(source: Source, paths: Sequence[str]) -> Source:
    """Makes the source's identity follow the files under `paths`, so that a cache notices changes."""
    watched = [*paths, *source.paths]
    identity = source.identity if source.links_files else lambda: stamp_of(files_under(watched))
    return replace(source, paths=watched, is_only_files=True, identity=identity)


def read_files(files: FileSet, options: Options) -> Source:
    if not files.all():
        raise SourceError(f"{files.name} has no data files")
    readers = {} if files.has_loose_images else {_reader_of(file): file.path for file in files.all()}
    if len(readers) > 1:
        examples = listing(readers.values())
        raise SourceError(f"these files are of different kinds, and can't be converted together: {examples}")
    reader = next(iter(readers), trees)
    if (options.metadata is not None or options.layout) and reader is not trees:
        option = "layout" if options.layout else "metadata"
        raise UsageError(f"{option}= selects and labels image files, and {files.name} is a table")
    if options.annotations and reader is not trees:
        advice = "boxes= marks its boxes"
        raise UsageError(f"annotations= goes with image files, and {files.name} is a table. {advice}")
    source = _apply_card_features(reader.read(files, options), files)
    return source.reporting(files.notes, [*files.warnings, *partial_split_warnings(files.all())])


def _apply_card_features(source: Source, files: FileSet) -> Source:
    """Applies the card's image modes and class names, where the reader hasn't done so."""
    fields = source.all_fields()
    for name, feature in {**files.features, **files.config_features}.items():
        if (field := next((field for field in fields if field.name == name), None)) is None:
            continue
        if field.kind == "image" and (mode := feature.get("mode")) and mode in MODES:
            source = with_modes(source, {name: mode})
        elif field.kind == "value" and (names := tuple(feature.get("names", ()))) and field.classes != names:
            # `datasets` numbers class folders in the order of their names, whatever `dataset_info` says.
            is_numbered = field.classes is not None and name not in files.config_features
            source = source if is_numbered else relabelled(source, name, names, "the card's classes")
    return source


def _named_files(paths: Sequence[str], options: Options) -> tuple[FileSet, Options]:
    """For files that the caller listed. A single table among images or archives becomes `metadata=`."""
    name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    files = list(map(file_at, paths, names_below_top(paths)))
    tables = [file for file in files if is_table(file.name)]
    if len(tables) == 1 and options.metadata is None and any(trees.claims(file.name) for file in files):
        files.remove(tables[0])
        options = replace(options, metadata=tables[0].path)
    if are_images(files) and looks_like_image(read_file(files[0].path, 64)):
        return FileSet(name, {None: files}, has_loose_images=True, keep_order=True), options
    keep_strays = bool(options.layout or options.annotations)
    named = group_by_split(name, files, named_by_user=True, keep_strays=keep_strays)
    return replace(named, look_for_tables=True), options


def _reader_of(file: File) -> FileReader:
    """Picks a file's reader by its first bytes, or raises an error that says what the file is."""
    head = read_file(file.path, _HEAD_BYTES)
    other = other_formats.by_name(file.name) or other_formats.by_content(head)
    if (cause := other_formats.not_data(head)) is None and other is not None and not _is_misnamed(head):
        cause = f"it is {other}"
    elif cause is None:
        for reader in FILE_READERS:
            if reader.accepts(head, file.name):
                return reader
        cause = f"it is in no format that fastimg reads, and starts with {head[:16]!r}"
    raise SourceError(f"{file.path} is not a dataset: {cause}")


def _is_misnamed(head: bytes) -> bool:
    """Whether the content is a dataset's, whatever the name says.

    Zips and text don't count, as checkpoints, spreadsheets and SVGs are those too.
    """
    readers = (parquet, arrow, idx, numpy_files)
    return any(reader.accepts(head, "") for reader in readers) or tar_archive.accepts(head)
