"""The reader for folders of images and for archives."""

import io
import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa

from fastimg.decoding import other_formats
from fastimg.errors import SourceError
from fastimg.format.manifest import digest_of
from fastimg.format.validate import is_text
from fastimg.options import Options
from fastimg.sources.combining import spread_rows
from fastimg.sources.file_types import extension, is_archive_name, is_image_file
from fastimg.sources.files import FileSet, read_file, reading
from fastimg.sources.python.values import arrow_column, python_rows
from fastimg.sources.rows import (
    PART_BYTES,
    PART_ROWS,
    Blank,
    Field,
    Part,
    Rows,
    Source,
    Split,
    Unreadable,
    wanted_fields,
)
from fastimg.sources.splits import split_in_name
from fastimg.sources.trees import doubts, metadata, tar_archive, zip_archive
from fastimg.sources.trees.annotated import Annotated
from fastimg.sources.trees.annotation_files import AnnotationFiles
from fastimg.sources.trees.description import Table, Tree, describe
from fastimg.sources.trees.detection_folders import voc_folder
from fastimg.sources.trees.finder import Finder
from fastimg.sources.trees.joining import selections_of, tables_of
from fastimg.sources.trees.layout import stated_samples
from fastimg.sources.trees.masks import with_masks
from fastimg.sources.trees.members import (
    Container,
    LooseFiles,
    Member,
    MemberPlace,
    StatedSplits,
    members_in,
    read_together,
    unify_spellings,
)
from fastimg.sources.trees.metadata import Listing
from fastimg.sources.trees.samples import GroupedFiles, group_samples, is_image
from fastimg.sources.trees.unused import account_for
from fastimg.system.units import listing

# ------------------------------------------------------------------------------------------------------------
# Reads the members that a tree's rows need, as parts.


FILE_NAME = "file_name"
_MAX_WAITING_BYTES = 128 << 20
_FETCHED_AT_ONCE = 256
Content = bytes | Unreadable


def _members_in_row(table: Table, fields: list[Field], row: int) -> list[Member]:
    cells = (table.files[field.name][row] for field in fields if field.name in table.files)
    return list(members_in(cells))


@dataclass(frozen=True)
class _Slice:
    """Some rows of a table, and nothing else of it, so that it is small enough to send to a worker."""

    fields: list[Field]
    files: dict[str, list[Any]]
    values: dict[str, pa.Array]
    leads: list[Member]
    positions: np.ndarray
    numbers: np.ndarray
    optional: frozenset[str]

    @classmethod
    def of(cls, table: Table, fields: list[Field], rows: list[int]) -> "_Slice":
        names = [field.name for field in fields]
        files = {name: [table.files[name][row] for row in rows] for name in names if name in table.files}
        values = {name: table.values[name].take(rows) for name in names if name in table.values}
        firsts, positions = table.first_members, np.array(rows)
        leads = [
            first
            if isinstance(first := firsts[row], Member)
            else _members_in_row(table, table.fields, row)[0]
            for row in rows
        ]
        numbers = positions if table.numbers is None else table.numbers[positions]
        return cls(fields, files, values, leads, positions, numbers, table.optional)

    def read(self) -> Iterator[Rows]:
        yield self.rows(read_together(members_in(cell for column in self.files.values() for cell in column)))

    def rows(self, contents: dict[Member, Content]) -> Rows:
        def content(cell: Member | list[Member] | None) -> object:
            return list(map(content, cell)) if isinstance(cell, list) else cell and contents[cell]

        origins = {lead.container.path for lead in self.leads}
        names = [lead.name if len(origins) == 1 else lead.full_name for lead in self.leads]
        origin = origins.pop() if len(origins) == 1 else "the archives"
        rows = Rows(dict(self.values), origin, int(self.numbers[0]), names, self.positions, self.numbers)
        for name, cells in self.files.items():
            rows.files[name] = [cell.name if isinstance(cell, Member) else None for cell in cells]
        for field in self.fields:
            if field.kind.startswith("image"):
                lacking = Unreadable(f"this sample has no file for {field.name!r}")
                missing = Blank() if field.name in self.optional else lacking
                cells = self.files[field.name]
                rows.columns[field.name] = [missing if cell is None else content(cell) for cell in cells]
            elif field.name in self.files:
                parsed = [member and _parsed(member, contents[member]) for member in self.files[field.name]]
                for row, value in enumerate(parsed):
                    if isinstance(value, str) and not is_text(value):
                        parsed[row] = value.encode(errors="surrogateescape").decode(errors="backslashreplace")
                        rows.not_unicode[field.name] += 1
                rows.columns |= python_rows({field.name: parsed}, [field], origin, rows.first_row).columns
            elif field.name not in self.values:
                rows.columns[FILE_NAME] = arrow_column([lead.name for lead in self.leads], FILE_NAME, origin)
        return rows


