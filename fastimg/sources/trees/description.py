"""The one decision on a tree's splits: options come first, then what its files state, and last its folders."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.sources.splits import in_usual_order, usual_name
from fastimg.sources.trees.folders import FolderKey, Meaning, interpret
from fastimg.sources.trees.members import Member, StatedSplits, members_in
from fastimg.sources.trees.samples import GroupedFiles
from fastimg.units import counted, listing


@dataclass
class Selection:
    """The rows that one list or annotation file gives, and their split if it states one."""

    origin: str
    split: str | None
    files: dict[str, list[Any]]
    values: pa.Table = field(default_factory=lambda: pa.table({}))
    is_option: bool = False
    """The caller named its split."""

    @cached_property
    def leads(self) -> list[Member]:
        """Each row's first image."""
        return [cell[0] if isinstance(cell, list) else cell for cell in next(iter(self.files.values()))]

    def by_split(self, splits: Iterable[str | None]) -> list["Selection"]:
        """Divides it, given a split for each row."""
        rows: dict[str | None, list[int]] = {}
        for row, split in enumerate(splits):
            rows.setdefault(split, []).append(row)
        return [replace(self.take(own), split=split) for split, own in rows.items()]

    def take(self, rows: list[int]) -> "Selection":
        files = {name: [cells[row] for row in rows] for name, cells in self.files.items()}
        return replace(
            self,
            files=files,
            values=self.values.take(rows) if self.values.num_columns and rows else self.values[:0],
        )


Description = dict[str | None, list[Selection] | list[int]]
"""For each split, the selections that give its rows, or else the rows of the tree that its folders give."""


class Tree:
    """The samples of a folder or an archive, each with the split and the class that its path suggests."""

    def __init__(self, samples: GroupedFiles, stated: StatedSplits, *, has_classes: bool) -> None:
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
        self.classes = sorted(
            {own.label for own in distinct if has_classes and own.label and not own.left_out}
        )

    @cached_property
    def row_of(self) -> dict[Member | None, int]:
        columns = (self.samples.columns[name] for name in self.samples.images)
        return {member: row for column in columns for row, member in enumerate(column) if member}

    def meaning_of(self, image: Member) -> Meaning:
        return self.meanings[self.row_of[image]] if image in self.row_of else Meaning(None, ())


def describe(
    tree: Tree,
    selections: list[Selection],
    others: list[Selection],
    candidates: Iterable[int],
    *,
    is_named_by_caller: bool,
    is_complete: bool,
) -> Description:
    """Puts each row in its split.

    `selections` give rows. `others` only state splits. `candidates` are the tree's rows that may make up further
    splits, unless the selections are known to be complete. `is_named_by_caller` says where the tree's splits are from.
    """
    stated = {usual_name(own.split) for own in (*selections, *others)}
    other_of = {lead: other for other in others if other.split for lead in other.leads}
    # A split keeps its folder's spelling, such as `valid`, unless the caller spelt it.
    spelling = {usual_name(split): split for split in sorted(tree.splits, key=str)}
    spelling |= {usual_name(own.split): own.split for own in (*others, *selections) if own.is_option}

    def split_of(selection: Selection, lead: Member) -> str | None:
        other, folder = other_of.get(lead), tree.meaning_of(lead).split
        winner = other if other and (other.is_option or not selection.split) else selection
        if other and selection.split and usual_name(other.split) != usual_name(selection.split):
            clashes.setdefault((_named(winner), _named(selection if winner is other else other)), []).append(
                lead
            )
        if not winner.split or winner.is_option:
            return winner.split or folder
        if is_named_by_caller and usual_name(folder) != usual_name(winner.split):
            if usual_name(folder) not in stated:  # only another name for it
                return folder
            clashes.setdefault((_named(winner), f"{folder!r} by the source's mapping"), []).append(lead)
        return spelling.get(usual_name(winner.split), winner.split)

    clashes: dict[tuple[str, str], list[Member]] = {}
    listed: dict[str | None, list[Selection]] = {}
    for selection in selections:
        for piece in selection.by_split(split_of(selection, lead) for lead in selection.leads):
            listed.setdefault(piece.split, []).append(piece)
    tree.warnings += [
        f"put {counted(len(images), 'image')} in split {taken}, and not in {other}: {_names(images)}"
        for (taken, other), images in clashes.items()
    ]
    tree.warnings += _overlaps([piece for pieces in listed.values() for piece in pieces])
    description: Description = {**listed, **_unlisted(tree, listed, candidates, is_complete)}
    if None in description and len(description) > 1:
        raise SourceError(
            f"some images are in the splits {listing(filter(None, description))}, and others in none, as from "
            f"{listed[None][0].origin if None in listed else 'their folders'}. "
            'Name them all, with a mapping such as {"train": a, "test": b} as the source or as annotations='
        )
    return in_usual_order(description)


def _unlisted(
    tree: Tree, listed: dict[str | None, list[Selection]], candidates: Iterable[int], is_complete: bool
) -> dict[str | None, list[int]]:
    """The folders give the splits that no selection covers. Their other images are left out."""
    pieces = [piece for own in listed.values() for piece in own]
    used = {member for piece in pieces for cells in piece.files.values() for member in members_in(cells)}
    covered = {
        split for split in tree.splits if listed and usual_name(split) in {None, *map(usual_name, listed)}
    }
    rest: dict[str | None, list[int]] = {}
    unlisted, loose = [], []
    for row in candidates:
        if (lead := tree.leads[row]) in used:
            continue
        if is_complete or (meaning := tree.meanings[row]).split in covered:
            unlisted.append(lead)
        elif meaning.left_out:
            loose.append(lead)
        else:
            rest.setdefault(meaning.split, []).append(row)
    if unlisted:
        where = "the metadata" if not pieces or "metadata" in pieces[0].origin else pieces[0].origin
        (tree.notes if is_complete else tree.warnings).append(
            f"left out {counted(len(unlisted), 'image')} with no row in {where}: {_names(unlisted)}"
        )
    if loose:
        tree.warnings.append(
            f"left out {counted(len(loose), 'image')} outside the class or split folders: {_names(loose)}"
        )
    return rest


def _overlaps(pieces: list[Selection]) -> list[str]:
    """Refuses an image that one split has from two selections, and warns of one in two splits."""
    warnings, leads = [], [set(piece.leads) for piece in pieces]
    if len(set().union(*leads)) == sum(map(len, leads)):
        return []
    for (first, _), (second, others) in combinations(zip(pieces, leads, strict=True), 2):
        if not (shared := [lead for lead in dict.fromkeys(first.leads) if lead in others]):
            continue
        if first.split == second.split:
            raise SourceError(
                f"{first.origin} and {second.origin} list the same images. Choose one with metadata= (--metadata)."
            )
        warnings.append(
            f"split {_named(first)} and split {_named(second)} share {counted(len(shared), 'image')}: "
            + _names(shared)
        )
    return warnings


def _named(selection: Selection) -> str:
    return f"{selection.split!r} by {selection.origin}"


def _names(images: Sequence[Member]) -> str:
    return listing((image.name for image in images), 3)
