"""`fastimg.load`: opens a store, and converts anything else once, into the cache."""

import json
import os
import secrets
import shutil
import sys
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from fastimg.cache.entries import Entry, write_atomically
from fastimg.cache.pruning import enforce_limit
from fastimg.conversion.convert import writing
from fastimg.conversion.job import Job
from fastimg.errors import DataWarning, SourceError, StoreError, UsageError
from fastimg.format.manifest import FORMAT_VERSION, digest_of
from fastimg.format.publish import Build
from fastimg.options import Options
from fastimg.places import cache_folder
from fastimg.sources import hub
from fastimg.sources.detect import as_paths, holds_splits, open_source
from fastimg.sources.files import names_below_top
from fastimg.sources.identity import content_of, files_under, rows_digest, stamp_of
from fastimg.sources.rows import Source
from fastimg.store.files import read_manifest
from fastimg.store.opening import is_store_at
from fastimg.store.opening import open as open_store
from fastimg.store.store import Store
from fastimg.units import format_bytes


def load(source: Any, split: str | None = None, **options: Any) -> Store:
    """A `Store` for `source`. It takes `convert`'s options, and converts again only if they or the source change."""
    parsed = Options.parse({**options, "split": split})
    if replace(parsed, split=None).identity() == Options().identity():
        if isinstance(source, Store):
            if split is not None and split != source.split:
                raise UsageError(
                    f"the Store holds split {source.split!r}, so split={split!r} can't apply to it"
                )
            return source
        if (paths := as_paths(source)) and len(paths) == 1 and _is_meant_as_store(paths[0]):
            return open_store(paths[0], split)

    # All splits are converted together, so that they share classes and channels; from the Hub, only one is fetched.
    whole = parsed if hub.repo_id(source) else replace(parsed, split=None)
    with writing(cache_folder()), ExitStack() as holds:
        entry, unnamed = _converted(source, whole, holds)
        store = open_store(entry.path, None if unnamed else split)
    if unnamed and split is not None:
        store.split = str(split)
        if split != "train" and _address(source) is not None:
            warnings.warn(
                f"{source} has no splits, so split={split!r} gives all of its rows", DataWarning, stacklevel=2
            )
    return store


def _is_meant_as_store(path: str) -> bool:
    """A damaged or foreign Zarr store gets `open`'s error, which says more than a converter's would."""
    return is_store_at(path) or os.path.isfile(os.path.join(path, "zarr.json"))


def _converted(given: Any, options: Options, holds: ExitStack) -> tuple[Entry, bool]:
    address = _address(given)
    if address is None:
        source = replace(open_source(given, options), is_only_files=False)
        is_one_table = len(source.splits) == 1 and not holds_splits(given)
        return _entry_for(source, options, holds)[0], is_one_table
    shortcut = _Shortcut(digest_of([address, options.identity(), options.revision]))
    repo = hub.repo_id(given)
    revision = hub.current_commit(repo, options) if repo else None
    if (found := shortcut.follow(revision, holds)) is None:
        with Build(shortcut.path).locked(wait=True):  # even listing a large archive is worth doing once
            if (found := shortcut.follow(revision, holds)) is None:
                source = open_source(given, options)
                entry, paths, stamp = _entry_for(source, options, holds, _arrangement(address))
                found = entry, source.unnamed
                if stamp is not None:
                    shortcut.save(entry, source.unnamed, paths, stamp, revision)
    return found


def _address(given: Any) -> Any:
    """JSON for a source that is only names; None for one that holds data."""
    if holds_splits(given):
        inner = {str(name): as_paths(value) for name, value in given.items()}
        return list(inner.items()) if all(inner.values()) else None
    return hub.repo_id(given) or (None if isinstance(given, Mapping) else as_paths(given))


def _arrangement(address: Any) -> Any:
    """What the paths say beyond their files' content, such as splits and classes, wherever they lie."""
    if isinstance(address, str):
        return address
    if not isinstance(address[0], str):
        return [(split, _arrangement(paths)) for split, paths in address]
    return names_below_top(address) if len(address) > 1 else None


def _entry_for(
    source: Source, options: Options, holds: ExitStack, arrangement: Any = None
) -> tuple[Entry, list[str], str | None]:
    """The converted source, with the paths whose stamps vouch for it."""
    if not source.repeatable:
        return _convert_once(source, options, holds), [], None
    identity, paths = source.identity(), source.paths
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
    entry = Entry.named("load", digest_of([FORMAT_VERSION, identity, arrangement, options.identity()]))
    holds.enter_context(entry.held())
    if not entry.is_whole():
        build = Build(entry.path)
        with build.locked(wait=True):
            if not entry.is_whole():
                _convert(source, options, build, entry.path)
                entry.describe(source.name)
        enforce_limit()
    return entry, paths, stamp_of(files)


def _convert_once(source: Source, options: Options, holds: ExitStack) -> Entry:
    """A stream can be known only by reading it, so it is converted first and named by the result."""
    passing = Entry.named("load", f"stream-{secrets.token_hex(8)}")
    build = Build(passing.path)
    with build.locked(wait=True):
        try:
            _convert(source, options, build, os.path.dirname(passing.path))
        finally:
            build.discard()  # no later run would find it
        entry = Entry.named("load", read_manifest(passing.path).digest)
        holds.enter_context(entry.held())
        with Build(entry.path).locked(wait=True):
            if not entry.is_whole():
                shutil.rmtree(entry.path, ignore_errors=True)
                os.rename(passing.path, entry.path)
                entry.describe(source.name)
        shutil.rmtree(passing.path, ignore_errors=True)
    enforce_limit()
    return entry


def _convert(source: Source, options: Options, build: Build, place: str) -> None:
    def announce(estimate: int | None) -> None:
        size = "its size is not known in advance" if estimate is None else f"about {format_bytes(estimate)}"
        print(f"fastimg: converting {source.name} once, into {place} ({size})", file=sys.stderr)

    report = Job(source, options, build, announce=announce if options.progress else None).run()
    if options.progress:
        print(report, file=sys.stderr)
    for warning in report.warnings:
        warnings.warn(warning, DataWarning, stacklevel=2)


class _Shortcut:
    """Remembers which entry some paths gave, so that the next start needs only their stamps."""

    def __init__(self, key: str) -> None:
        self.path = os.path.join(cache_folder(), "sources", f"{key}.json")

    def follow(self, revision: str | None, holds: ExitStack) -> tuple[Entry, bool] | None:
        """`revision` is the Hub's current commit, or None where there is no Hub or it can't be reached."""
        with (
            suppress(OSError, ValueError, KeyError, TypeError, StoreError, SourceError),
            open(self.path, encoding="utf-8") as file,
        ):
            saved = json.load(file)
            entry = Entry.named("load", saved["entry"])
            unchanged = (
                revision in (None, saved["revision"])
                and stamp_of(files_under(saved["paths"])) == saved["stamp"]
            )
            if unchanged:
                holds.enter_context(entry.held())
                return (entry, bool(saved["unnamed"])) if entry.is_whole() else None
        return None

    def save(self, entry: Entry, unnamed: bool, paths: list[str], stamp: str, revision: str | None) -> None:
        saved = {"entry": entry.key, "unnamed": unnamed, "paths": paths, "stamp": stamp, "revision": revision}
        write_atomically(self.path, json.dumps(saved))
