"""Reads the files of a source that are given as URLs, with retries and with ranged requests."""

import bisect
import html
import io
import math
import os
import posixpath
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import IO, TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from fastimg.errors import SourceError
from fastimg.network.filesystems import StorageOptions, connect, http_info, is_http
from fastimg.network.retries import Failed, Garbled, Result, retried

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


Info = dict[str, Any]
"""What fsspec says of a file."""
_Item = TypeVar("_Item")
_current: ContextVar["Session"] = ContextVar("session")


class _DownloadedRanges:
    """Byte ranges that have been downloaded, saved in one temporary file."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[tuple[int, int, int]]] = {}
        """For each URL, in order: a piece's start and stop, and its offset in the temporary file."""
        self._file: IO[bytes] | None = None
        self._lock = threading.RLock()

    def add(self, url: str, start: int, write: Callable[[IO[bytes]], object]) -> int:
        """Saves what `write` writes as the bytes of `url` from `start` on, and returns their number."""
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="fastimg-")  # noqa: SIM115
                # Not OnDrop: in a reference cycle, the file could be collected unclosed before that runs.
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, os.SEEK_END)
            write(self._file)
            size = self._file.seek(0, os.SEEK_END) - offset
            bisect.insort(self._pieces.setdefault(url, []), (start, start + size, offset))
            return size

    def first_within(self, url: str, start: int, stop: int) -> int:
        """The first kept byte from `start` on, or `stop` if there is none before it."""
        piece = self._next_piece(url, start)
        return min(max(piece[0], start), stop) if piece else stop

    def read(self, url: str, start: int, stop: int) -> bytes:
        """The kept bytes from `start` on, up to `stop` or the end of their piece. Empty if there are none."""
        with self._lock:
            piece = self._next_piece(url, start)
            if piece is None or piece[0] > start or self._file is None:
                return b""
            piece_start, piece_stop, offset = piece
            self._file.seek(offset + start - piece_start)
            return self._file.read(min(stop, piece_stop) - start)

    def _next_piece(self, url: str, start: int) -> tuple[int, int, int] | None:
        """The first piece that ends after `start`."""
        pieces = self._pieces.get(url, [])
        index = bisect.bisect_right(pieces, start, key=lambda piece: piece[1])
        return pieces[index] if index < len(pieces) else None


class Unreachable(SourceError):
    """A file can't be fetched right now. Unlike a damaged file, this is no reason to skip a row."""


