"""The public `Store` class, and `fastimg.open`."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fastimg.errors import UsageError
from fastimg.network.filesystems import StorageOptions
from fastimg.store.base_store import BaseStore
from fastimg.store.opening import build_store, check_last_shards, connect, find_split
from fastimg.store.splits import sliced_rows, slices_of, split_names
from fastimg.system.units import parse_bytes


class Store(BaseStore):
    """The rows of one split, as `fastimg.open` and `fastimg.load` give them. It never changes.

    An int gives a row as a dict, a name gives a column, and a slice, list or mask gives a dict of arrays. Images are
    read-only arrays, `(H, W)` or `(H, W, C)`. It pickles without its data.

    Attributes:
        path: Where the store lies.
        split: The split's name.

    Example:
        store = fastimg.open("mnist.zarr")
        image, labels, batch = store[7]["image"], store["label"], store[:64]
    """

    __slots__ = ()

    def _repr_html_(self) -> str:
        from fastimg.store.preview import as_html

        return as_html(self)

    def map(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        batch_size: int = 1000,
        remove_columns: str | Iterable[str] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        workers: int = 1,
        key: str | None = None,
        refresh: bool = False,
        progress: bool = True,
    ) -> "Store":
        """A store with the columns that `fn` returns merged into each row. It is always cached.

        Args:
            fn: Takes a row as a dict, and returns a dict of images, arrays or plain values.
            batched: The function takes a mapping of columns, and not one row.
            batch_size: Rows in each such call.
            remove_columns: Input columns to leave out.
            fn_kwargs: More arguments for the function.
            workers: Threads. They help where the function releases the GIL, as NumPy and Pillow do.
            key: Stands for all that the function uses, where that can't be fingerprinted.
            refresh: Compute again, though the result is in the cache.
            progress: Show progress on stderr, and why the cache was missed.

        Example:
            inverted = store.map(lambda row: {"image": 255 - row["image"]})
        """
        from fastimg.map.overlay import MapRequest, map_store

        return map_store(
            self,
            MapRequest(fn, batched, batch_size, fn_kwargs, workers, key, refresh, progress),
            remove_columns,
        )

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        batch_size: int = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
        workers: int = 1,
        key: str | None = None,
        refresh: bool = False,
        progress: bool = True,
    ) -> "Store":
        """A view of the rows for which `fn` is true. It is cached as `map` is.

        Args:
            fn: Takes a row as a dict. If `batched`, it returns a truth value for each row.
            batched: The function takes a mapping of columns, and not one row.
            batch_size: Rows in each such call.
            fn_kwargs: More arguments for the function.
            workers: Threads. They help where the function releases the GIL, as NumPy and Pillow do.
            key: Stands for all that the function uses, where that can't be fingerprinted.
            refresh: Compute again, though the result is in the cache.
            progress: Show progress on stderr, and why the cache was missed.

        Example:
            bright = store.filter(lambda row: row["image"].mean() > 100)
        """
        from fastimg.map.overlay import MapRequest, map_store

        request = MapRequest(fn, batched, batch_size, fn_kwargs, workers, key, refresh, progress)
        return map_store(self, request, self.columns, is_filter=True)


def open(
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    storage_options: StorageOptions | None = None,
    cache_limit: int | str | None = None,
) -> Store:
    """Opens one split of a store. No pixel is read until it is used.

    Args:
        path: The store's folder, or its URL.
        split: Its name, or a slice such as "train[:10%]". It may be left out if there is only one.
        storage_options: For fsspec, with a URL.
        cache_limit: The most that downloaded chunks may take on disk, such as "50GiB".

    Example:
        store = fastimg.open("mnist.zarr", "train")
    """
    files, manifest = connect(
        path, storage_options, None if cache_limit is None else parse_bytes("cache_limit", cache_limit)
    )
    name = None if split is None else str(split)
    slices = [] if any(spec.name == name for spec in manifest.splits) else slices_of(name)
    if slices and len(split_names(name)) > 1:
        raise UsageError(
            f"a Store holds rows of one split. For split={split!r}, use fastimg.load, or add two datasets"
        )
    spec = find_split(manifest, slices[0].split if slices else name, files.location)
    check_last_shards(files, spec)
    store = Store._of(build_store(files, spec))
    return store.select(sliced_rows(slices, len(store))) if slices else store
