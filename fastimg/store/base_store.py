"""`BaseStore`: reading a store's rows and columns, and making views of them."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import xxhash

from fastimg.errors import ColumnError, RowError, UsageError, printable
from fastimg.format.manifest import ColumnSpec, digest_of
from fastimg.store.columns.base import Column, RowReader, SelectedColumn, describe
from fastimg.store.indexing import Selection, compose, out_of_range, resolve, resolve_rows
from fastimg.store.roles import LABEL_NAMES, choose, image_column
from fastimg.store.splits import SplitSize, random_generator, split_sizes, stratified_rows
from fastimg.system.units import listing

if TYPE_CHECKING:
    from fastimg.store.statistics import ChannelStats


class BaseStore:
    """The type that conversion, `map` and loading accept. `fastimg.Store` adds the methods that depend on them."""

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
        self._readers: list[tuple[str, RowReader]] = []
        self._is_pair = False

    @classmethod
    def _of(cls, other: "BaseStore") -> Self:
        return cls(other._columns, other._originals, other.path, other.split)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self._columns, self._originals, self.path, self.split)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: object) -> Any:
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
        return printable(f"<Store {self.path} [{self.split}], {self._length:,} rows; {columns}>")

    @property
    def columns(self) -> list[str]:
        """The columns' names."""
        return list(self._columns)

    @property
    def column_names(self) -> list[str]:
        """The same as `columns`, under Hugging Face's name."""
        return self.columns

    @property
    def classes(self) -> list[str] | None:
        """Class names of the label column, if it has any. For another column: `store[name].classes`."""
        named = [name for name, column in self._columns.items() if column.classes is not None]
        name = choose(named, LABEL_NAMES[:2], "class names", "store[name].classes")
        return None if name is None else self._columns[name].classes

    def encoded(self, row: int, column: str | None = None) -> Any:
        """The original file of an image as bytes, or a list of them for a list of images.

        Args:
            row: One index.
            column: The image column, where there are several.

        Example:
            file = fastimg.load("photos", pixels="original").encoded(0)
        """
        column = image_column(self, "column=") if column is None else self._column(column).spec.name
        if (originals := originals_of(self, column)) is None:
            raise UsageError(
                f"{self.path} has no originals for column {column!r}. They are kept only for images that "
                'came as files, and only with keep_encoded=True (--keep-encoded) or pixels="original".'
            )
        index = resolve(row, self._length)
        if not isinstance(index, int):
            raise RowError(f"encoded() takes one row, not {row!r:.80}")
        original = originals.item(index)
        return [item.tobytes() for item in original] if isinstance(original, list) else original.tobytes()

    def sizes(self, column: str | None = None) -> np.ndarray:
        """Each image's height and width, as an int64 array of shape `(rows, 2)`. No pixel is read.

        Args:
            column: The image column, where there are several.

        Example:
            heights, widths = store.sizes().T
            wide = store.select(widths > heights)
        """
        return self._column(image_column(self, "column=") if column is None else column).sizes()

    def select(self, rows: object) -> Self:
        """A view of some rows. Nothing is copied.

        Args:
            rows: Indices, a slice, a range or a boolean mask.

        Example:
            bags = store.select(store["label"] == store.classes.index("Bag"))
        """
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

        return type(self)(narrow(self._columns), narrow(self._originals), self.path, self.split)

    def shuffle(self, seed: int | None = None, generator: np.random.Generator | None = None) -> Self:
        """A view of the rows in a random order, which for one seed is that of Hugging Face's `shuffle`.

        Args:
            seed: Fixes the order. By default it follows from NumPy's global random state.
            generator: Draws the order, in place of `seed`.

        Example:
            sample = store.shuffle(seed=0).select(range(1000))
        """
        return self.select(random_generator(seed, generator).permutation(self._length))

    def train_test_split(
        self,
        test_size: SplitSize = None,
        train_size: SplitSize = None,
        shuffle: bool = True,
        stratify_by_column: str | None = None,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
    ) -> dict[str, Self]:
        """Two views, `"train"` and `"test"`, with the rows that Hugging Face's `train_test_split` would give.

        Args:
            test_size: A share, or a number of rows. By default what `train_size` leaves, or else a quarter.
            train_size: The same. By default what `test_size` leaves.
            shuffle: False takes the first rows for training, and the next for testing.
            stratify_by_column: A column of labels, each of which keeps its share in both parts.
            seed: Fixes the choice. By default it follows from NumPy's global random state.
            generator: Draws the rows, in place of `seed`.

        Example:
            parts = store.train_test_split(0.1, stratify_by_column="label", seed=0)
            train, held_out = parts["train"], parts["test"]
        """
        labels = None if stratify_by_column is None else self._column(stratify_by_column)
        if labels is not None and not shuffle:
            raise UsageError("stratify_by_column= needs shuffle=True")
        if not self._length:
            return {"train": self, "test": self}
        train, test = split_sizes(self._length, train_size, test_size)
        rows: tuple[Selection, Selection]
        if not shuffle:
            rows = range(train), range(train, train + test)
        elif labels is not None:
            rows = stratified_rows(labels, train, test, random_generator(seed, generator))
        else:
            order = random_generator(seed, generator).permutation(self._length)
            rows = order[test : test + train], order[:test]
        return {"train": self.select(rows[0]), "test": self.select(rows[1])}

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        """A view in which one column has another name, and keeps its place.

        Args:
            original_column_name: A column of this store.
            new_column_name: A name that no column has.

        Example:
            store = store.rename_column("label", "labels")
        """
        old, new = self._column(original_column_name).spec.name, new_column_name
        if not isinstance(new, str) or not new or new in self._columns:
            raise UsageError(
                f"the new name must be a text other than {listing(self._columns, 50)}, not {new!r:.60}"
            )
        for name, column in self._columns.items():
            if column.spec.objects is not None and column.spec.objects.image == new:
                raise UsageError(
                    f"the boxes in {name!r} belong to the removed column {new!r}, and may not fit {old!r}. "
                    f"Remove them too, or let map return the new images as {new!r}."
                )

        def renamed(columns: dict[str, Column]) -> dict[str, Column]:
            return {
                new if name == old else name: _with_spec(column, _after_renaming(column.spec, old, new))
                for name, column in columns.items()
            }

        return type(self)(renamed(self._columns), renamed(self._originals), self.path, self.split)

    def remove_columns(self, column_names: str | Iterable[str]) -> Self:
        """A view without some columns, which are then never read.

        Args:
            column_names: One name, or several. At least one column must stay.

        Example:
            images = store.remove_columns("label")
        """
        names = [column_names] if isinstance(column_names, str) else column_names
        removed = {self._column(name).spec.name for name in names}
        columns, originals = (
            {name: column for name, column in group.items() if name not in removed}
            for group in (self._columns, self._originals)
        )
        if not columns:
            raise UsageError(
                f"a store needs a column, so not all of {listing(self._columns, 50)} can be removed"
            )
        return type(self)(columns, originals, self.path, self.split)

    def channel_stats(self, column: str | None = None, *, progress: bool = True) -> "ChannelStats":
        """The mean and standard deviation of each channel over all pixels of these rows, in one pass.

        Whole numbers are scaled as `ToTensor` and `ToDtype(scale=True)` scale them, so that white is 1.

        Args:
            column: The image column, where there are several.
            progress: Show a bar on stderr, if it takes over a second.

        Example:
            normalize = torchvision.transforms.Normalize(*store.channel_stats())
        """
        from fastimg.store.statistics import channel_stats  # which imports tqdm

        name = image_column(self, "column=") if column is None else column
        return channel_stats(self._column(name), progress=progress)

    def with_transform(self, *_: object, **__: object) -> NoReturn:
        """Raises an error that says what takes the place of Hugging Face's method.

        Example:
            dataset = fastimg.FastImageDataset(store, as_dict=True, batch_transform=lambda rows: rows)
        """
        raise UsageError(
            "a Store has no transform. For a function on a dict of lists, as Hugging Face's with_transform and "
            "set_transform take, use FastImageDataset(store, batch_transform=function). For one on an image, "
            "use FastImageDataset(store, transform=function)."
        )

    set_transform = with_transform

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            raise ColumnError(f"{self.path} has no column {name!r}; it has {listing(self._columns, 50)}")
        return self._columns[name]

    def _read(self, key: object) -> Any:
        if isinstance(key, str):
            return self._column(key)
        rows = key if type(key) is int and 0 <= key < self._length else resolve(key, self._length)
        if isinstance(rows, int):
            return {name: reader[rows] for name, reader in self._readers or self._bind_readers()}
        return {name: column.read(rows) for name, column in self._columns.items()}

    def _bind_readers(self) -> list[tuple[str, RowReader]]:
        readers = [(name, column.reader()) for name, column in self._columns.items()]
        if len(readers) == 2:
            (self._first_name, self._first), (self._second_name, self._second) = readers
            self._is_pair = True
        self._readers = readers
        return readers


def _after_renaming(spec: ColumnSpec, old: str, new: str) -> ColumnSpec:
    if spec.objects is not None and spec.objects.image == old:
        spec = replace(spec, objects=replace(spec.objects, image=new))
    return replace(spec, name=new) if spec.name == old else spec


def _with_spec(column: Column, spec: ColumnSpec) -> Column:
    if spec is column.spec:
        return column
    if isinstance(column, SelectedColumn):
        return SelectedColumn(_with_spec(column.base, spec), column.rows)
    other = copy.copy(column)
    other.spec = spec
    return other


def originals_of(store: BaseStore, column: str) -> Column | None:
    """The original files of an image column, if the store has kept them."""
    decoding = store[column].spec.decoding
    if decoding and decoding.pixels == "original":
        return store[column].stored_files()
    return store._originals.get(column)


def fingerprint(store: BaseStore) -> str:
    """A digest of the content and the selected rows. It doesn't depend on where the store lies."""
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

    return digest_of(
        [[name, column.spec.content(), describe_rows(column)] for name, column in store._columns.items()]
    )