def _parsed(member: Member, content: Content) -> object:
    """The value in a file that isn't an image, by its extension. Pickles, such as `.pth`, stay bytes."""
    if isinstance(content, Unreadable):
        raise SourceError(f"can't read {member.full_name}: {content.cause}")
    suffix = extension(member.name)
    encoding = member.container.encoding or "utf-8-sig"
    with reading(member.full_name, f"a .{suffix} file"):
        if suffix in ("cls", "cls2", "class", "label", "index", "id", "inx"):
            text = content.decode(encoding, "surrogateescape").strip()
            return int(text) if text.removeprefix("-").isdecimal() else text or None
        if suffix in ("txt", "text", "caption", "xml"):
            return content.decode(encoding, "surrogateescape")
        if suffix == "npy":
            try:
                return np.load(io.BytesIO(content), allow_pickle=False)
            except MemoryError as error:  # NumPy asks for what the header claims, before it reads
                raise ValueError(f"it has {len(content):,} bytes ({error})") from None
        return json.loads(content) if suffix in ("json", "jsn") else content


def _size(cell: Member | list[Member] | None) -> int:
    return cell.size if isinstance(cell, Member) else sum(map(_size, cell or ()))


def direct_parts(split: str | None, table: Table, fields: list[Field]) -> Iterator[Part]:
    """Parts that each worker reads for itself, for folders and archives that can seek."""
    columns = [table.files[field.name] for field in fields if field.name in table.files]
    sizes = np.array([[0] * len(table), *(list(map(_size, cells)) for cells in columns)]).sum(axis=0)
    start = size = 0
    for row, row_size in enumerate(sizes.tolist()):
        size += row_size
        if size >= PART_BYTES or row + 1 - start == PART_ROWS or row + 1 == len(table):
            rows = list(range(start, row + 1))
            yield Part(split, _Slice.of(table, fields, rows).read, rows=len(rows))
            start, size = row + 1, 0


def streamed_parts(
    tables: dict[str | None, tuple[Table, list[Field]]], containers: list[Container]
) -> Iterator[Part]:
    """One pass over the containers for all splits. A row goes out once its last member has gone by."""
    rank = {container: number for number, container in enumerate(containers)}

    def place(member: Member) -> tuple[int, MemberPlace]:
        return rank[member.container], member.place

    uses: Counter[Member] = Counter()
    queue: list[tuple[tuple[int, MemberPlace], str | None, int]] = []
    for split, (table, fields) in tables.items():
        for row in range(len(table)):
            members = _members_in_row(table, fields, row)
            uses.update(members)
            queue.append((max(map(place, members), default=(-1, 0)), split, row))
    queue.sort(key=lambda entry: entry[0])

    def read_in_order() -> Iterator[tuple[Member, Content]]:
        for container, group in itertools.groupby(sorted(uses, key=place), lambda member: member.container):
            # Containers that can seek fetch all that they are asked for at once.
            while members := list(itertools.islice(group, None if container.is_stream else _FETCHED_AT_ONCE)):
                yield from zip(members, container.read(members), strict=True)

    batches: dict[str | None, tuple[list[int], dict[Member, Content]]] = {}
    sizes: Counter[str | None] = Counter()

    def part(split: str | None) -> Part:
        rows, contents = batches.pop(split)
        sizes[split] = 0
        return Part.holding(split, _Slice.of(*tables[split], rows).rows(contents))

    with tempfile.SpooledTemporaryFile(max_size=1) as spill:  # no file is made until something is written
        waiting, incoming = _PendingMembers(spill), read_in_order()
        for _, split, row in queue:
            rows, contents = batches.setdefault(split, ([], {}))
            for member in _members_in_row(*tables[split], row):
                while member not in waiting:
                    waiting.put(*next(incoming))
                uses[member] -= 1
                contents[member] = waiting.get(member, last=not uses[member])
                sizes[split] += member.size
            rows.append(row)
            if sizes[split] >= PART_BYTES or len(rows) == PART_ROWS:
                yield part(split)
        yield from map(part, list(batches))


