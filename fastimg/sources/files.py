"""Lists, opens and decompresses the local or remote files of a source."""

import bz2
import glob
import io
import itertools
import lzma
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, TypedDict, cast
from urllib.parse import unquote

import pyarrow as pa

from fastimg.errors import Error, SourceError
from fastimg.network.filesystems import is_http, is_url, without_query
from fastimg.sources.remote import Info, RemoteFile, Unreachable, session, split_chain
from fastimg.sources.text import common_prefix
from fastimg.store.files import is_store

_REMOTE_STAMP = re.compile("etag|mtime|last[-_]?modified|generation|created|crc")
_MAX_EXPANDED = 10_000_000
STANDALONE_YAML = ".huggingface.yaml"
CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "$recycle.bin"})


class NoDataset(SourceError):
    """The path is missing, or holds nothing that could be a dataset."""


@dataclass(frozen=True, slots=True)
class File:
    name: str
    """Relative to the source's root, with forward slashes. Bytes that aren't UTF-8 are surrogates."""
    path: str
    size: int
    stamp: str
    """Changes whenever the content may have."""
    inode: int = 0
    """Of a local file. Some filesystems give it another at each mount."""


class Feature(TypedDict, total=False):
    """What a dataset card says about a column of images or class labels."""

    _type: str
    mode: str | None
    names: list[str]


@dataclass
class FileSet:
    """The data files that one reader is to read, grouped by split."""

    name: str
    splits: dict[str | None, list[File]]
    features: dict[str, Feature] = field(default_factory=dict)
    """Hugging Face features from a dataset card's `dataset_info`."""
    config_features: dict[str, Feature] = field(default_factory=dict)
    """Features from a card's `configs`. Unlike `features`, these also set the order of class folders."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_loose_images: bool = False
    """The files are images, and not archives or tables."""
    keep_order: bool = False
    """The caller listed the images one by one, so the rows keep that order."""
    splits_are_given: bool = False
    """The caller named the splits, with a mapping."""
    tables: list[File] = field(default_factory=list)
    """Files beside archives that may hold their labels."""
    look_for_tables: bool = False
    """The reader should look for `tables` itself, because the caller named the archives and not their folder."""

    def all(self) -> list[File]:
        return [file for files in self.splits.values() for file in files]


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left behind by an operating system."""
    return (name.startswith(".") and name != STANDALONE_YAML) or name.lower() in CLUTTER


