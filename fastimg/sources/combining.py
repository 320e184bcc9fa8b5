"""Making one source from others: joining them, and giving their labels other classes."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastimg.errors import SourceError, UsageError
from fastimg.options import Options
from fastimg.sources.features import require_same_fields
from fastimg.sources.rows import Field, Part, Rows, Source, Split, wanted_fields
from fastimg.store.store import LABEL_NAMES, choose
from fastimg.units import listing


def combine(members: list[tuple[str | None, Source]], options: Options) -> Source:
    """Each source goes in under a new split name or, for None, under its own."""
    any_named = any(name or split for name, source in members for split in source.splits)

    def name_of(new_name: str | None, split: str | None) -> str | None:
        return new_name or split or ("train" if any_named else None)

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for new_name, source in members:
            if own := [split for split in source.splits if name_of(new_name, split) in wanted]:
                yield from (
                    replace(part, split=name_of(new_name, part.split), member=hash((id(source), part.member)))
                    for part in source.parts(own)
                )

    def identity() -> Any:
        identities = [source.identity() for _, source in members]
        return None if None in identities else [[name for name, _ in members], identities]

    whole = Source(", ".join(dict.fromkeys(source.name for _, source in members)), {}, parts, identity)
    whole.is_only_files = all(source.is_only_files for _, source in members)
    for new_name, source in members:
        whole.paths += source.paths
        whole.notes += source.notes
        whole.warnings += source.warnings
        whole.repeatable &= source.repeatable
        whole.links_files |= source.links_files
        for own_name, split in source.splits.items():
            name = name_of(new_name, own_name)
            if earlier := whole.splits.get(name):
                first, other = (wanted_fields(some.fields, options.columns) for some in (earlier, split))
                require_same_fields(first, other, "the sources before it", source.name)
                rows = None if earlier.rows is None or split.rows is None else earlier.rows + split.rows
                split = Split(earlier.fields, rows, (earlier.source_bytes or 0) + (split.source_bytes or 0))
            whole.splits[name] = split
    return whole


def with_classes(source: Source, classes: tuple[str, ...]) -> Source:
    """Labels that are names, or have names, are numbered by `classes`. Bare numbers are given its names."""
    fields = {
        field.name: field
        for split in source.splits.values()
        for field in split.fields
        if field.kind == "value"
    }
    candidates = [
        name for name, field in fields.items() if field.classes is not None or name.lower() in LABEL_NAMES
    ]
    column = choose(candidates, LABEL_NAMES[:2], "labels", "columns=")
    if column is None:
        raise UsageError(f"classes= needs a label column, and {source.name} has only {listing(fields)}")
    warnings = [warning for warning in source.warnings if "classes=" not in warning]
    return replace(relabelled(source, column, classes), warnings=warnings)


def relabelled(
    source: Source, column: str, classes: tuple[str, ...], whose: str = "the given classes"
) -> Source:
    before = {
        name: field for name, split in source.splits.items() for field in split.fields if field.name == column
    }

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for part in source.parts(wanted):
            if (old := before.get(part.split)) is not None:
                change = partial(_relabelled, field=old, classes=classes, whose=whose)
                afar = part.read_afar and partial(change, part.read_afar)
                part = replace(part, read=partial(change, part.read), read_afar=afar)
            yield part

    splits = {
        name: replace(
            split, fields=[Field(column, classes=classes) if f.name == column else f for f in split.fields]
        )
        for name, split in source.splits.items()
    }
    return replace(source, splits=splits, parts=parts)


def with_split_names(source: Source, names: dict[str | None, str]) -> Source:
    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        own = [split for split in source.splits if names[split] in wanted]
        return (replace(part, split=names[part.split]) for part in source.parts(own))

    return replace(source, splits={names[name]: split for name, split in source.splits.items()}, parts=parts)


def _relabelled(
    read: Callable[[], Iterable[Rows]], field: Field, classes: tuple[str, ...], whose: str
) -> Iterator[Rows]:
    numbers = {name: number for number, name in enumerate(classes)}
    for rows in read():
        labels = rows.columns[field.name]
        if not (
            pa.types.is_integer(labels.type)
            or pa.types.is_string(labels.type)
            or pa.types.is_null(labels.type)
        ):
            raise SourceError(
                f"{rows.where(0)}: classes= needs names or whole numbers in {field.name!r}, not {labels.type}"
            )
        new: dict[Any, int | None] = {None: None}
        for label in pc.unique(labels).drop_null().to_pylist():
            if isinstance(label, int) and (label < 0 or (field.classes is None and label < len(classes))):
                new[label] = label
                continue
            name = (
                field.classes[label]
                if field.classes and isinstance(label, int) and label < len(field.classes)
                else label
            )
            if name not in numbers:
                where = rows.where(labels.to_pylist().index(label))
                raise SourceError(f"{where}: its label {name!r} is not among {whose}, {listing(classes)}")
            new[label] = numbers[name]
        renumbered = pa.array([new[label] for label in labels.to_pylist()], pa.int64())
        yield replace(rows, columns={**rows.columns, field.name: renumbered})
