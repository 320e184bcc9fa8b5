"""Shortcuts from a source to its cached store.

A cached store is named by its source's content, which is slow to read. A shortcut records the result together with a
stamp: the sizes, times and inodes of the source's files. While those stay the same, `load` reads no content.
"""

import json
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from fastimg.cache.pruning import mark_superseded
from fastimg.cache.stores import CachedStore
from fastimg.errors import SourceError, StoreError, unsigned
from fastimg.format.folder import write_atomically
from fastimg.format.manifest import digest_of
from fastimg.options import Options
from fastimg.sources.detect import RULES_VERSION
from fastimg.sources.files import File, file_at, walk
from fastimg.sources.identity import files_under, status_of
from fastimg.sources.python.image_list import ImageList
from fastimg.sources.trees.annotation_files import on_disk
from fastimg.sources.trees.metadata import given_path
from fastimg.system.cache_settings import cache_folder


class Converted(NamedTuple):
    entry: CachedStore
    unnamed: bool
    """The source has one split, and no name for it."""
    paths: list[str]
    stamp: str | None
    """A digest of the sizes, times and inodes of `paths`, or None if those can't show that the source is unchanged."""


class Shortcut:
    """A small file that maps a source's address and options to their cached store."""

    def __init__(self, address: object, options: Options, *, is_named: bool = True) -> None:
        """`is_named` is False if the address is made of content hashes. Such a shortcut keeps no superseded store."""
        self._is_named = is_named
        # metadata= and annotations= may name a file on disk or one inside the source, so both go into the key.
        lists: object = given_path(options) and [given_path(options), os.fspath(options.metadata)]
        if options.annotations:
            lists = [lists, [[name, on_disk(name)] for _, name in options.annotations]]
        self._signed = _signed_urls([address, lists])
        key = digest_of(
            unsigned(json.dumps([RULES_VERSION, address, lists, options.identity(), options.revision]))
        )
        self.path = os.path.join(cache_folder(), "sources", f"{key}.json")

    def follow(self, locks: ExitStack, commit: str | None = None) -> Converted | None:
        """The cached store, if the source is unchanged. The store's lock is added to `locks`.

        `commit` is a Hub dataset's current commit or an image list's status. It is None if absent or unknown.
        """
        with (
            suppress(OSError, ValueError, KeyError, TypeError, StoreError, SourceError),
            open(self.path, encoding="utf-8") as file,
        ):
            saved = json.load(file)
            entry = CachedStore.named("load", saved["entry"])
            paths = [self._signed.get(path, path) for path in saved["paths"]]
            if commit in (None, saved["revision"]) and status_of(files_under(paths)) == saved["stamp"]:
                locks.enter_context(entry.in_use())
                if entry.is_intact():
                    return Converted(entry, bool(saved["unnamed"]), paths, saved["stamp"])
        return None

    def save(self, converted: Converted, commit: str | None = None) -> Converted:
        if converted.stamp is not None:
            paths = list(map(unsigned, converted.paths))
            saved = {
                "entry": converted.entry.key,
                "unnamed": converted.unnamed,
                "paths": paths,
                "stamp": converted.stamp,
            }
            previous_key = _entry_key(self.path)
            with suppress(OSError):  # it only saves time, and the cache may be read-only
                write_atomically(
                    self.path, json.dumps({**saved, "revision": commit, "is_named": self._is_named})
                )
                if previous_key not in (None, converted.entry.key):
                    mark_superseded(str(previous_key))
        return converted


def retire_earlier_lists(shortcut: Shortcut, group: Shortcut, listed: ImageList) -> None:
    """Marks the stores of the image lists that `listed` replaces as superseded. `group` names their root and options.

    Lists that agree on every file that was there both times differ only because the folder has changed. Those that
    disagree, as train and validation do, differ on purpose.
    """

    def hashes(files: Iterable[File]) -> set[int]:
        return {xxhash.xxh3_64_intdigest(ascii((file.path, file.size)).encode()) for file in files}

    folder, name = Path(group.path).with_suffix(""), os.path.basename(shortcut.path)
    with suppress(OSError, SourceError):
        taken = hashes(file_at(os.path.abspath(path)) for path in listed.paths)
        present = hashes(walk(os.path.abspath(listed.root)))
        left, state = present - taken, sum(present)
        write_atomically(str(folder / name), json.dumps([state, list(taken), list(left)]))
        for record in set(folder.glob("*.json")) - {folder / name}:
            with suppress(OSError, ValueError, TypeError):
                was_state, was_taken, was_left = json.loads(record.read_bytes())
                if state != was_state and taken.isdisjoint(was_left) and left.isdisjoint(was_taken):
                    if key := _entry_key(earlier := folder.with_name(record.name)):
                        earlier.unlink()
                        mark_superseded(key)
                    record.unlink()


def _entry_key(shortcut: str | Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError), open(shortcut, encoding="utf-8") as file:
        return str(json.load(file)["entry"])
    return None


def _signed_urls(address: object) -> dict[str, str]:
    """Maps each URL without its signature to the signed one. Signatures are secret and expire, so none is saved."""
    if isinstance(address, list | tuple):
        return {plain: url for part in address for plain, url in _signed_urls(part).items()}
    return {unsigned(address): address} if isinstance(address, str) else {}
