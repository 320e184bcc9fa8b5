"""Picks the reader for whatever the caller passed as a source."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastimg.errors import ColumnError, SourceError, UsageError
from fastimg.format.names import match_split
from fastimg.options import Options
from fastimg.sources import hf_dataset, hub, image_list, objects, stores
from fastimg.sources.combining import combine, with_classes
from fastimg.sources.files import expand, is_folder
from fastimg.sources.paths import read_paths, read_trees_together
from fastimg.sources.rows import Source, wanted_fields
from fastimg.sources.splits import SPLIT_WORDS
from fastimg.store.opening import is_store_at
from fastimg.units import listing

# Each has accepts(source) and read(source, options). The first that accepts a source reads it.
OBJECT_READERS: tuple[Any, ...] = (hf_dataset, stores, image_list, objects)


def open_source(given: Any, options: Options) -> Source:
    """The source, cut down to the splits and columns that `options` ask for, with every split named."""
    source = _read(given, options)
    if None in source.splits:
        source = replace(combine([(options.split or "train", source)], options), unnamed=True)
    if options.split is not None:
        split = match_split(options.split, map(str, source.splits))
        if split is None:
            raise UsageError(f"{source.name} has no split {options.split!r}; it has {listing(source.splits)}")
        source.splits = {split: source.splits[split]}

    fields = {field.name: field for split in source.splits.values() for field in split.fields}
    for name in (*(options.columns or ()), *options.masks):
        if name not in fields:
            raise ColumnError(f"{source.name} has no column {name!r}; it has {listing(fields, 50)}")
        if name in options.masks and fields[name].kind not in ("image", "images"):
            raise UsageError(f"masks names column {name!r}, which holds no images")
    for split_name, spec in source.splits.items():
        spec.fields = wanted_fields(spec.fields, options.columns)
        if not spec.fields:
            raise SourceError(f"split {split_name!r} of {source.name} has no columns to convert")
    source = source if options.classes is None else with_classes(source, options.classes)
    for name in fields:
        lists = {own.classes for split in source.splits.values() for own in split.fields if own.name == name}
        if len(lists - {None}) > 1:
            raise SourceError(
                f"the splits of {source.name} have different classes in column {name!r}, so one number would mean "
                "two things. Give one list for all with classes= (--classes)."
            )
    return source


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def as_paths(given: Any) -> list[str] | None:
    """The files and folders that `given` names, if that is all it does."""
    names = given if isinstance(given, list | tuple) else [given]
    if not names or not all(map(is_path, names)) or (len(names) == 1 and hub.repo_id(names[0])):
        return None
    return [path for name in names for path in expand(os.fspath(name))]


def holds_splits(given: Any) -> bool:
    """Whether a mapping is one of splits, and not one of columns."""
    if not isinstance(given, Mapping) or not given:
        return False

    def is_source(value: Any) -> bool:
        is_dataset = any(
            kind.__name__ in ("Dataset", "IterableDataset", "Store") for kind in type(value).__mro__
        )
        return is_dataset or is_path(value) or isinstance(value, Mapping)

    return all(map(is_source, given.values())) or all(name in SPLIT_WORDS for name in given)


def _read(given: Any, options: Options) -> Source:
    if (paths := as_paths(given)) is not None:
        if len(paths) > 1 and any(map(is_folder, paths)):
            if together := _as_one_tree([(None, path) for path in paths], options):
                return together
            return combine([(None, _read(path, options)) for path in paths], options)
        if len(paths) == 1 and is_store_at(paths[0]):
            return stores.read_path(paths[0], options)
        return read_paths(paths, options)
    if repo := hub.repo_id(given[0] if isinstance(given, list | tuple) and len(given) == 1 else given):
        return hub.read(repo, options)
    if holds_splits(given):
        if together := _as_one_tree([(str(name), value) for name, value in given.items()], options):
            return together
        wanted = options.split and match_split(options.split, map(str, given))
        inner = replace(options, split=None)
        members = [(str(name), value) for name, value in given.items() if wanted in (None, str(name))]
        return combine([(name, _one_split(_read(value, inner), name)) for name, value in members], options)
    for reader in OBJECT_READERS:
        if reader.accepts(given):
            return reader.read(given, options)
    remedy = ". Call it first" if callable(given) else ""
    raise SourceError(
        f"can't convert {given!r:.80}, of type {type(given).__name__}: it is not a dataset{remedy}"
    )


def _as_one_tree(members: list[tuple[str | None, Any]], options: Options) -> Source | None:
    groups = [(split, as_paths(value) or []) for split, value in members]
    can_join = all(paths and not is_store_at(paths[0]) for _, paths in groups)
    return read_trees_together(groups, options) if can_join else None


def _one_split(source: Source, name: str) -> Source:
    if len(source.splits) > 1:
        if (match := match_split(name, map(str, source.splits))) is None:
            raise UsageError(f"{source.name}, given as split {name!r}, has its own: {listing(source.splits)}")
        source.splits = {match: source.splits[match]}
    return source
