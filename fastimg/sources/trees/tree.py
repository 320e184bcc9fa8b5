"""The data that the steps of reading a tree pass to each other. None of it holds an image's content."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fastimg.sources.rows import Field, FieldKind
from fastimg.sources.trees.containers import KnownSplits, Member
from fastimg.sources.trees.file_grouping import GroupedFiles
from fastimg.sources.trees.folder_roles import FolderKey, FolderRole, infer_roles

Files = dict[str, list[Any]]
"""Columns of members, or of lists of them."""


@dataclass
class SplitTable:
    """The rows of one split. Columns of files are still members, which haven't been read."""

    fields: list[Field] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    values: dict[str, pa.Array] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    """Columns of masks that are blank where a row has no file."""
    numbers: np.ndarray | None = None
    """In a sample, each row's number in the whole split."""
    origin: str = ""
    """What gave the rows, for messages and dry runs."""

    def __len__(self) -> int:
        return len(self.first_members)

    @property
    def first_members(self) -> list[Any]:
        """The first column, which is always of images."""
        return self.files[self.fields[0].name]

    def add_files(self, name: str, kind: FieldKind, cells: list[Any], masks: Sequence[str]) -> None:
        self.files[name] = cells
        self.fields.append(Field(name, kind, mask=kind == "image" and name in masks))

    def add_values(self, column: Field, values: pa.Array) -> None:
        """Adds a column, or replaces the one of that name."""
        self.values[column.name] = values
        self.fields = list(({other.name: other for other in self.fields} | {column.name: column}).values())

    def add_labels(self, names: Sequence[str | None], classes: Sequence[str], column: str = "label") -> None:
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
        labels = pa.array([numbers[name] for name in names], pa.int64())
        self.add_values(Field(column, classes=tuple(classes)), labels)

    def sample(self, rows: np.ndarray) -> "SplitTable":
        files = {name: [cells[row] for row in rows] for name, cells in self.files.items()}
        values = {name: column.take(rows) for name, column in self.values.items()}
        return replace(self, files=files, values=values, numbers=rows)


@dataclass(eq=False)
class ListedRows:
    """The rows that one table or annotation file lists, and their split if it states one."""

    origin: str
    split: str | None
    files: Files
    values: pa.Table = field(default_factory=lambda: pa.table({}))
    split_is_given: bool = False
    """The caller named the split, so it overrides what files and folders say."""

    @cached_property
    def photos(self) -> list[Member]:
        """Each row's first image."""
        return [cell[0] if isinstance(cell, list) else cell for cell in next(iter(self.files.values()))]

    def by_split(self, splits: Iterable[str | None]) -> list["ListedRows"]:
        """Divides the rows by split. `splits` has an entry for each row."""
        rows = defaultdict(list)
        for row, split in enumerate(splits):
            rows[split].append(row)
        return [replace(self.take(indices), split=split) for split, indices in rows.items()]

    def take(self, rows: list[int]) -> "ListedRows":
        files = {name: [cells[row] for row in rows] for name, cells in self.files.items()}
        values = self.values.take(pa.array(rows, pa.int64())) if self.values.num_columns else self.values
        return replace(self, files=files, values=values)

    def __str__(self) -> str:
        return f"{self.split!r} by {self.origin}"


class Tree:
    """The samples of a folder or an archive, each with the split and the class that its path suggests.

    `photos` and `roles` have an entry for each sample. Later steps add to `notes` and `warnings`.
    """

    def __init__(
        self, samples: GroupedFiles, stated: KnownSplits, *, has_classes: bool, splits_are_given: bool
    ) -> None:
        self.splits_are_given = splits_are_given
        """Whether the split names in `stated` came from the caller's mapping."""
        self.notes, self.warnings, self.samples = list(samples.notes), list(samples.warnings), samples
        columns = (samples.columns[name] for name in samples.images)
        self.photos = [next(filter(None, row)) for row in zip(*columns, strict=True)]
        self.folders: dict[FolderKey, FolderRole] = {}
        if samples.roles is None:
            # Rows share their folder's tuple, as there can be millions of them.
            shared: dict[FolderKey, FolderKey] = {}
            folders = [
                shared.setdefault(folder, folder)
                for name, photo in zip(samples.names, self.photos, strict=True)
                for folder in [(stated.get(photo) or stated.get(photo.container), name.rpartition("/")[0])]
            ]
            self.folders = infer_roles(Counter(folders))
        self.roles = samples.roles or [self.folders[folder] for folder in folders]
        distinct = self.folders.values() or self.roles
        self.splits = {role.split for role in distinct}
        labels = {role.label for role in distinct if role.label and not role.left_out}
        self.classes = sorted(labels) if has_classes else []

    @cached_property
    def row_of(self) -> dict[Member | None, int]:
        """The index of the sample that each image belongs to."""
        columns = (self.samples.columns[name] for name in self.samples.images)
        return {member: row for column in columns for row, member in enumerate(column) if member}

    def role_of(self, image: Member) -> FolderRole:
        return self.roles[self.row_of[image]] if image in self.row_of else FolderRole(None, ())

    def listed_rows(
        self, origin: str, split: str | None, images: list[Member], split_is_given: bool = False
    ) -> ListedRows:
        return ListedRows(origin, split, {self.samples.images[0]: images}, split_is_given=split_is_given)
