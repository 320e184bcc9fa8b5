"""Assigns each row to a split. Options take priority, then lists and annotation files, then folder names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from fastimg.errors import SourceError
from fastimg.sources.splits import in_usual_order, usual_name
from fastimg.sources.trees.containers import Member, members_in
from fastimg.sources.trees.tree import Selection, Tree
from fastimg.system.units import listing, some

Description = dict[str | None, list[Selection] | list[int]]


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
            if usual_name(folder) not in stated:  # the caller merely renamed the split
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
