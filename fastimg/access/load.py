"""`fastimg.load`: opens a store, and converts anything else once, into the cache."""

import json
import os
import secrets
import shutil
import sys
import warnings
from collections.abc import Callable, Mapping, Sized
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Unpack

from fastimg.access.store import Store
from fastimg.access.store import open as open_store
from fastimg.cache.pruning import enforce_limit, remove_superseded
from fastimg.cache.shortcuts import Converted, Shortcut, retire_earlier_lists
from fastimg.cache.stores import CachedStore
from fastimg.conversion.convert import writing
from fastimg.conversion.job import Job
from fastimg.errors import DataWarning, SourceError, UsageError, printable
from fastimg.format.folder import write_atomically
from fastimg.format.manifest import SPLIT_SYNONYMS, Manifest, digest_of
from fastimg.format.publish import Build
from fastimg.options import LoadOptions, Options, shows_options
from fastimg.sources.combining import with_modes
from fastimg.sources.detect import (
    RULES_VERSION,
    as_paths,
    holds_splits,
    is_only_paths,
    open_source,
)
from fastimg.sources.file_types import is_table, stem_of
from fastimg.sources.files import names_below_top
from fastimg.sources.huggingface import hub
from fastimg.sources.identity import content_of, files_under, rows_digest, stamp_of, status_of
from fastimg.sources.python.image_list import ImageList, image_field
from fastimg.sources.remote import Session
from fastimg.sources.rows import Source
from fastimg.sources.splits import stated_split, usual_name
from fastimg.sources.trees.metadata import given_path
from fastimg.store.files import read_manifest
from fastimg.store.opening import is_store_at
from fastimg.store.splits import sliced_rows, slices_of, split_names
from fastimg.system.cache_settings import cache_folder
from fastimg.system.units import format_bytes

_Address = str | list[str] | list[tuple[str, list[str]]]
"""A source that is only names: a Hub dataset, some paths, or the paths of each split."""


@shows_options
def load(source: object, split: str | None = None, **options: Unpack[LoadOptions]) -> Store:
    """Opens a store, and converts anything else once, into the cache. A changed source is converted again.

    Args:
        source: A store, or whatever `fastimg.convert` takes.
        split: Its name, or a slice or sum such as "train[:10%]". It may be left out if there is only one.
        key: Stands for the source's content, which is then not read at each start. Change it when the data changes.
        **options: Those of `fastimg.convert` that shape a store, such as `resize=`, and `storage_options=`.

    Example:
        store = fastimg.load("photos", resize=256)
    """
    key = options.pop("key", None)
    parsed = Options.parse({**options, "split": split})
    parsed.check_together()
    if not isinstance(key, str | None):
        raise UsageError(f"key must be a text, not {key!r:.60}")
    with Session(parsed.credentials()).active():
        if (store := _open_if_store(source, parsed)) is not None:
            return store
        return _from_cache(source, parsed, key)


def _open_if_store(source: object, options: Options) -> Store | None:
    """The source as a `Store`, if it already is a store and no option calls for converting it."""
    names = split_names(options.split)
    if isinstance(source, Store) and options.split not in (None, source.split) and names != [source.split]:
        raise UsageError(
            f"the Store holds split {source.split!r}, so split={options.split!r} can't apply to it"
        )
    if replace(options, split=None).identity() != Options().identity():
        return None
    if isinstance(source, dict) and all(isinstance(part, Store) for part in source.values()):
        if options.split not in source:
            return None
        part = source[options.split].select(slice(None))  # such as a part from `train_test_split`
        part.split = options.split
        return part
    if isinstance(source, Store):
        if options.split in (None, source.split):
            return source
        return source.select(sliced_rows(slices_of(options.split), len(source)))
    if len(names) > 1 or len(paths := as_paths(source) or []) != 1:
        return None
    # A damaged or foreign Zarr store gets `open`'s error, which says more than a converter's would.
    if is_store_at(paths[0], options.credentials()) or os.path.isfile(os.path.join(paths[0], "zarr.json")):
        return open_store(paths[0], options.split, storage_options=options.credentials())
    return None


def _from_cache(source: object, options: Options, key: str | None) -> Store:
    slices, names = slices_of(options.split), split_names(options.split)
    # A slice is a view of its whole split, unless an option would move the rows before they are counted.
    moves_rows = options.shuffle is not None or options.limit is not None or options.on_error == "skip"
    is_cut = bool(slices) and (moves_rows or len(names) > 1)
    name = None if is_cut or not names else names[0]
    # All splits are converted together, so that they share classes and channels; from the Hub, only one is fetched.
    whole = options if is_cut else replace(options, split=name if hub.repo_id(source) else None)
    with writing(cache_folder()), ExitStack() as locks:
        converted = (
            _from_source(source, whole, locks)
            if key is None
            else _from_key(source, [key, options.split], whole, locks)
        )
        try:
            store = open_store(converted.entry.path, None if converted.unnamed or is_cut else options.split)
        except UsageError as error:  # about its splits, and so about the source
            raise type(error)(str(error).replace(converted.entry.path, f"{source!s:.200}")) from None
    remove_superseded()
    if converted.unnamed and name is not None:
        _refuse_another_name(source, options, name)
        store = store.select(sliced_rows(slices, len(store))) if slices else store
        store.split = name
        if name != "train" and _address(source) is not None:
            warnings.warn(
                f"{source} has no splits, so split={name!r} gives all of its rows", DataWarning, stacklevel=3
            )
    return store


