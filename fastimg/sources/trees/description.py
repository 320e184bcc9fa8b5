"""The one decision on a tree's splits: options come first, then what its files state, and last its folders."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.sources.rows import Field
from fastimg.sources.splits import in_usual_order, usual_name
from fastimg.sources.trees.members import Member, StatedSplits, members_in
from fastimg.sources.trees.samples import FolderKey, GroupedFiles, Meaning, interpret
from fastimg.system.units import listing, some

# ------------------------------------------------------------------------------------------------------------
# The rows of one split of a tree, before any image is read.


Files = dict[str, list[Any]]
"""Columns of members, or of lists of them."""


@dataclass
class Table:
    fields: list[Field] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    values: dict[str, pa.Array] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    """Columns of masks that are blank where a row has no file."""
    numbers: np.ndarray | None = None
    """In a sample, each row's number in the whole split."""
    origin: str = ""

    def __len__(self) -> int:
        return len(self.first_members)

    @property
    def first_members(self) -> list[Any]:
        return self.files[self.fields[0].name]

    def add_files(self, name: str, kind: str, cells: list[Any], masks: Sequence[str]) -> None:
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

    def sample(self, rows: np.ndarray) -> "Table":
        files = {name: [cells[row] for row in rows] for name, cells in self.files.items()}
        values = {name: column.take(rows) for name, column in self.values.items()}
        return replace(self, files=files, values=values, numbers=rows)


# ------------------------------------------------------------------------------------------------------------
# The one decision on a tree's splits: options come first, then what its files state, and last its folders.


@dataclass(eq=False)
class Selection:
    """The rows that one list or annotation file gives, and their split if it states one."""

    origin: str
    split: str | None
    files: Files
    values: pa.Table = field(default_factory=lambda: pa.table({}))
    is_option: bool = False
    """The caller named its split."""

    @cached_property
    def leads(self) -> list[Member]:
        """Each row's first image."""
        return [cell[0] if isinstance(cell, list) else cell for cell in next(iter(self.files.values()))]

    def by_split(self, splits: Iterable[str | None]) -> list["Selection"]:
        """Divides it, given a split for each row."""
        rows = defaultdict(list)
        for row, split in enumerate(splits):
            rows[split].append(row)
        return [replace(self.take(own), split=split) for split, own in rows.items()]

    def take(self, rows: list[int]) -> "Selection":
        files = {name: [cells[row] for row in rows] for name, cells in self.files.items()}
        values = self.values.take(pa.array(rows, pa.int64())) if self.values.num_columns else self.values
        return replace(self, files=files, values=values)

    def __str__(self) -> str:
        return f"{self.split!r} by {self.origin}"


Description = dict[str | None, list[Selection] | list[int]]
"""For each split, the selections that give its rows, or else the rows of the tree that its folders give."""


class Tree:
    """The samples of a folder or an archive, each with the split and the class that its path suggests."""

    def __init__(
        self, samples: GroupedFiles, stated: StatedSplits, *, has_classes: bool, is_named_by_caller: bool
    ) -> None:
        self.is_named_by_caller = is_named_by_caller
        """Whether `stated` has the caller's own names."""
        self.notes, self.warnings, self.samples = list(samples.notes), list(samples.warnings), samples
        columns = (samples.columns[name] for name in samples.images)
        self.leads = [next(filter(None, row)) for row in zip(*columns, strict=True)]
        self.folders: dict[FolderKey, Meaning] = {}
        if samples.meanings is None:
            # Rows share their folder's tuple, as there can be millions of them.
            shared: dict[FolderKey, FolderKey] = {}
            folders = [
                shared.setdefault(folder, folder)
                for name, lead in zip(samples.names, self.leads, strict=True)
                for folder in [(stated.get(lead) or stated.get(lead.container), name.rpartition("/")[0])]
            ]
            self.folders = interpret(Counter(folders))
        self.meanings = samples.meanings or [self.folders[folder] for folder in folders]
        distinct = self.folders.values() or self.meanings
        self.splits = {meaning.split for meaning in distinct}
        self.classes = sorted({own.label for own in distinct if own.label and not own.left_out}) * has_classes

    @cached_property
    def row_of(self) -> dict[Member | None, int]:
        columns = (self.samples.columns[name] for name in self.samples.images)
        return {member: row for column in columns for row, member in enumerate(column) if member}

    def meaning_of(self, image: Member) -> Meaning:
        return self.meanings[self.row_of[image]] if image in self.row_of else Meaning(None, ())

    def selection(
        self, origin: str, split: str | None, images: list[Member], is_option: bool = False
    ) -> Selection:
        return Selection(origin, split, {self.samples.images[0]: images}, is_option=is_option)


