"""Some of a source's rows: `limit=`'s sample of each split, and slices such as `train[:10%]`."""

import sys
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from fastimg.errors import UsageError
from fastimg.options import Options
from fastimg.sources.combining import combine
from fastimg.sources.rows import Field, Part, Source, Split
from fastimg.store.splits import Slice


def spread_rows(count: int, limit: int | None) -> np.ndarray:
    """One random row from each of `limit` equal stretches. Even steps could miss labels that repeat in a cycle."""
    if limit is None or count <= limit:
        return np.arange(count)
    edges = np.arange(limit + 1) * count // limit
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def split_with(fields: list[Field], count: int | None, taken: int) -> Split:
    """For a reader that has itself taken some of its `count` rows, or all of them."""
    return Split(fields, count) if count in (None, taken) else Split(fields, count).sampled(taken)


def limited(source: Source, limit: int) -> Source:
    """Cuts each split to `limit` rows. One that its reader has already sampled is left as it is."""

    def is_long(split: Split) -> bool:
        return split.rows is None or split.rows > limit

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        yield from source.parts([name for name in wanted if not is_long(source.splits[name])])
        for name in wanted:
            if is_long(split := source.splits[name]):
                yield from _select_rows(source.parts([name]), spread_rows(split.rows or limit, limit))

    splits = {
        name: split.sampled(split.rows and limit) if is_long(split) else split
        for name, split in source.splits.items()
    }
    return replace(source, splits=splits, parts=parts)


def _select_rows(parts: Iterator[Part], chosen: np.ndarray) -> Iterator[Part]:
    """The rows whose numbers are in the sorted array `chosen`. Parts with none are not read, if possible."""
    offset = 0

    def among_next(count: int) -> np.ndarray:
        return chosen[slice(*np.searchsorted(chosen, [offset, offset + count]))] - offset

    for part in parts:
        if part.rows is not None and not len(among_next(part.rows)):
            offset += part.rows
            continue
        for rows in part.read():
            if len(indices := among_next(len(rows))):
                yield replace(Part.holding(part.split, rows.take(indices)), member=part.member)
            offset += len(rows)
        if offset > chosen[-1]:
            return


def sliced(source: Source, slices: list[Slice], options: Options) -> Source:
    """One split, named after those that the slices come from."""

    def piece(cut: Slice) -> Source:
        split = source.splits[cut.split]
        if split.rows is None and (cut.is_percent or min(cut.start or 0, cut.stop or 0) < 0):
            raise UsageError(
                f"the length of split {cut.split!r} is unknown, so a slice of it must count rows from its start"
            )
        rows = cut.rows(sys.maxsize if split.rows is None else split.rows)
        size = split.rows and split.source_bytes and split.source_bytes * len(rows) // split.rows
        splits: dict[str | None, Split] = {cut.split: Split(split.fields, split.rows and len(rows), size)}
        return replace(source, splits=splits, parts=lambda wanted: _select_range(source.parts(wanted), rows))

    name = "+".join(dict.fromkeys(cut.split for cut in slices))
    joined = combine([(name, piece(cut)) for cut in slices], options)
    return replace(source, splits=joined.splits, parts=joined.parts)


def _select_range(parts: Iterator[Part], wanted: range) -> Iterator[Part]:
    """The rows in `wanted`. Rows that come out of order are chosen by their `positions`."""
    offset = member_offset = 0
    member = None
    for part in parts:
        if part.member != member:
            member, member_offset = part.member, offset
        if part.rows is not None:
            if offset >= wanted.stop:
                return
            is_inside = wanted.start <= offset and offset + part.rows <= wanted.stop
            if is_inside or offset + part.rows <= wanted.start:
                yield from [part] * is_inside
                offset += part.rows
                continue
        for rows in part.read():
            if rows.positions is None and offset >= wanted.stop:
                return
            start = offset if rows.positions is None else member_offset
            positions = start + (np.arange(len(rows)) if rows.positions is None else rows.positions)
            if len(indices := np.flatnonzero((wanted.start <= positions) & (positions < wanted.stop))):
                yield replace(Part.holding(part.split, rows.take(indices)), member=part.member)
            offset += len(rows)
