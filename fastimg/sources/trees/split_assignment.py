"""Assigns each row to a split. Options take priority, then lists and annotation files, then folder names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastimg.errors import SourceError
from fastimg.sources.splits import in_usual_order, usual_name
from fastimg.sources.trees.containers import Member, members_in
from fastimg.sources.trees.tree import ListedRows, Tree
from fastimg.system.units import listing, some


class SplitRows(NamedTuple):
    """Where one split's rows come from: lists, or else the indices of samples that its folders hold."""

    lists: list[ListedRows]
    samples: list[int]


def assign_splits(
    tree: Tree,
    row_lists: list[ListedRows],
    others: list[ListedRows],
    rest: Iterable[int],
    *,
    is_complete: bool,
) -> dict[str | None, SplitRows]:
    """Assigns each row to a split.

    `row_lists` give the rows. `others` only say which split some images are in. The samples in `rest` that no
    list names can form further splits by their folders, unless `is_complete` says that the lists name every
    wanted row.
    """
    stated = {usual_name(row_list.split) for row_list in (*row_lists, *others)}
    other_of = {photo: other for other in others if other.split for photo in other.photos}
    # A split keeps its folder's spelling, such as `valid`, unless the caller spelt it.
    spelling = {usual_name(split): split for split in sorted(tree.splits, key=str)}
    spelling |= {
        usual_name(row_list.split): row_list.split
        for row_list in (*others, *row_lists)
        if row_list.split_is_given
    }
    clashes: dict[str, list[Member]] = defaultdict(list)

    def split_of(row_list: ListedRows, photo: Member) -> str | None:
        winner, loser, folder = row_list, other_of.get(photo), tree.role_of(photo).split
        if loser and (loser.split_is_given or not winner.split):
            winner, loser = loser, winner
        if loser and loser.split and usual_name(loser.split) != usual_name(winner.split):
            clashes[f"in split {winner}, and not in {loser}"].append(photo)
        if not winner.split or winner.split_is_given:
            return winner.split or folder
        if tree.splits_are_given and usual_name(folder) != usual_name(winner.split):
            if usual_name(folder) not in stated:  # the caller merely renamed the split
                return folder
            clashes[f"in split {winner}, and not in {folder!r} by the source's mapping"].append(photo)
        return spelling.get(usual_name(winner.split), winner.split)

    pieces = [
        piece
        for row_list in row_lists
        for piece in row_list.by_split(split_of(row_list, photo) for photo in row_list.photos)
    ]
    tree.warnings += [f"put {some(images, 'image', clash)}" for clash, images in clashes.items()]
    tree.warnings += _check_overlaps(pieces)
    listed: dict[str | None, list[ListedRows]] = {}
    for piece in pieces:
        listed.setdefault(piece.split, []).append(piece)
    from_folders = _splits_from_folders(tree, pieces, rest, is_complete)
    assignment = {split: SplitRows(lists, []) for split, lists in listed.items()}
    assignment |= {split: SplitRows([], rows) for split, rows in from_folders.items()}
    if None in assignment and len(assignment) > 1:
        raise SourceError(
            f"some images are in the splits {listing(filter(None, assignment))}, and others in none, as from "
            f"{listed[None][0].origin if None in listed else 'their folders'}. "
            'Name them all, with a mapping such as {"train": a, "test": b} as the source or as annotations='
        )
    return in_usual_order(assignment)


def _splits_from_folders(
    tree: Tree, pieces: list[ListedRows], rows: Iterable[int], is_complete: bool
) -> dict[str | None, list[int]]:
    """The splits that only the folders give. Unlisted images in a split that has a list are left out."""
    used = {member for piece in pieces for cells in piece.files.values() for member in members_in(cells)}
    listed = {None, *(usual_name(piece.split) for piece in pieces)}
    covered = {split for split in tree.splits if pieces and usual_name(split) in listed}
    splits: dict[str | None, list[int]] = defaultdict(list)
    unlisted, loose = [], []
    for row in rows:
        if (photo := tree.photos[row]) in used:
            continue
        if is_complete or (role := tree.roles[row]).split in covered:
            unlisted.append(photo)
        elif role.left_out:
            loose.append(photo)
        else:
            splits[role.split].append(row)
    if unlisted:
        where = "the metadata" if "metadata" in pieces[0].origin else pieces[0].origin
        report = tree.notes if is_complete else tree.warnings
        report.append(f"left out {some(unlisted, 'image', f'with no row in {where}')}")
    if loose:
        tree.warnings.append(f"left out {some(loose, 'image', 'outside the class or split folders')}")
    return splits


def _check_overlaps(pieces: list[ListedRows]) -> Iterator[str]:
    """Raises if two lists put the same image in one split, and yields a warning if it is in two splits."""
    first_piece: dict[Member, ListedRows] = {}
    for piece in pieces:
        shared = [
            photo for photo in dict.fromkeys(piece.photos) if first_piece.setdefault(photo, piece) != piece
        ]
        earlier = (first_piece[photo] for photo in shared)
        if twin := next((other for other in earlier if other.split == piece.split), None):
            raise SourceError(
                f"{twin.origin} and {piece.origin} list the same images. Choose one with metadata= (--metadata)."
            )
        if shared:
            yield f"split {first_piece[shared[0]]} and split {piece} share {some(shared, 'image')}"
