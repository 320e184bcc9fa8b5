"""From paths to a source: finds the data files, and picks their reader by content."""

import os
from collections.abc import Sequence
from typing import Any

from fastimg.errors import SourceError, UsageError
from fastimg.format.manifest import digest_of
from fastimg.options import Options
from fastimg.sources import arrow, idx, parquet
from fastimg.sources.card import Card
from fastimg.sources.files import File, FileSet, file_at, not_data, read_file, walk
from fastimg.sources.rows import Source
from fastimg.sources.signatures import extension
from fastimg.sources.splits import group_by_split, missing_shards, split_in_name
from fastimg.units import listing

# Each has EXTENSIONS, accepts(head, name) and read(files, options). In a mixed folder the first wins.
FILE_READERS: tuple[Any, ...] = (parquet, arrow, idx)
_HEAD_BYTES = 4096


def read_paths(paths: Sequence[str], options: Options) -> Source:
    for path in paths:
        if not os.path.exists(path):
            raise SourceError(f"{path} does not exist")
    if len(paths) == 1 and os.path.isdir(paths[0]):
        files = walk(paths[0])
        chosen = arrow.saved_dataset(paths[0], files) or choose_files(paths[0], files, options.config)
    else:
        name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
        top = os.path.commonpath([os.path.dirname(path) for path in paths])
        files = [file_at(path, os.path.relpath(path, top).replace(os.sep, "/")) for path in paths]
        chosen = group_by_split(name, files, named_by_user=True)
    source = read_files(chosen, options)
    source.paths += paths
    return source


def choose_files(root: str, files: list[File], config: str | None) -> FileSet:
    """The data files of a folder or repository, by split. Only its README.md is read."""
    card = Card(next((file for file in files if file.name == "README.md"), None))
    if entry := card.choose_config(config, root):
        chosen, config = card.files_of(entry, files, root), entry["config_name"]
        data = set(_data_files(root, chosen.all()))
        chosen.splits = {
            split: [file for file in some if file in data] for split, some in chosen.splits.items()
        }
    else:
        chosen = group_by_split(root, _in_config_folder(root, _data_files(root, files), config))
    chosen.features = card.features(config)
    chosen.warnings += filter(None, [missing_shards(chosen.all())])
    return chosen


def read_files(files: FileSet, options: Options) -> Source:
    if not files.all():
        raise SourceError(f"{files.name} has no data files")
    readers = {_reader_of(file): file for file in files.all()}
    if len(readers) > 1:
        names = listing(file.path for file in readers.values())
        raise SourceError(f"these files are of different kinds, and can't be converted together: {names}")
    source: Source = next(iter(readers)).read(files, options)
    source.warnings += files.warnings
    everything = [*files.all(), *map(file_at, source.paths)]
    source.identity = lambda: digest_of([[(f.path, f.size, f.stamp) for f in everything], files.features])
    return source


def _reader_of(file: File) -> Any:
    head = read_file(file.path, _HEAD_BYTES)
    if (cause := not_data(head)) is None:
        for reader in FILE_READERS:
            if reader.accepts(head, file.name):
                return reader
        cause = f"it is in no format that fastimg reads, and starts with {head[:16]!r}"
    raise SourceError(f"{file.path} is not a dataset: {cause}")


def _data_files(root: str, files: list[File]) -> list[File]:
    for reader in FILE_READERS:
        pattern = getattr(reader, "NAME", None)
        named = [
            f for f in files if extension(f.name) in reader.EXTENSIONS or (pattern and pattern.search(f.name))
        ]
        if named:
            return named
    found = listing(file.name for file in files) if files else "nothing"
    raise SourceError(f"{root} is not a dataset: it has no data files that fastimg reads. It holds {found}")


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