class Session:
    """The state of one conversion's remote access: credentials, connections, file sizes and saved downloads."""

    def __init__(self, options: StorageOptions | None = None, option_name: str = "storage_options") -> None:
        self.options, self._option_name = options, option_name
        self.downloaders: dict[str, Callable[[str], str]] = {}
        """For URLs that start with a key: takes the rest, downloads that file whole, and gives its path."""
        self.kept = _DownloadedRanges()
        self.keeps = False
        """Whether downloads are saved in `kept`. True while a source is opened, as its rows need the same bytes."""
        self._has_answer = False
        self._infos: dict[str, Info] = {}
        self._systems: dict[object, AbstractFileSystem] = {}
        self._whole_download = threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        """Credentials go to workers only if a remote file has been used."""
        state = {name: vars(self)[name] for name in ("_option_name", "downloaders", "_has_answer")}
        return {**state, "options": self.options if self._has_answer else None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(Session()), **state)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def saving_downloads(self) -> Iterator[None]:
        before, self.keeps = self.keeps, True
        try:
            yield
        finally:
            self.keeps = before

    def local_copy(self, url: str) -> str:
        """The same URL, unless it is a file of the Hub's, which is downloaded whole to Hugging Face's cache."""
        for prefix, download in self.downloaders.items():
            if url.startswith(prefix):
                return download(url[len(prefix) :])
        return url

    def call(self, url: str, request: "Callable[[AbstractFileSystem, str], Result]") -> Result:
        """Runs a request with retries. Raises FileNotFoundError, or `Unreachable` if it is refused or keeps failing."""
        try:
            result = retried(lambda: request(*self._connected(url)), url, is_first=not self._has_answer)
        except PermissionError as error:
            remedy = "token=" if url.startswith("hf://") else f"{self._option_name}="
            raise Unreachable(f"can't read {url}: {error}. {remedy} takes credentials") from error
        except Failed as error:
            raise Unreachable(f"can't read {url}: {error}") from error
        self._has_answer = True
        return result

    def info(self, url: str) -> Info:
        def ask(system: "AbstractFileSystem", path: str) -> Info:
            system.invalidate_cache()
            return http_info(system, path) if is_http(url) else dict(system.info(path))

        if url not in self._infos:
            self._infos[url] = self.call(url, ask)
        return self._infos[url]

    def listing(self, url: str, levels: float = math.inf) -> dict[str, tuple[str, Info]]:
        """The URL and description of each file and folder below a folder, by its name from there."""
        head, chained, rest = split_chain(url)
        entries = {}
        for path, info in self.call(url, partial(_entries, levels=levels)).items():
            name, inner = unquote(path) if is_http(url) else path, f"{head.removesuffix('/')}/{path}"
            entries[name] = inner + chained + rest, info
            if info.get("is_unlisted") and levels > 1:
                below = self.listing(f"{inner}/{chained}{rest}", levels - 1)
                entries |= {f"{name}/{other}": entry for other, entry in below.items()}
        if not is_http(url):  # a web page's links come with no sizes
            self._infos.update(entries.values())
        return entries

    def size(self, url: str) -> int:
        """The file's size. If the server doesn't support ranges, this downloads and keeps the whole file."""
        info = self.info(url)
        with self._whole_download:
            if not info.get("has_ranges", True):
                with tempfile.TemporaryDirectory(prefix="fastimg-") as folder:
                    copy = os.path.join(folder, "download")
                    self.call(url, lambda system, path: system.get_file(path, copy))
                    with open(copy, "rb") as file:
                        size = self.kept.add(url, 0, partial(shutil.copyfileobj, file))
                        info.update(size=size, has_ranges=True)
        return int(info["size"])

    def fetch(self, url: str, start: int, stop: int) -> bytes:
        def ask(system: "AbstractFileSystem", path: str) -> bytes:
            plain = {"cache_type": "none"} if url.startswith("hf://") else {}  # else it reads ahead
            if len(content := system.cat_file(path, start=start, end=stop, **plain)) != stop - start:
                raise Garbled(f"asked for {stop - start:,} bytes, and got {len(content):,}")
            return content

        return self.call(url, ask)

    def _connected(self, url: str) -> "tuple[AbstractFileSystem, str]":
        head, chained, rest = split_chain(url)
        # An archive's filesystem has one open file, which threads can't share.
        place = (rest, threading.get_ident()) if chained else (head.split("/")[2], "?" in head)
        key = os.getpid(), head.partition(":")[0], place
        if key not in self._systems or (chained and "://" not in head):
            self._systems[key], path = connect(url, self.options)
            return self._systems[key], path
        return self._systems[key], self._systems[key]._strip_protocol(head)


def split_chain(url: str) -> tuple[str, str, str]:
    """Partitions an fsspec chain such as `zip://a.png::s3://b.zip` at its first `::`. A web URL is never a chain."""
    return (url, "", "") if is_http(url) else url.partition("::")