class _PendingMembers:
    """Members whose rows are not complete yet. If an archive keeps a row's files far apart, they go to disk."""

    def __init__(self, spill: IO[bytes]) -> None:
        self._held: dict[Member, Content | int] = {}
        self._bytes = 0
        self._spill = spill

    def __contains__(self, member: Member) -> bool:
        return member in self._held

    def put(self, member: Member, content: Content) -> None:
        if isinstance(content, bytes) and self._bytes > _MAX_WAITING_BYTES:
            self._held[member] = self._spill.seek(0, io.SEEK_END)
            self._spill.write(content)
        else:
            self._held[member] = content
            self._bytes += member.size

    def get(self, member: Member, *, last: bool) -> Content:
        content = self._held.pop(member) if last else self._held[member]
        if not isinstance(content, int):
            self._bytes -= member.size * last
            return content
        self._spill.seek(content)
        return self._spill.read(member.size)


# ------------------------------------------------------------------------------------------------------------
# The reader for folders of images and for archives.


def claims(name: str) -> bool:
    return is_image_file(name) or is_archive_name(name)


def accepts(head: bytes, name: str) -> bool:
    return zip_archive.accepts(head) or tar_archive.accepts(head)


def read(files: FileSet, options: Options) -> Source:
    members, containers, stated = _list_members(files, options)
    if not (images := list(filter(is_image, members))):
        explanation = other_formats.explanation([member.name for member in members])
        raise SourceError(f"{files.name} has no images. It holds {listing(members)}{explanation}")
    # With boxes=, annotations= names tables, as metadata= does.
    is_chosen = options.metadata is not None or bool(options.boxes and options.annotations)
    is_annotated = bool(options.annotations and not options.boxes)
    has_table = is_chosen or any(metadata.is_metadata(member.name) for member in members)

    # What the paths suggest.
    voc = None if options.layout or has_table else voc_folder(members, options)
    samples, lists = voc or (_samples(members, stated, options, has_table), [])
    samples.keep_order, has_classes = files.keep_order, bool(has_table or options.layout or not is_annotated)
    tree = Tree(samples, stated, has_classes=has_classes, is_named_by_caller=files.is_named_by_caller)
    tree.warnings[:0] = (warning for container in containers for warning in container.warnings)

    # What the files state.
    named = AnnotationFiles(members, options)
    finder = Finder(images, samples.columns.get("mask", ()), files.name)
    annotated = Annotated(named, tree, files.name, options) if is_annotated else None
    listings = metadata.given_listings(options, named, finder) if is_chosen else []
    if not (is_chosen or samples.in_archive_order or voc):
        archives = containers[1:] if files.look_beside and not has_table else []
        listings = metadata.found_listings(named, archives, tree, finder, options)
    lists += selections_of(listings, tree, finder)

    lists_choose = annotated is None or has_table or (bool(lists) and not annotated.states_splits)
    statements = [lists, annotated.selections if annotated else []]
    selections, others = statements if lists_choose else statements[::-1]
    rest = annotated.rows() if annotated and not has_table else range(len(tree.leads))
    is_complete = is_chosen or bool(lists_choose and voc)
    tables = tables_of(describe(tree, selections, others, rest, is_complete=is_complete), tree, options)
    if annotated:
        annotated.add_to(tables, are_chosen=lists_choose)

    tree.warnings += [*doubts.numbered_classes(tree, tables.values()), *doubts.copies(tables.values())]
    is_stated = bool(is_chosen or options.layout or options.annotations or options.boxes)
    if not (listings or is_stated or voc):
        tree.warnings += doubts.other_readings(tree, tables)
    used = named.used.union(_members_of(tables.values()) if listings else ())
    account_for([member for member in samples.unused if member not in used], tree, tables, options, is_stated)

    splits = {}
    for name, table in tables.items():
        splits[name] = _split(table, options)
        if options.limit is not None and len(table) > options.limit:
            tables[name] = table.sample(spread_rows(len(table), options.limit))
            splits[name] = splits[name].sampled(options.limit)

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        chosen = {
            name: (tables[name], wanted_fields(splits[name].fields, options.columns)) for name in wanted
        }
        if any(container.is_stream for container in containers):
            yield from streamed_parts(chosen, containers)
        else:
            for name, (table, fields) in chosen.items():
                yield from direct_parts(name, table, fields)

    joined = _digest(listings, tables) if listings or annotated else ""
    source = Source(files.name, splits, parts, paths=list(dict.fromkeys(named.watched)), joined=joined)
    return source.reporting(dict.fromkeys(tree.notes), dict.fromkeys(tree.warnings))


