"""Derives one source from others: joins them, relabels them, renames their splits, and samples or slices their rows."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastimg.errors import SourceError, UsageError
from fastimg.options import Options
from fastimg.sources.rows import Field, Part, Rows, Source, Split, require_same_fields, wanted_fields
from fastimg.sources.text import nfc
from fastimg.store.nested import children, lengths, lists_of, struct_of
from fastimg.store.roles import LABEL_NAMES, choose
from fastimg.store.splits import Slice
from fastimg.system.units import listing


def combine(members: list[tuple[str | None, Source]], options: Options) -> Source:
    """Joins sources. Each comes with the name of the split for its rows, or None to keep its own split names."""
    any_named = any(name or split for name, source in members for split in source.splits)

    def name_of(new_name: str | None, split: str | None) -> str | None:
        return new_name or split or ("train" if any_named else None)

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for new_name, source in members:
            if source_splits := [split for split in source.splits if name_of(new_name, split) in wanted]:
                for part in source.parts(source_splits):
                    member = hash((id(source), part.member))
                    yield replace(part, split=name_of(new_name, part.split), member=member)

    def identity() -> object:
        identities = [source.identity() for _, source in members]
        return None if None in identities else [[name for name, _ in members], identities]

    splits: dict[str | None, Split] = {}
    for new_name, source in members:
        for old_name, split in source.splits.items():
            name = name_of(new_name, old_name)
            if earlier := splits.get(name):
                first, other = (wanted_fields(side.fields, options.columns) for side in (earlier, split))
                require_same_fields(first, other, "the sources before it", source.name)
                split = Split(
                    earlier.fields,
                    _sum(earlier.rows, split.rows),
                    (earlier.source_bytes or 0) + (split.source_bytes or 0),
                    earlier.is_sample or split.is_sample,
                    _sum(earlier.total, split.total),
                )
            splits[name] = split
    sources = [source for _, source in members]
    return Source(
        ", ".join(dict.fromkeys(source.name for source in sources)),
        splits,
        parts,
        identity,
        paths=[path for source in sources for path in source.paths],
        is_only_files=all(source.is_only_files for source in sources),
        joined="".join(source.joined for source in sources),
        links_files=any(source.links_files for source in sources),
        repeatable=all(source.repeatable for source in sources),
        varies=next(filter(None, (source.varies for source in sources)), None),
        boxes=sources[0].boxes if len({source.boxes for source in sources}) == 1 else None,
        notes=list(dict.fromkeys(note for source in sources for note in source.notes)),
        warnings=list(dict.fromkeys(warning for source in sources for warning in source.warnings)),
    )


def _sum(first: int | None, second: int | None) -> int | None:
    """The sum, or None if either count is unknown."""
    return None if first is None or second is None else first + second


def with_classes(source: Source, classes: tuple[str, ...]) -> Source:
    """Applies `classes=`. Labels with names are renumbered by it, and bare numbers take their names from it."""
    fields = {field.name: field for field in source.all_fields() if field.kind == "value"}
    candidates = [name for name in fields if fields[name].classes is not None or name.lower() in LABEL_NAMES]
    marked = [name for name, field in fields.items() if field.objects and field.objects.labels]
    column = choose(marked or candidates, LABEL_NAMES[:2], "labels", "columns=")
    if column is None:
        orientations = {field.orientation_column for field in source.all_fields()}
        others = [name for name in fields if name not in orientations]
        if len(others) != 1:
            advice = ". Name the one with the labels 'label', or keep only that one with columns=" * bool(
                others
            )
            raise UsageError(
                f"classes= needs a label column, and {source.name} has only {listing(others)}{advice}"
            )
        (column,) = others
    warnings = [warning for warning in source.warnings if "classes=" not in warning]
    return replace(relabelled(source, column, classes), warnings=warnings)


def relabelled(
    source: Source, column: str, classes: tuple[str, ...], whose: str = "the given classes"
) -> Source:
    """Renumbers one column by `classes`. `whose` says in an error where those came from."""

    def with_new_classes(old: Field) -> Field:
        if old.name != column:
            return old
        return replace(old, classes=classes) if old.objects else Field(column, classes=classes)

    for name, split in source.splits.items():
        for old in wanted_fields(split.fields, (column,)):
            source = with_rows(source, partial(_relabelled, field=old, classes=classes, whose=whose), [name])
    return source.with_fields(lambda _, fields: list(map(with_new_classes, fields)))


def with_rows(
    source: Source, change: Callable[[Rows], Rows], splits: Collection[str | None] | None = None
) -> Source:
    """Applies `change` to each batch of rows where it is read, which may be in another process."""

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for part in source.parts(wanted):
            if splits is None or part.split in splits:
                again = part.read_in_other_process and partial(_changed, change, part.read_in_other_process)
                part = replace(part, read=partial(_changed, change, part.read), read_in_other_process=again)
            yield part

    return replace(source, parts=parts)


def _changed(change: Callable[[Rows], Rows], read: Callable[[], Iterable[Rows]]) -> Iterator[Rows]:
    return map(change, read())


def with_modes(source: Source, modes: Mapping[str, str]) -> Source:
    return source.with_fields(
        lambda _, fields: [replace(field, mode=modes.get(field.name, field.mode)) for field in fields]
    )


def with_split_names(source: Source, names: dict[str | None, str]) -> Source:
    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        old_names = [split for split in source.splits if names[split] in wanted]
        return (replace(part, split=names[part.split]) for part in source.parts(old_names))

    return replace(source, splits={names[name]: split for name, split in source.splits.items()}, parts=parts)


def _relabelled(rows: Rows, field: Field, classes: tuple[str, ...], whose: str) -> Rows:
    values = rows.columns[field.name]
    if field.objects is None:
        values = _renumbered(values, np.arange(len(rows)), rows, field, classes, whose)
    elif (name := field.objects.labels) is not None:
        fields = children(values)
        counts = lengths(fields[name])
        owners = np.repeat(np.arange(len(rows)), counts)
        labels = _renumbered(fields[name].flatten(), owners, rows, field, classes, whose)
        values = struct_of(fields | {name: lists_of(labels, counts)})
    return replace(rows, columns={**rows.columns, field.name: values})


def _renumbered(
    labels: pa.Array, owners: np.ndarray, rows: Rows, field: Field, classes: tuple[str, ...], whose: str
) -> pa.Array:
    """Each label's number in `classes`. `owners` has each label's row, for the error message."""
    numbers = {nfc(name): number for number, name in enumerate(classes)}
    numbers |= {name: number for number, name in enumerate(classes)}
    kind = labels.type
    if not (pa.types.is_integer(kind) or pa.types.is_string(kind) or pa.types.is_null(kind)):
        raise SourceError(
            f"{rows.where(0)}: classes= needs names or whole numbers in {field.name!r}, not {kind}"
        )
    new_labels: dict[object, int | None] = {None: None}
    for label in pc.unique(labels).drop_null().to_pylist():
        if isinstance(label, int) and (label < 0 or (field.classes is None and label < len(classes))):
            new_labels[label] = label
            continue
        name = label
        if field.classes and isinstance(label, int) and label < len(field.classes):
            name = field.classes[label]
        if isinstance(name, str) and name not in numbers:
            name = nfc(name)
        if name not in numbers:
            where = rows.where(int(owners[labels.to_pylist().index(label)]))
            raise SourceError(f"{where}: its label {name!r} is not among {whose}, {listing(classes)}")
        new_labels[label] = numbers[name]
    return pa.array([new_labels[label] for label in labels.to_pylist()], pa.int64())


# ---- Samples and slices ----


def spread_rows(count: int, limit: int | None) -> np.ndarray:
    """Picks one random row from each of `limit` equal ranges. A fixed stride could miss labels that repeat in
    a cycle.
    """
    if limit is None or count <= limit:
        return np.arange(count)
    edges = np.arange(limit + 1) * count // limit
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def sampled_split(fields: list[Field], count: int | None, taken: int) -> Split:
    """Describes a split of `count` rows, of which the reader has already sampled `taken`."""
    return Split(fields, count) if count in (None, taken) else Split(fields, count).sampled(taken)


def limited(source: Source, limit: int) -> Source:
    """Samples `limit` rows of each split, unless its reader has already done so."""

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
    """Applies slices such as `train[:10%]`. The result has one split, named after the splits that were sliced."""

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
                if is_inside:
                    yield part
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
