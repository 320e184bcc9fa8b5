"""From paths to a source: finds the data files, and picks their reader by content."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastimg.errors import SourceError, UsageError
from fastimg.options import Options
from fastimg.sources import arrow, idx, numpy_files, parquet, text_tables
from fastimg.sources.card import Card
from fastimg.sources.files import (
    File,
    FileSet,
    exists,
    file_at,
    is_folder,
    names_below_top,
    not_data,
    read_file,
    walk,
)
from fastimg.sources.identity import files_under, stamp_of
from fastimg.sources.rows import Source
from fastimg.sources.signatures import IMAGE_EXTENSIONS, extension, is_archive_name, looks_like_image
from fastimg.sources.splits import SPLIT_WORDS, group_by_split, missing_shards, split_in_name
from fastimg.sources.trees import reader as trees
from fastimg.sources.trees.metadata import is_metadata, is_table
from fastimg.units import listing

# Each has claims(name), accepts(head, name) and read(files, options). In a mixed folder the first wins.
FILE_READERS: tuple[Any, ...] = (parquet, arrow, idx, numpy_files, trees, text_tables)
_HEAD_BYTES = 1 << 14
_MOST_ILLUSTRATIONS = 20


def read_paths(paths: Sequence[str], options: Options) -> Source:
    return _watching(read_files(*_choose(paths, options)), paths)


def read_trees_together(groups: list[tuple[str | None, list[str]]], options: Options) -> Source | None:
    """Image folders, or archives, as one tree, so that all get one list of classes. None for other files.

    Each group is a split's name, or None if the caller gave none, and its paths.
    """
    whole = FileSet(", ".join(paths[0] for _, paths in groups), {})
    kinds = set()
    for split, paths in groups:
        if len(paths) > 1 and any(map(is_folder, paths)):
            return None
        files = _choose(paths, options)[0]
        kinds.add(files.has_loose_images)
        if len(kinds) > 1 or not (
            files.has_loose_images or all(_reader_of(file) is trees for file in files.all())
        ):
            return None
        folder = os.path.basename(paths[0].rstrip("/"))
        own = files.all()
        if split is None and files.has_loose_images and folder.lower() in SPLIT_WORDS:
            split = folder.lower()
        elif split is None and files.has_loose_images and not any("/" in file.name for file in own):
            own = [replace(file, name=f"{folder}/{file.name}") for file in own]
        if any(
            is_table(file.name) for file in (*own, *files.tables)
        ):  # names in lists are relative to their own root
            return None
        whole.splits.setdefault(split, []).extend(own)
        whole.has_loose_images = files.has_loose_images
    return _watching(read_files(whole, options), [path for _, paths in groups for path in paths])


def _choose(paths: Sequence[str], options: Options) -> tuple[FileSet, Options]:
    for path in paths:
        if not exists(path):
            raise SourceError(f"{path} does not exist")
    if len(paths) > 1 or not is_folder(paths[0]):
        return _named_files(paths, options)
    files = walk(paths[0])
    return arrow.saved_dataset(paths[0], files) or choose_files(paths[0], files, options), options


def _watching(source: Source, paths: Sequence[str]) -> Source:
    source.paths[:0], source.is_only_files = paths, True
    if not source.links_files:
        source.identity = lambda: stamp_of(files_under(source.paths))
    return source


def choose_files(root: str, files: list[File], options: Options) -> FileSet:
    """The data files of a folder or repository, by split. Only its README.md is read."""
    card, config = Card(next((file for file in files if file.name == "README.md"), None)), options.config
    if entry := card.choose_config(config, root):
        chosen, config = card.files_of(entry, files, root), entry["config_name"]
        data = _data_files(root, chosen.all(), options)
        if not _are_images(kept := set(data)):
            chosen.splits = {
                split: [file for file in some if file in kept] for split, some in chosen.splits.items()
            }
    elif _are_images(data := _data_files(root, files, options)):
        chosen = FileSet(root, {None: [file for file in files if file.name != "README.md"]})
    else:
        chosen = group_by_split(root, _in_config_folder(root, data, config))
    chosen.has_loose_images = _are_images(data)
    if any(is_archive_name(file.name) for file in data):
        chosen.tables = [file for file in files if is_table(file.name)]
    chosen.features = card.features(config)
    chosen.warnings += filter(None, [missing_shards(chosen.all())])
    return chosen


def read_files(files: FileSet, options: Options) -> Source:
    if not files.all():
        raise SourceError(f"{files.name} has no data files")
    readers = (
        {trees: None} if files.has_loose_images else {_reader_of(file): file.path for file in files.all()}
    )
    if len(readers) > 1:
        raise SourceError(
            f"these files are of different kinds, and can't be converted together: {listing(readers.values())}"
        )
    if options.metadata is not None and trees not in readers:
        raise UsageError(f"metadata= selects and labels image files, and {files.name} is a table")
    source: Source = next(iter(readers)).read(files, options)
    source.warnings += files.warnings
    return source


def _named_files(paths: Sequence[str], options: Options) -> tuple[FileSet, Options]:
    name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    files = list(map(file_at, paths, names_below_top(paths)))
    tables = [file for file in files if is_table(file.name)]
    if len(tables) == 1 and options.metadata is None and any(trees.claims(file.name) for file in files):
        files, options = (
            [file for file in files if file not in tables],
            replace(options, metadata=tables[0].path),
        )
    if _are_images(files) and looks_like_image(read_file(files[0].path, 64)):
        return FileSet(name, {None: files}, has_loose_images=True, keep_order=True), options
    return replace(group_by_split(name, files, named_by_user=True), look_beside=True), options


def _reader_of(file: File) -> Any:
    head = read_file(file.path, _HEAD_BYTES)
    if (cause := not_data(head)) is None:
        for reader in FILE_READERS:
            if reader.accepts(head, file.name):
                return reader
        cause = f"it is in no format that fastimg reads, and starts with {head[:16]!r}"
    raise SourceError(f"{file.path} is not a dataset: {cause}")


def _are_images(files: Any) -> bool:
    return all(extension(file.name) in IMAGE_EXTENSIONS for file in files)


def _data_files(root: str, files: list[File], options: Options) -> list[File]:
    images = [file for file in files if extension(file.name) in IMAGE_EXTENSIONS]
    claimable = [
        file for file in files if extension(file.name) not in IMAGE_EXTENSIONS and not is_metadata(file.name)
    ]
    is_labelled = options.metadata is not None or any(is_metadata(file.name) for file in files)
    for reader in FILE_READERS:
        if claimed := [file for file in claimable if reader.claims(file.name)]:
            # A few pictures beside data files illustrate a README. Many are the data, and the rest describes them.
            image_bytes, other_bytes = (sum(file.size for file in some) for some in (images, claimed))
            if len(images) > _MOST_ILLUSTRATIONS:
                are_data = 2 * image_bytes > other_bytes or reader is text_tables
            else:
                are_data = reader is text_tables and image_bytes >= other_bytes
            return images if images and (are_data or (is_labelled and reader is not trees)) else claimed
    if not images:
        raise SourceError(
            f"{root} is not a dataset: it has no images or data files. It holds {listing(file.name for file in files)}"
        )
    return images


def _in_config_folder(root: str, files: list[File], config: str | None) -> list[File]:
    """With no card, top folders that each hold their own splits are configs."""
    folders: dict[str, list[File]] = {}
    for file in files:
        top, _, rest = file.name.partition("/")
        if rest and not split_in_name(top) and any(map(split_in_name, rest.split("/"))):
            folders.setdefault(top, []).append(file)
    if config in folders:
        return folders[config]
    if config not in (None, "default"):
        raise UsageError(f"{root} has no config {config!r}; it has {listing(folders or ['default'], 50)}")
    if len(folders) > 1:
        raise UsageError(f"{root} has the configs {listing(folders, 50)}. Choose one with config=")
    return files