def _refuse_another_name(source: object, options: Options, split: str) -> None:
    """A source with no splits takes any name, unless it or its list is plainly one split of a larger dataset."""
    tables = filter(None, [given_path(options), *(name for _, name in options.annotations or ())])
    for path in [*(as_paths(source) or ()), *tables]:
        own = usual_name(stated_split(path) if is_table(path) else stem_of(path.rstrip("/")))
        if own in SPLIT_SYNONYMS and usual_name(split) in SPLIT_SYNONYMS and own != usual_name(split):
            raise UsageError(
                f"{path} is named as split {own!r}, so it can't give {split!r}. Leave split= out"
            )


def _from_source(given: object, options: Options, locks: ExitStack) -> Converted:
    if repo := hub.repo_id(given):
        commit = hub.current_commit(repo, options)
        converted = _from_hub(repo, commit, {}, options, locks)
        modes = _shared_modes(repo, options, read_manifest(converted.entry.path))
        return _from_hub(repo, commit, modes, options, locks) if modes else converted
    if isinstance(given, ImageList):
        return _from_list(given, options, locks)
    if (address := _address(given)) is None:
        return _from_object(given, options, locks)
    return _through_shortcut(
        Shortcut(address, options),
        lambda: _entry_for(open_source(given, options), options, locks, _arrangement(address)),
        locks,
    )


def _from_object(given: object, options: Options, locks: ExitStack) -> Converted:
    source = replace(open_source(given, options), is_only_files=False)
    if source.varies:
        raise SourceError(source.varies)
    is_one_table = len(source.splits) == 1 and not holds_splits(given)
    return _entry_for(source, options, locks)._replace(unnamed=is_one_table)


def _from_list(listed: ImageList, options: Options, locks: ExitStack) -> Converted:
    """Each list of a root's files has its own shortcut."""
    root = ["image list", os.path.abspath(listed.root), image_field(options).allows_truncated]
    shortcut = Shortcut([root, digest_of(listed.names())], options)

    def convert() -> Converted:
        converted = _from_object(listed, options, locks)
        retire_earlier_lists(shortcut, Shortcut(root, options), listed)
        return converted

    return _through_shortcut(shortcut, convert, locks, listed.status())


def _through_shortcut(
    shortcut: Shortcut, convert: Callable[[], Converted], locks: ExitStack, commit: str | None = None
) -> Converted:
    """Follows the shortcut if it is still valid, and otherwise converts and saves it."""
    if converted := shortcut.follow(locks, commit):
        return converted
    with ExitStack() as lock:
        with suppress(OSError):  # a read-only cache may have the store all the same
            # Even listing a large archive is worth doing once.
            lock.enter_context(Build(shortcut.path).locked(wait=True))
        return shortcut.follow(locks, commit) or shortcut.save(convert(), commit)


def _from_hub(
    repo: str, commit: str | None, modes: dict[str, str], options: Options, locks: ExitStack
) -> Converted:
    """Looks up the commit first, and then the files' hashes, so that a commit to the README downloads nothing."""

    def by_files() -> Converted:
        choice = hub.choose(repo, options)

        def convert() -> Converted:
            source = with_modes(open_source(repo, options, choice.read), modes)
            return _entry_for(source, options, locks, modes)

        return _through_shortcut(
            Shortcut([repo, choice.identity, modes], options, is_named=False), convert, locks
        )

    return _through_shortcut(Shortcut([repo, modes], options), by_files, locks, commit)


def _from_key(given: object, key: object, options: Options, locks: ExitStack) -> Converted:
    """For `key=`. The source's address or type, and its length, guard against one key on two sources."""
    length = isinstance(given, Sized) and not is_only_paths(given) and len(given)
    shortcut = Shortcut([key, _address(given) or type(given).__qualname__, length], options)
    return _through_shortcut(
        shortcut, lambda: _from_source(given, options, locks)._replace(paths=[], stamp=status_of([])), locks
    )


def _address(given: Any) -> _Address | None:
    """None for a source that holds data."""
    if holds_splits(given):
        splits = {str(name): as_paths(value) or [] for name, value in given.items()}
        return list(splits.items()) if all(splits.values()) else None
    return hub.repo_id(given) or (None if isinstance(given, Mapping) else as_paths(given))


