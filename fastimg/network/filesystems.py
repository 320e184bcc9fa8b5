"""Connects to a URL through fsspec, set up for fastimg's retry policy and the environment's proxies."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fastimg.errors import StoreError, remote_hint
from fastimg.network.retries import Failed, Result, retried

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


TIMEOUT_SECONDS = 20
StorageOptions = Mapping[str, Any]
"""Options for fsspec, either for the URL's own protocol, or in a dict under each protocol's name."""


def is_url(path: str) -> bool:
    return "://" in path


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_query(path: str) -> str:
    return path.partition("?")[0] if is_http(path) else path


def connect(url: str, options: StorageOptions | None) -> "tuple[AbstractFileSystem, str]":
    """The filesystem, and the URL's path in it."""
    import fsspec

    known, given = fsspec.available_protocols(), options or {}
    plain = {
        name: value for name, value in given.items() if not (name in known and isinstance(value, Mapping))
    }
    try:
        by_protocol = {}
        for link in url.split("::") if "::" in url and not is_http(url) else [url]:
            if (protocol := link.partition("://")[0]) in known or is_url(link):
                by_protocol[protocol] = _with_defaults(protocol, link, {**plain, **given.get(protocol, {})})
                plain = {}
        system, path = fsspec.core.url_to_fs(url, **by_protocol)
    except (ImportError, ValueError, TypeError) as error:
        raise Failed(f"{error}{remote_hint(url) if isinstance(error, ImportError) else ''}") from error
    if url.startswith(("s3://", "s3a://")):
        system.retries = 1
    return system, path


def _with_defaults(protocol: str, url: str, options: dict[str, Any]) -> dict[str, Any]:
    """Sets timeouts and turns off the clients' own retries. By default they would wait for minutes."""
    if protocol in ("http", "https"):
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
        client = {"timeout": timeout, "trust_env": True, **options.get("client_kwargs", {})}
        # A signature covers the URL's exact bytes, so those must not be quoted anew.
        is_quoted = "?" in url and re.fullmatch(r"[!-~]*", url) is not None
        return {"encoded": is_quoted, **options, "client_kwargs": client}
    if protocol in ("s3", "s3a"):
        limits = {
            "connect_timeout": TIMEOUT_SECONDS,
            "read_timeout": TIMEOUT_SECONDS,
            "max_pool_connections": 32,
        }
        config = {**limits, "retries": {"total_max_attempts": 1}, **options.get("config_kwargs", {})}
        return {**options, "config_kwargs": config}
    if protocol == "hf":
        return {"endpoint": os.environ.get("HF_ENDPOINT"), **options}
    return options


def http_info(system: "AbstractFileSystem", url: str) -> dict[str, object]:
    """Size, ETag and date, by a one-byte GET. A signed URL refuses HEAD, and fsspec would then fetch the whole file."""
    from fsspec.asyn import sync

    async def ask() -> dict[str, object]:
        headers = {**system.kwargs.get("headers", {}), "Range": "bytes=0-0", "Accept-Encoding": "identity"}
        session = await system.set_session()
        async with session.get(system.encode_url(url), **{**system.kwargs, "headers": headers}) as response:
            if response.status == 416:
                return {"type": "file", "size": 0}
            response.raise_for_status()
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            has_ranges = response.status == 206 and total.isdecimal()
            size = int(total) if has_ranges else response.content_length if response.status == 200 else None
            stamps = {
                name: response.headers[name] for name in ("ETag", "Last-Modified") if name in response.headers
            }
            return {"type": "file", "size": size, "has_ranges": has_ranges, **stamps}

    return dict(sync(system.loop, ask))


class Connection:
    """Access to the objects under one URL, such as a remote store. It survives pickling and forking."""

    def __init__(self, url: str, options: StorageOptions | None) -> None:
        """A query, such as a signature for the whole folder, goes with every request."""
        self._given = url
        base, mark, query = url.partition("?") if is_http(url) else (url, "", "")
        self.url, self._query = base.rstrip("/"), mark + query
        self.options = options or {}
        self._systems: dict[int, tuple[AbstractFileSystem, str]] = {}

    def __reduce__(self) -> tuple[type, tuple[str, StorageOptions]]:
        return type(self), (self._given, self.options)

    def system(self) -> "AbstractFileSystem":
        return self._connected()[0]

    def key(self, name: str) -> str:
        return f"{self._connected()[1].removesuffix(self._query)}/{name}{self._query}"

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self.system().cat_file(self.key(name), start=start, end=stop)

    def size(self, name: str) -> int:
        system, key = self.system(), self.key(name)
        return int(str(http_info(system, key)["size"])) if is_http(key) else int(system.size(key))

    def retried(
        self, name: str, attempt: Callable[[], Result], verb: str = "fetch", *, is_first: bool = False
    ) -> Result:
        """Raises FileNotFoundError and PermissionError at once, and StoreError when it gives up."""
        try:
            return retried(attempt, f"{self.url}/{name}", is_first=is_first)
        except Failed as error:
            raise StoreError(f"can't {verb} {self.url}/{name}: {error}") from error

    def _connected(self) -> "tuple[AbstractFileSystem, str]":
        if os.getpid() not in self._systems:  # a parent's connections don't work in a forked child
            try:
                self._systems[os.getpid()] = connect(self.url + self._query, self.options)
            except Failed as error:
                raise StoreError(f"can't open {self.url}: {error}") from error
        return self._systems[os.getpid()]