def _samples(members: list[Member], stated: StatedSplits, options: Options, has_table: bool) -> GroupedFiles:
    if options.layout:
        return stated_samples(members, options.layout, stated)
    samples = group_samples(members, by_key=not has_table and not options.annotations)
    return samples if has_table else with_masks(samples)


def _split(table: Table, options: Options) -> Split:
    wants_names = FILE_NAME in (options.columns or ()) and FILE_NAME not in (table.files | table.values)
    size = sum(member.size for member in _members_of([table]))
    return Split([*table.fields, *[Field(FILE_NAME)] * wants_names], len(table), size, origin=table.origin)


def _members_of(tables: Collection[Table]) -> Iterator[Member]:
    return members_in(cell for table in tables for column in table.files.values() for cell in column)


def _digest(listings: list[Listing], tables: dict[str | None, Table]) -> str:
    files = [[split, "\0".join(own.name for own in _members_of([tables[split]]))] for split in tables]
    return digest_of([[name_list.place.name for name_list in listings], files])


def _list_members(files: FileSet, options: Options) -> tuple[list[Member], list[Container], StatedSplits]:
    loose = LooseFiles(files.name, options.max_member_bytes, encoding=options.encoding)
    containers: list[Container] = [loose]
    members: list[Member] = []
    stated: StatedSplits = {}
    for split, split_files in files.splits.items():
        for file in split_files:
            if files.has_loose_images:
                members.append(Member(loose.decoded(file.name), file.size, loose, file.path))
                if split is not None:
                    stated[members[-1]] = split
                continue
            archive = (zip_archive.Zip if zip_archive.accepts(read_file(file.path, 4)) else tar_archive.Tar)(
                file, options
            )
            containers.append(archive)
            stated[archive] = split
            members += archive.members(file, options.max_metadata_bytes)
    members += [Member(loose.decoded(file.name), file.size, loose, file.path) for file in files.tables]
    unify_spellings(members)
    if len(containers) > 2 and not options.layout:
        _drop_wrappers(members)
    return members, containers, stated


def _drop_wrappers(members: list[Member]) -> None:
    """Removes the top folder where each archive has its own around the classes: `part1/cat`, `part2/cat`."""
    tops: dict[Container, set[str]] = {}
    seconds: dict[Container, set[str]] = {}
    for container, folder in {(member.container, member.folder) for member in members if is_image(member)}:
        top, second, *_ = [*folder.split("/"), ""]
        tops.setdefault(container, set()).add(top)
        seconds.setdefault(container, set()).add(second)
    each_has_one = set(map(len, tops.values())) == {1} and len(set().union(*tops.values())) > 1
    if each_has_one and "" not in set().union(*seconds.values()) and max(map(len, seconds.values())) > 1:
        for member in members:
            (top,) = tops.get(member.container, {""})
            if split_in_name(top) is None:
                member.name = member.name.removeprefix(f"{top}/")