def _arrangement(address: Any) -> object:
    """What the paths say beyond their files' content, such as splits and classes, wherever they lie."""
    if not isinstance(address[0], str):
        return [(split, _arrangement(paths)) for split, paths in address]
    return names_below_top(address) if len(address) > 1 else None


def _entry_for(source: Source, options: Options, locks: ExitStack, arrangement: object = None) -> Converted:
    """The cached store for the source's content and the options. It is converted now if it is missing."""
    if not source.repeatable:
        return Converted(_convert_stream(source, options, locks), source.unnamed, [], None)
    identity, paths = source.identity(), list(source.paths)
    if identity is None or source.links_files:  # data in memory, or rows that point to other files
        identity, linked = rows_digest(source)
        files = files_under(linked)
        identity, paths = [identity, content_of(files) or stamp_of(files)], [*paths, *linked]
        files = files_under(paths)
    elif (files := files_under(paths)) and source.is_only_files:
        identity = [
            content_of(files) or identity,
            [(name, repr(split.fields)) for name, split in source.splits.items()],
        ]
    entry = CachedStore.named(
        "load", digest_of([RULES_VERSION, identity, source.joined, arrangement, options.identity()])
    )
    locks.enter_context(entry.in_use())
    if not entry.is_intact():
        build = Build(entry.path)
        with build.locked(wait=True):
            if not entry.is_intact():
                _convert(source, options, build, entry.path)
                entry.write_metadata(source.name)
        enforce_limit()
    return Converted(entry, source.unnamed, paths, status_of(files))


def _convert_stream(source: Source, options: Options, locks: ExitStack) -> CachedStore:
    """A stream can be read only once, so it is converted first and named by the result."""
    temporary = CachedStore.named("load", f"stream-{secrets.token_hex(8)}")
    build = Build(temporary.path)
    with build.locked(wait=True):
        try:
            _convert(source, options, build, os.path.dirname(temporary.path))
        finally:
            build.discard()  # no later run would find it
        entry = CachedStore.named("load", read_manifest(temporary.path).digest)
        locks.enter_context(entry.in_use())
        with Build(entry.path).locked(wait=True):
            if not entry.is_intact():
                shutil.rmtree(entry.path, ignore_errors=True)
                os.rename(temporary.path, entry.path)
                entry.write_metadata(source.name)
        shutil.rmtree(temporary.path, ignore_errors=True)
    enforce_limit()
    return entry


def _convert(source: Source, options: Options, build: Build, place: str) -> None:
    def announce(estimate: int | None) -> None:
        size = "its size is not known in advance" if estimate is None else f"about {format_bytes(estimate)}"
        print(printable(f"fastimg: converting {source.name} once, into {place} ({size})"), file=sys.stderr)

    report = Job(source, options, build, announce=announce if options.progress else None).run()
    if options.progress:
        print(report, file=sys.stderr)
    for warning in report.warnings:
        warnings.warn(warning, DataWarning, stacklevel=2)


# ---- Channels of a Hub dataset ----
# Each split is downloaded and converted alone, but all of them must get the same channels.

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_Channels = dict[str, int]
"""The number of channels of each image column."""


def _shared_modes(repo: str, options: Options, manifest: Manifest) -> dict[str, str]:
    """The mode for each column whose channels must change to match the splits loaded so far."""
    key = digest_of([repo, options.revision, replace(options, split=None).identity()])
    path = os.path.join(cache_folder(), "sources", f"{key}.channels.json")
    earlier: dict[str, _Channels] = {}
    with suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
        earlier = json.load(file)
    current = {
        split.name: {
            column.name: column.channels
            for column in split.columns
            if column.kind == "image" and column.channels in _MODES and column.dtype == "uint8"
        }
        for split in manifest.splits
        if split.rows
    }
    combined = earlier | current
    if combined != earlier:
        write_atomically(path, json.dumps(combined))
    for split in earlier.keys() - current.keys():
        for column in earlier[split]:
            if (old := _common_channels(earlier, column)) != (new := _common_channels(combined, column)):
                warnings.warn(
                    f"split {split!r} of {repo} was loaded with {column!r} as {_MODES[old]}, and together with "
                    f"{options.split!r} it is {_MODES[new]}. Load {split!r} again to get that, or give mode=",
                    DataWarning,
                    stacklevel=5,
                )
    return {
        column: _MODES[_common_channels(combined, column)]
        for columns in current.values()
        for column, count in columns.items()
        if count != _common_channels(combined, column)
    }


def _common_channels(splits: dict[str, _Channels], column: str) -> int:
    """As in one conversion: colour if any image has it, and alpha if all do."""
    counts = [channels[column] for channels in splits.values() if column in channels]
    return (3 if max(counts) >= 3 else 1) + all(count % 2 == 0 for count in counts)