def _natural_key(name: str) -> tuple[list[int | str], str]:
    """Sorts `part-2` before `part-10`."""
    pieces = re.split(r"([0-9]{1,30})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def in_natural_order(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: _natural_key(file.name))


def open_file(path: str, *, read_ahead: bool = True, keep: bool = True) -> IO[bytes]:
    """Opens a local or remote file. The options only affect remote ones.

    `keep` saves the bytes that are read while a source is being opened, so that reading its rows doesn't
    download them again.
    """
    if is_url(path) and is_url(path := session().local_copy(path)):
        return cast(IO[bytes], RemoteFile(session(), path, read_ahead=read_ahead, keep=keep))
    return open(path, "rb")


def prefetch(file: IO[bytes], spans: Iterable[tuple[int, int]]) -> None:
    """Downloads the byte ranges that will be read next. Does nothing for a local file."""
    if isinstance(file, RemoteFile):
        file.prefetch(spans)


def require(path: str) -> None:
    """Raises `NoDataset` unless the path exists."""
    if is_url(path) and not (is_http(path) and is_folder(path)):
        with reading(path), suppress(FileNotFoundError):
            session().info(path)
            return
    elif is_url(path) or os.path.exists(path):
        return
    raise NoDataset(f"{path} does not exist")


def exists(path: str) -> bool:
    return _remote_info(path) is not None or is_folder(path) if is_url(path) else os.path.exists(path)


def is_folder(path: str) -> bool:
    if not is_url(path):
        return os.path.isdir(path)
    if is_http(path):  # a web server calls everything a file
        return path.endswith("/")
    return (_remote_info(path) or {}).get("type") == "directory"


def _remote_info(path: str) -> Info | None:
    with reading(path):
        try:
            return session().info(path)
        except FileNotFoundError:
            return None
        except Unreachable as error:
            # Without permission to list the bucket, S3 answers 403 for a missing file.
            if isinstance(error.__cause__, PermissionError):
                return None
            raise


def _remote_file(name: str, path: str, info: Info) -> File:
    stamps = [str(value) for key, value in sorted(info.items()) if _REMOTE_STAMP.fullmatch(key.lower())]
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
        for expanded in itertools.islice(braceexpand(pattern, escape=False), _MAX_EXPANDED):
            if not re.search(wildcards, expanded):
                paths.append(expanded)
                continue
            matches = _remote_glob(expanded) if is_url(expanded) else glob.glob(expanded, recursive=True)
            if not (matches := [path for path in matches if not is_clutter(os.path.basename(path))]):
                raise SourceError(f"no file matches {expanded}")
            paths += sorted(matches, key=lambda path: _natural_key(_unquoted(path)))
    if len(paths) >= _MAX_EXPANDED:
        advice = "convert their folder instead"
        raise SourceError(f"{pattern} stands for {_MAX_EXPANDED:,} paths or more; {advice}")
    return paths


def _remote_glob(pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    head, chained, rest = split_chain(pattern)
    top = re.split(r"[*?\[]", head)[0].rpartition("/")[0] + "/"
    below = unquote(head[len(top) :]) if is_http(head) else head[len(top) :]
    entries = session().listing(top + chained + rest, math.inf if "**" in below else below.count("/") + 1)
    return [url for name, (url, _) in entries.items() if re.match(glob_translate(below.rstrip("/")), name)]


def read_file(path: str, size: int = -1) -> bytes:
    try:  # `with reading` only on failure: entering it costs as much as reading a small file
        with open_file(path, read_ahead=False) as file:
            return file.read(size)
    except Exception:
        with reading(path):
            raise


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
    """Looks up a file's size and stamp. A missing file gets the stamp "missing", and raises nothing."""
    name = name or os.path.basename(_unquoted(path))
    if not name.isascii():  # the same whatever the locale
        name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    if is_url(path):
        info = _remote_info(path)
        return File(name, path, 0, "missing") if info is None else _remote_file(name, path, info)
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # a broken link, or a NUL in the path: its reader reports it, with its row
        return File(name, path, 0, "missing")
    return File(name, path, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}", status.st_ino)


def _unquoted(path: str) -> str:
    return unquote(without_query(path)) if is_http(path) else path


def names_below_top(paths: Sequence[str]) -> list[str]:
    """Each path or URL, relative to the deepest folder that holds them all."""
    paths = list(map(_unquoted, paths))
    top = os.path.dirname(common_prefix(paths))  # commonpath would mangle URLs
    return [path[len(top) :].replace(os.sep, "/").lstrip("/") for path in paths]


def walk(root: str) -> list[File]:
    """Every file below `root`, following links, and leaving out clutter and fastimg stores."""
    files: list[File] = []
    if is_url(root):
        with reading(root):
            entries = sorted(session().listing(root).items())
        return [
            _remote_file(name, url, info)
            for name, (url, info) in entries
            if info["type"] != "directory" and not any(map(is_clutter, name.split("/")))
        ]

    def visit(folder: str, prefix: str, ancestors: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if real in ancestors or (prefix and is_store(folder)):
            return
        with reading(folder), os.scandir(folder) as scan:
            tidy = (entry for entry in scan if not is_clutter(entry.name))
            entries = sorted((entry.name, entry.is_dir(), entry.path) for entry in tidy)
        for name, is_folder, path in entries:
            if is_folder:
                visit(path, f"{prefix}{name}/", ancestors | {real})
            else:
                files.append(file_at(path, prefix + name))

    visit(root, "", frozenset())
    return files


# ---- Compressed streams ----


_SIGNATURES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


def compression_of(head: bytes) -> str | None:
    if head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5:  # the skippable frame that pzstd starts with
        return "zstd"
    return next((name for signature, name in _SIGNATURES.items() if head.startswith(signature)), None)


def decompressed(raw: IO[bytes], compression: str) -> IO[bytes]:
    """Reads on through concatenated streams, and raises if the last is cut off or fails its checksum."""
    if compression == "gzip":
        from zlib_ng import gzip_ng

        return gzip_ng.GzipFile(fileobj=raw, mode="rb")  # type: ignore[return-value]
    if compression == "zstd":
        return io.BufferedReader(pa.CompressedInputStream(pa.PythonFile(raw, "r"), "zstd"), 1 << 20)
    return bz2.BZ2File(raw) if compression == "bz2" else lzma.LZMAFile(raw)


def decompressed_head(head: bytes, size: int = 4096) -> bytes:
    """Decompresses a file's first bytes as far as possible, which may give nothing."""
    try:
        match compression_of(head):
            case None:
                return head
            case "gzip":
                return zlib.decompressobj(31).decompress(head, size)
            case "xz":
                return lzma.LZMADecompressor().decompress(head, size)
            case "bz2":
                return bz2.BZ2Decompressor().decompress(head, size)
            case _:
                return pa.CompressedInputStream(pa.BufferReader(head), "zstd").read(size)
    except (OSError, EOFError, zlib.error, lzma.LZMAError):
        return b""