def describe(
    tree: Tree,
    selections: list[Selection],
    others: list[Selection],
    rest: Iterable[int],
    *,
    is_complete: bool,
) -> Description:
    """Puts each row in its split.

    `selections` give rows, and `others` only state splits. The tree's rows in `rest` may make up further splits,
    unless the selections are known to be complete.
    """
    stated = {usual_name(own.split) for own in (*selections, *others)}
    other_of = {lead: other for other in others if other.split for lead in other.leads}
    # A split keeps its folder's spelling, such as `valid`, unless the caller spelt it.
    spelling = {usual_name(split): split for split in sorted(tree.splits, key=str)}
    spelling |= {usual_name(own.split): own.split for own in (*others, *selections) if own.is_option}
    clashes: dict[str, list[Member]] = defaultdict(list)

    def split_of(selection: Selection, lead: Member) -> str | None:
        winner, loser, folder = selection, other_of.get(lead), tree.meaning_of(lead).split
        if loser and (loser.is_option or not winner.split):
            winner, loser = loser, winner
        if loser and loser.split and usual_name(loser.split) != usual_name(winner.split):
            clashes[f"in split {winner}, and not in {loser}"].append(lead)
        if not winner.split or winner.is_option:
            return winner.split or folder
        if tree.is_named_by_caller and usual_name(folder) != usual_name(winner.split):
            if usual_name(folder) not in stated:  # only another name for it
                return folder
            clashes[f"in split {winner}, and not in {folder!r} by the source's mapping"].append(lead)
        return spelling.get(usual_name(winner.split), winner.split)

    pieces = [
        piece for own in selections for piece in own.by_split(split_of(own, lead) for lead in own.leads)
    ]
    tree.warnings += [f"put {some(images, 'image', clash)}" for clash, images in clashes.items()]
    tree.warnings += _overlaps(pieces)
    listed: dict[str | None, list[Selection]] = {}
    for piece in pieces:
        listed.setdefault(piece.split, []).append(piece)
    description: Description = {**listed, **_unlisted(tree, pieces, rest, is_complete)}
    if None in description and len(description) > 1:
        raise SourceError(
            f"some images are in the splits {listing(filter(None, description))}, and others in none, as from "
            f"{listed[None][0].origin if None in listed else 'their folders'}. "
            'Name them all, with a mapping such as {"train": a, "test": b} as the source or as annotations='
        )
    return in_usual_order(description)


def _unlisted(
    tree: Tree, pieces: list[Selection], rows: Iterable[int], is_complete: bool
) -> dict[str | None, list[int]]:
    """The folders give the splits that no selection covers. Their other images are left out."""
    used = {member for piece in pieces for cells in piece.files.values() for member in members_in(cells)}
    listed = {None, *(usual_name(piece.split) for piece in pieces)}
    covered = {split for split in tree.splits if pieces and usual_name(split) in listed}
    splits: dict[str | None, list[int]] = defaultdict(list)
    unlisted, loose = [], []
    for row in rows:
        if (lead := tree.leads[row]) in used:
            continue
        if is_complete or (meaning := tree.meanings[row]).split in covered:
            unlisted.append(lead)
        elif meaning.left_out:
            loose.append(lead)
        else:
            splits[meaning.split].append(row)
    if unlisted:
        where = "the metadata" if "metadata" in pieces[0].origin else pieces[0].origin
        report = tree.notes if is_complete else tree.warnings
        report.append(f"left out {some(unlisted, 'image', f'with no row in {where}')}")
    if loose:
        tree.warnings.append(f"left out {some(loose, 'image', 'outside the class or split folders')}")
    return splits


def _overlaps(pieces: list[Selection]) -> Iterator[str]:
    """Refuses an image that one split has from two selections, and warns of one in two splits."""
    first_piece: dict[Member, Selection] = {}
    for piece in pieces:
        shared = [own for own in dict.fromkeys(piece.leads) if first_piece.setdefault(own, piece) != piece]
        if twin := next(
            (first_piece[lead] for lead in shared if first_piece[lead].split == piece.split), None
        ):
            raise SourceError(
                f"{twin.origin} and {piece.origin} list the same images. Choose one with metadata= (--metadata)."
            )
        if shared:
            yield f"split {first_piece[shared[0]]} and split {piece} share {some(shared, 'image')}"
