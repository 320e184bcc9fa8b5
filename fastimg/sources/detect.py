"""Picks the reader for whatever the caller passed as a source."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fastimg.errors import ColumnError, SourceError, UsageError
from fastimg.format.names import match_split
from fastimg.options import Options
from fastimg.sources import hf_dataset, hub
from fastimg.sources.features import require_same_fields
from fastimg.sources.paths import read_paths
from fastimg.sources.rows import Part, Source, Split, wanted_fields
from fastimg.units import listing

# Each has accepts(source) and read(source, options).
OBJECT_READERS: tuple[Any, ...] = (hf_dataset,)


def open_source(given: Any, options: Options) -> Source:
    """The source, cut down to the splits and columns that `options` ask for, with every split named."""
    source = _read(given, options)
    if None in source.splits:
        source = _combine([(options.split or "train", source)], options)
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
    return source


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _read(given: Any, options: Options) -> Source:
    if isinstance(given, list | tuple) and given and all(map(_is_path, given)):
        if len(given) == 1:
            return _read(given[0], options)
        paths = [os.path.abspath(os.path.expanduser(path)) for path in given]
        if any(map(os.path.isdir, paths)):
            return _combine([(None, _read(path, options)) for path in paths], options)
        return read_paths(paths, options)
    if repo := hub.repo_id(given):
        return hub.read(repo, options)
    if _is_path(given):
        return read_paths([os.path.abspath(os.path.expanduser(given))], options)
    if isinstance(given, Mapping) and given:
        names = [str(name) for name in given]
        wanted = options.split and match_split(options.split, names)
        inner = replace(options, split=None)
        members = [(str(name), value) for name, value in given.items() if wanted in (None, str(name))]
        return _combine([(name, _one_split(_read(value, inner), name)) for name, value in members], options)
    for reader in OBJECT_READERS:
        if reader.accepts(given):
            return reader.read(given, options)
    raise SourceError(f"can't convert {given!r:.80}, of type {type(given).__name__}: it is not a dataset")


def _one_split(source: Source, name: str) -> Source:
    if len(source.splits) > 1:
        if (match := match_split(name, map(str, source.splits))) is None:
            raise UsageError(f"{source.name}, given as split {name!r}, has its own: {listing(source.splits)}")
        source.splits = {match: source.splits[match]}
    return source


def _combine(members: list[tuple[str | None, Source]], options: Options) -> Source:
    """One source from several, each under a new split name or, for None, its own."""

    def name_of(new_name: str | None, split: str | None) -> str:
        return new_name or split or options.split or "train"

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for new_name, source in members:
            for part in source.parts(
                [split for split in source.splits if name_of(new_name, split) in wanted]
            ):
                yield replace(part, split=name_of(new_name, part.split))

    def identity() -> Any:
        identities = [source.identity() for _, source in members]
        return None if None in identities else [[name for name, _ in members], identities]

    whole = Source(", ".join(dict.fromkeys(source.name for _, source in members)), {}, parts, identity)
    for new_name, source in members:
        whole.paths += source.paths
        whole.notes += source.notes
        whole.warnings += source.warnings
        for own_name, split in source.splits.items():
            name = name_of(new_name, own_name)
            if earlier := whole.splits.get(name):
                first, other = (wanted_fields(some.fields, options.columns) for some in (earlier, split))
                require_same_fields(first, other, "the sources before it", source.name)
                rows = None if earlier.rows is None or split.rows is None else earlier.rows + split.rows
                split = Split(earlier.fields, rows, (earlier.source_bytes or 0) + (split.source_bytes or 0))
            whole.splits[name] = split
    return whole