def _entries(system: "AbstractFileSystem", top: str, levels: float) -> dict[str, Info]:
    """A folder's entries, by their paths from it. Folders that are still to be listed are marked `is_unlisted`."""
    system.invalidate_cache()
    # An object store lists everything in one go. fsspec's own `find` goes by folder, and drops any that fails.
    if levels > 1 and not getattr(system, "_find", system.find).__module__.startswith("fsspec."):
        found = system.find(top, detail=True, withdirs=levels < math.inf).values()
        return {name: info for info in found if (name := info["name"][len(top.rstrip("/")) :].strip("/"))}
    top, entries = str(system.encode_url(top)) if is_http(top) else top, {}
    for info in system.ls(top, detail=True):
        name = info["name"].removeprefix(top.rstrip("/")).strip("/")
        if is_http(top):  # a page also links to its parent, and to itself in another order
            name = posixpath.normpath(html.unescape(name))
        if name and not (is_http(top) and re.search(r"^\.\.?(/|$)|[?#]|^\w+:/", name)):
            entries[name] = {**info, "is_unlisted": info["type"] == "directory"}
    return entries


def session() -> Session:
    """The active session, or a new one with no credentials."""
    return _current.get(None) or Session()


def map_in_threads(
    request: Callable[[_Item], Result], items: Sequence[_Item], most: int = 16
) -> list[Result]:
    """Runs `request` for each item, in up to `most` threads, and returns the results in order."""
    if len(items) < 2:
        return list(map(request, items))
    with ThreadPoolExecutor(most, "fastimg-download") as pool:
        contexts = (copy_context() for _ in items)  # passes the active session to each thread
        return list(pool.map(lambda context, item: context.run(request, item), contexts, items))


# ---- Reading one remote file ----


_MIN_READ_AHEAD = 16 << 10
_MAX_READ_AHEAD = 16 << 20
_MAX_SKIP = 4 << 20  # reading through that takes about as long as a new request


class RemoteFile(io.BufferedIOBase):
    """A seekable remote file that downloads little more than is read from it."""

    def __init__(self, session: Session, url: str, *, read_ahead: bool, keep: bool) -> None:
        self._session, self._url, self._reads_ahead, self._keeps = session, url, read_ahead, keep
        self._size = session.size(url)
        self._position = self._run_start = 0
        self._pieces: list[tuple[int, bytes]] = []
        """What was downloaded last, in order."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(f"can't seek to {position}")
        if not self._position - _MIN_READ_AHEAD <= position <= self._position + _MAX_SKIP:
            self._run_start = position
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        pieces = []
        while (start := self._position) < stop:
            pieces.append(
                self._buffered(start, stop)
                or self._session.kept.read(self._url, start, stop)
                or self._download(start, stop)
            )
            self._position += len(pieces[-1])
        return b"".join(pieces)

    read1 = read

    def prefetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """Downloads the spans that are read next, with neighbours in one request and many requests at once."""
        merged: list[list[int]] = []
        for start, stop in sorted((max(start, 0), min(stop, self._size)) for start, stop in spans):
            if start < stop == self._session.kept.first_within(self._url, start, stop):
                if merged and start <= merged[-1][1]:
                    merged[-1][1] = max(merged[-1][1], stop)
                else:
                    merged.append([start, stop])
        self._pieces = map_in_threads(lambda span: (span[0], self._fetch(*span)), merged)

    def _buffered(self, start: int, stop: int) -> bytes:
        if not (after := bisect.bisect_right(self._pieces, start, key=lambda piece: piece[0])):
            return b""
        first, content = self._pieces[after - 1]
        return content[start - first : stop - first]

    def _download(self, start: int, stop: int) -> bytes:
        """Reads ahead by as much as has been read in sequence, so at most half of a download is wasted."""
        ahead = min(max(start - self._run_start, _MIN_READ_AHEAD), _MAX_READ_AHEAD) * self._reads_ahead
        end = self._session.kept.first_within(self._url, start, min(max(stop, start + ahead), self._size))
        content = self._fetch(start, end)
        if self._reads_ahead:
            self._pieces = [(start, content)]
        return content[: stop - start]

    def _fetch(self, start: int, stop: int) -> bytes:
        content = self._session.fetch(self._url, start, stop)
        if self._keeps and self._session.keeps:
            self._session.kept.add(self._url, start, lambda file: file.write(content))
        return content
