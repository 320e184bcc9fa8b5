"""The accessor that users hold."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import xxhash

from fastimg.errors import ColumnError, RowError, UsageError
from fastimg.format.manifest import PIXEL_KINDS, digest_of
from fastimg.store.columns import Column, SelectedColumn, describe
from fastimg.store.indexing import Selection, compose, out_of_range, resolve, resolve_rows
from fastimg.units import listing

_IMAGE_NAMES = ("image", "img")
LABEL_NAMES = ("label", "labels", "cls", "class", "target", "fine_label", "category", "class_id", "y")


class Store:
    """The rows of one split. Made by `fastimg.open`; immutable, and pickled without its data."""

    __slots__ = (
        *("_columns", "_originals", "_length", "_readers", "path", "split"),
        *("_first_name", "_first", "_second_name", "_second", "_is_pair", "__weakref__"),
    )

    def __init__(
        self, columns: dict[str, Column], originals: dict[str, Column], path: str, split: str
    ) -> None:
        self.path = path
        self.split = split
        self._columns = columns
        self._originals = originals
        self._length = len(next(iter(columns.values())))
        self._readers: list[tuple[str, Any]] = []
        self._is_pair = False

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Store, (self._columns, self._originals, self.path, self.split)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> Any:
        """A row for an int, a column for a name, and a dict of arrays for a slice, list or mask."""
        # An image and a label is the common case, and here every bytecode shows in the benchmark.
        if type(key) is int and self._is_pair:
            try:
                return {self._first_name: self._first[key], self._second_name: self._second[key]}
            except (IndexError, OverflowError):
                raise out_of_range(key, self._length) from None
        return self._read(key)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        columns = "; ".join(f"{name}: {describe(column.spec)}" for name, column in self._columns.items())
        return f"<Store {self.path} [{self.split}], {self._length:,} rows; {columns}>"

    def _repr_html_(self) -> str:
        from fastimg.store.preview import as_html

        return as_html(self)

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    @property
    def classes(self) -> list[str] | None:
        """Class names of the label column, if it has any. For another column: `store[name].classes`."""
        named = [name for name, column in self._columns.items() if column.classes is not None]
        name = choose(named, LABEL_NAMES[:2], "class names", "store[name].classes")
        return None if name is None else self._columns[name].classes

    def encoded(self, row: int, column: str | None = None) -> Any:
        """The original file of an image as bytes, or a list of them for a list of images."""
        column = image_column(self, "column=") if column is None else self._column(column).spec.name
        if column not in self._originals:
            raise UsageError(
                f"{self.path} has no originals for column {column!r}. They are kept only for images that "
                "came as files, and only with keep_encoded=True (--keep-encoded)."
            )
        index = resolve(row, self._length)
        if not isinstance(index, int):
            raise RowError(f"encoded() takes one row, not {row!r:.80}")
        original = self._originals[column].item(index)
        return [item.tobytes() for item in original] if isinstance(original, list) else original.tobytes()

    def select(self, rows: Any) -> "Store":
        """A view of the given rows: indices, a slice, a range or a boolean mask. Nothing is copied."""
        chosen = resolve_rows(rows, self._length)
        composed: dict[int, Selection] = {}  # columns that shared a selection go on sharing one

        def narrow(columns: dict[str, Column]) -> dict[str, Column]:
            narrowed: dict[str, Column] = {}
            for name, column in columns.items():
                if not isinstance(column, SelectedColumn):
                    narrowed[name] = SelectedColumn(column, chosen)
                    continue
                if id(column.rows) not in composed:
                    composed[id(column.rows)] = compose(column.rows, chosen)
                narrowed[name] = SelectedColumn(column.base, composed[id(column.rows)])
            return narrowed

        return Store(narrow(self._columns), narrow(self._originals), self.path, self.split)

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
        """A store with the columns that `fn` returns merged into each row. Always cached: see docs/map.md."""
        from fastimg.cache.map import Request, map_store

        return map_store(
            self, Request(fn, batched, batch_size, fn_kwargs, workers, key, refresh, progress), remove_columns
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
        """A view of the rows for which `fn` is true. Cached as `map` is."""
        from fastimg.cache.map import Request, map_store

        request = Request(fn, batched, batch_size, fn_kwargs, workers, key, refresh, progress)
        return map_store(self, request, self.columns, is_filter=True)

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            raise ColumnError(f"{self.path} has no column {name!r}; it has {listing(self._columns, 50)}")
        return self._columns[name]

    def _read(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._column(key)
        rows = key if type(key) is int and 0 <= key < self._length else resolve(key, self._length)
        if isinstance(rows, int):
            return {name: reader[rows] for name, reader in self._readers or self._bind_readers()}
        return {name: column.read(rows) for name, column in self._columns.items()}

    def _bind_readers(self) -> list[tuple[str, Any]]:
        readers = [(name, column.reader()) for name, column in self._columns.items()]
        if len(readers) == 2:
            (self._first_name, self._first), (self._second_name, self._second) = readers
            self._is_pair = True
        self._readers = readers
        return readers


def originals_of(store: Store, column: str) -> Column | None:
    return store._originals.get(column)


def fingerprint(store: Store) -> str:
    """Follows from the content and the selected rows, and not from where the store lies."""
    selections: dict[int, str] = {}

    def describe_rows(column: Column) -> str | None:
        if not isinstance(column, SelectedColumn) or (
            column.rows.__class__ is range and column.rows == range(len(column.base))
        ):
            return None
        if id(rows := column.rows) not in selections:
            selections[id(rows)] = (
                repr(rows) if isinstance(rows, range) else xxhash.xxh3_128_hexdigest(rows.data)
            )
        return selections[id(rows)]

    return digest_of([[name, own.spec.content(), describe_rows(own)] for name, own in store._columns.items()])


def choose(candidates: list[str], preferred: tuple[str, ...], what: str, remedy: str) -> str | None:
    """The only candidate, or the only one with a preferred name; None if there are no candidates."""
    best = [name for name in candidates if name.lower() in preferred] or candidates
    if len(best) > 1:
        raise UsageError(f"several columns have {what}: {listing(candidates, 50)}. Choose one with {remedy}")
    return best[0] if best else None


def image_column(store: Store, remedy: str = "image=") -> str:
    for kind in PIXEL_KINDS:
        names = [name for name in store.columns if store[name].spec.kind == kind]
        if (name := choose(names, _IMAGE_NAMES, "images", remedy)) is not None:
            return name
    raise UsageError(f"{store.path} has no image column; its columns are {listing(store.columns, 50)}")


def target_column(store: Store, image: str) -> str | None:
    """The column that holds labels, going by class names, then masks and the usual names."""
    specs = [store[name].spec for name in store.columns if name != image]
    candidates = [
        spec.name
        for spec in specs
        if spec.classes is not None or spec.kind == "mask" or spec.name.lower() in LABEL_NAMES
    ] or [spec.name for spec in specs if re.search("label|class", spec.name.lower())]
    if not candidates and len(specs) == 1 and specs[0].kind == "array" and not specs[0].item_shape:
        is_number = specs[0].data.dtype.startswith(("int", "uint"))
        candidates = (
            [specs[0].name]
            if is_number and not re.search("id|index|row|column_", specs[0].name.lower())
            else []
        )
    return choose(candidates, LABEL_NAMES[:2], "labels", "target=")
