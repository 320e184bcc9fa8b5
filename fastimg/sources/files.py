"""Finding and opening the files of a source."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from fastimg.errors import Error, SourceError, remote_hint
from fastimg.store.files import is_store

_REMOTE_STAMPS = (
    "etag",
    "mtime",
    "lastmodified",
    "last-modified",
    "last_modified",
    "generation",
    "created",
    "crc",
)
_MOST_EXPANDED = 10_000_000
_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "$recycle.bin"})


@dataclass(frozen=True, slots=True)
class File:
    name: str
    """Relative to the source's root, with forward slashes."""
    path: str
    size: int
    stamp: str
    """Changes whenever the content may have."""


@dataclass
class FileSet:
    """Files of one kind, by split."""

    name: str
    splits: dict[str | None, list[File]]
    features: dict[str, Any] = field(default_factory=dict)
    """Hugging Face features from outside the files, such as a dataset card's."""
    warnings: list[str] = field(default_factory=list)
    has_loose_images: bool = False
    keep_order: bool = False
    tables: list[File] = field(default_factory=list)
    """Files beside archives that may list their labels."""
    look_beside: bool = False
    """Such files have not been looked for yet."""

    def all(self) -> list[File]:
        return [file for files in self.splits.values() for file in files]


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts `part-2` before `part-10`."""
    pieces = re.split(r"([0-9]{1,30})", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


def in_natural_order(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: natural_key(file.name))


def is_url(path: str) -> bool:
    return "://" in path


def _remote(path: str) -> tuple[Any, str]:
    import fsspec

    try:
        return fsspec.core.url_to_fs(path)
    except ImportError as error:
        raise SourceError(f"can't read {path}: {error}{remote_hint(path)}") from error


def open_file(path: str) -> IO[bytes]:
    if is_url(path):
        system, inner = _remote(path)
        return system.open(inner, "rb")
    return open(path, "rb")


def exists(path: str) -> bool:
    return _remote_info(path) is not None or is_folder(path) if is_url(path) else os.path.exists(path)


def is_folder(path: str) -> bool:
    if not is_url(path):
        return os.path.isdir(path)
    if path.startswith(("http://", "https://")):  # a web server calls everything a file
        return path.endswith("/")
    return (_remote_info(path) or {}).get("type") == "directory"


def _remote_info(path: str) -> dict[str, Any] | None:
    with reading(path):
        system, inner = _remote(path)
        system.invalidate_cache()
        try:
            return dict(system.info(inner))
        except FileNotFoundError:
            return None


def _remote_file(name: str, path: str, info: dict[str, Any]) -> File:
    stamps = [str(value) for key, value in sorted(info.items()) if key.lower() in _REMOTE_STAMPS]
    return File(name, path, int(info.get("size") or 0), " ".join(stamps))


def expand(pattern: str) -> list[str]:
    """Absolute paths or URLs. A brace range or a glob gives its files in natural order."""
    pattern = pattern if is_url(pattern) else os.path.abspath(os.path.expanduser(pattern))
    wildcards = r"\*" if is_url(pattern) else r"[*?\[]"
    if not re.search(rf"{wildcards}|{{.*}}", pattern) or os.path.exists(pattern):
        return [pattern]
    from braceexpand import braceexpand

    paths = []
    with reading(pattern):
        for one in itertools.islice(braceexpand(pattern, escape=False), _MOST_EXPANDED):
            if not re.search(wildcards, one):
                paths.append(one)
                continue
            if is_url(one):
                system, inner = _remote(one)
                found = list(map(system.unstrip_protocol, system.glob(inner)))
            else:
                found = [
                    path for path in glob.glob(one, recursive=True) if not is_clutter(os.path.basename(path))
                ]
            if not found:
                raise SourceError(f"no file matches {one}")
            paths += sorted(found, key=natural_key)
    if len(paths) >= _MOST_EXPANDED:
        raise SourceError(
            f"{pattern} stands for {_MOST_EXPANDED:,} paths or more; convert their folder instead"
        )
    return paths


def read_file(path: str, size: int = -1) -> bytes:
    with reading(path), open_file(path) as file:
        return file.read(size)


@contextmanager
def reading(name: str, what: str = "") -> Iterator[None]:
    """Turns whatever a parser raises for a bad file into an error that names the file."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        hint = f" as {what}; it may be damaged or a cut-off download" if what else ""
        raise SourceError(f"can't read {name}{hint}: {cause}") from error


def file_at(path: str, name: str | None = None) -> File:
    name = name or os.path.basename(path)
    if not name.isascii():  # the same whatever the locale, and always valid text
        name = name.encode(errors="surrogateescape").decode(errors="replace")
    if is_url(path):
        return (
            File(name, path, 0, "missing")
            if (info := _remote_info(path)) is None
            else _remote_file(name, path, info)
        )
    try:
        status = os.stat(path)
    except OSError:  # a broken link: whoever reads it reports it, with its row
        return File(name, path, 0, "missing")
    return File(name, path, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def names_below_top(paths: Sequence[str]) -> list[str]:
    """Each path or URL, from the deepest folder that holds them all."""
    # commonpath would mangle URLs, and commonprefix is deprecated.
    first, last = min(paths, default=""), max(paths, default="")
    shared = next((at for at, letter in enumerate(first) if letter != last[at]), len(first))
    top = os.path.dirname(first[:shared])
    return [path[len(top) :].replace(os.sep, "/").lstrip("/") for path in paths]


def walk(root: str) -> list[File]:
    """Every file below `root`, following links, and leaving out clutter and fastimg stores."""
    files: list[File] = []
    if is_url(root):
        with reading(root):
            system, inner = _remote(root)
            system.invalidate_cache()
            for path, info in sorted(system.find(inner, detail=True).items()):
                name = path[len(inner.rstrip("/")) :].strip("/")
                if not any(map(is_clutter, name.split("/"))):
                    head, chained, rest = root.partition("::")
                    files.append(_remote_file(name, f"{head.removesuffix('/')}/{name}{chained}{rest}", info))
        return files

    def visit(folder: str, prefix: str, above: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if real in above or (prefix and is_store(folder)):
            return
        with reading(folder), os.scandir(folder) as found:
            entries = sorted((entry.name, entry.is_dir()) for entry in found if not is_clutter(entry.name))
        for name, is_folder in entries:
            if is_folder:
                visit(os.path.join(folder, name), f"{prefix}{name}/", above | {real})
            else:
                files.append(file_at(os.path.join(folder, name), prefix + name))

    visit(root, "", frozenset())
    return files


def not_data(head: bytes) -> str | None:
    """What a file is, if it is one of the things that a failed download leaves behind."""
    start = head[:512].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the data; fetch that with: git lfs pull"
    if start.startswith((b"<!doctype html", b"<html", b"<head", b"<body")) or b"<error><code>" in start:
        return "it is an HTML or XML page, probably an error from a failed download"
    return None
