"""Tables and plain lists that name the images of a tree, and joining them to its files."""

import io
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastimg.errors import SourceError
from fastimg.sources.delimited import Dialect, text_lines, typed_column, unique_names
from fastimg.sources.features import with_names
from fastimg.sources.files import not_data, reading
from fastimg.sources.signatures import IMAGE_EXTENSIONS, extension
from fastimg.sources.text_tables import json_rows
from fastimg.sources.trees.members import Member
from fastimg.sources.values import arrow_column
from fastimg.store.store import LABEL_NAMES
from fastimg.units import listing

_NAME_COLUMNS = (
    "file_name",
    "filename",
    "file",
    "path",
    "filepath",
    "file_path",
    "image",
    "image_path",
    "img",
)
_NAME_THEN_REST = re.compile(rf"(.*?\.(?:{'|'.join(IMAGE_EXTENSIONS)}))(?:\s+(.*))?", re.IGNORECASE)
_PROBED_ROWS = 200


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(name.strip().replace("\\", "/")))


class Finder:
    """Finds an image from the many ways in which a list may name it."""

    def __init__(self, images: list[Member], masks: Iterable[Member | None] = ()) -> None:
        """A name that fits an image and its mask means the image."""
        self._masks = set(masks)
        self._exact = {_normal(member.name): member for member in images}
        self._by_stem: dict[str, list[str]] = {}
        self._prefix = ""

    def find(self, name: Any, folder: str) -> Member | None:
        """`folder` is where the list lies, which is where its names start from if they fit there."""
        if not isinstance(name, str | int) or name == "":
            return None
        name = _normal(str(name))
        if member := self._exact.get(posixpath.normpath(posixpath.join(folder, name))) or self._exact.get(
            name
        ):
            return member
        return (
            self._exact.get(self._prefix + name)
            if "/" in name and self._prefix + name in self._exact
            else self._search(name, folder)
        )

    def _search(self, name: str, folder: str) -> Member | None:
        """By the end of the path, in any letter case, with or without an extension."""
        if not self._by_stem:
            for own in self._exact:
                self._by_stem.setdefault(posixpath.basename(own).rpartition(".")[0].lower(), []).append(own)
        wanted, has_ending = name.lower().lstrip("./"), extension(name) in IMAGE_EXTENSIONS
        stem = posixpath.basename(wanted.rpartition(".")[0] if has_ending else wanted)
        matches = []
        for own in self._by_stem.get(stem, ()):
            path = own.lower() if has_ending else own.lower().rpartition(".")[0]
            if f"/{path}".endswith(f"/{wanted}") or f"/{wanted}".endswith(f"/{path}"):
                matches.append(own)
        matches = [own for own in matches if self._exact[own] not in self._masks] or matches
        matches = [own for own in matches if own.startswith(f"{folder}/")] or matches
        if len(matches) > 1:
            raise SourceError(
                f"the name {name!r} fits several images: {listing(matches)}. Give more of its path in the "
                "list, or convert one folder at a time, with its list as metadata= (--metadata)."
            )
        if matches and matches[0].endswith(f"/{name}"):
            self._prefix = matches[0][: -len(name)]
        return self._exact[matches[0]] if matches else None


@dataclass
class Listing:
    origin: str
    folder: str
    table: pa.Table
    name_columns: dict[str, str]
    """For each image column of the result, the table's column that has its names."""


def read_listing(content: bytes, origin: str, folder: str, finder: Finder) -> Listing | None:
    """None if the file names none of the images."""
    if content and (cause := not_data(content)):
        raise SourceError(f"can't read {origin}: {cause}")

    def is_name(value: Any) -> bool:
        return finder.find(value, folder) is not None

    with reading(origin, "a table"):
        if content.startswith(b"PAR1"):
            table: Any = pq.read_table(pa.BufferReader(content))
            table.validate(full=True)
        elif next((line.strip() for line in text_lines(io.BytesIO(content)) if line.strip()), "")[:1] in (
            "{",
            "[",
        ):
            rows = list(json_rows(text_lines(io.BytesIO(content)), origin))
            names = dict.fromkeys(name for row in rows for name in row)
            table = pa.table(
                {name: arrow_column([row.get(name) for row in rows], name, origin) for name in names}
            )
        else:
            table = _delimited(content, origin, is_name)
    return None if table is None else listing_of(table, origin, folder, is_name)


def listing_of(table: pa.Table, origin: str, folder: str, is_name: Any) -> Listing | None:
    known = (*_NAME_COLUMNS, *LABEL_NAMES, "file_names", "split")
    tidy = [re.sub(r"[ -]", "_", name.strip().lower()) for name in table.column_names]
    names = [
        new if new in known or new.endswith("file_name") else old
        for old, new in zip(table.column_names, tidy, strict=True)
    ]
    table = with_names(table, unique_names(names))
    named = {
        re.sub(r"_?file_name(s?)$", r"\1", name).removesuffix("s" * (name == "file_names")) or "image": name
        for name in table.column_names
        if re.search(r"(^|_)file_names?$", name)
    }
    if not named:
        columns = [table[name][:_PROBED_ROWS].to_pylist() for name in table.column_names]
        if (place := _name_place(table.column_names, columns, is_name, origin)) is not None:
            named = {"image": table.column_names[place]}
    return Listing(origin, folder, table, named) if named else None


def _name_place(header: list[str], columns: list[list[Any]], is_name: Any, origin: str) -> int | None:
    """Which column names the images. Where images are named by numbers, labels and row numbers seem to as well."""
    ranks = {}
    for place, values in enumerate(columns):
        title, cells = (
            header[place].lower() if header else "",
            [str(value) for value in values if value not in (None, "")],
        )
        has_endings = any(extension(cell) in IMAGE_EXTENSIONS for cell in cells)
        is_titled = bool(re.search(r"(^|[^a-z])(id|name)|id$|image|img|file|path", title))
        if not has_endings and not any(map(is_name, cells)):
            continue
        if not has_endings and all(cell.isdecimal() for cell in cells):
            is_labels = (
                "label" in title
                or "class" in title
                or (len(columns) == 1 and re.search("label|class", origin.rpartition("/")[2].lower()))
            )
            if is_labels or (header and not is_titled) or (not header and len(set(cells)) < len(cells)):
                continue
        ranks[place] = has_endings, title in _NAME_COLUMNS, is_titled
    best = [place for place in ranks if ranks[place] == max(ranks.values())]
    if len(best) > 1 and not ranks[best[0]][0]:
        raise SourceError(
            f"{origin}: columns {listing(best)} could each name the images. Call the right one file_name."
        )
    return best[0] if best else None


def _delimited(content: bytes, origin: str, is_name: Any) -> pa.Table | None:
    dialect = Dialect.sniff(content[: 1 << 18])

    def names_an_image(cell: str) -> bool:
        return extension(cell) in IMAGE_EXTENSIONS or is_name(cell)

    def rows() -> Iterator[tuple[int, list[str]]]:
        lines = text_lines(io.BytesIO(content))
        if not spaced:
            return dialect.rows(lines, origin)
        return ((number, _spaced_cells(line)) for number, line in enumerate(lines, 1) if line.strip())

    # "my photo.jpg tabby, tabby cat" has a comma, and yet spaces are what part its cells.
    for spaced in (False, True):
        header: list[str] = []
        body: list[list[str]] = []
        for count, (number, cells) in enumerate(rows()):
            if not body and not any(map(names_an_image, cells)):
                header = header if _has_name_column(header) and not _has_name_column(cells) else cells
                if count > _PROBED_ROWS:
                    break
            elif not body and not spaced and _is_spaced(cells, is_name):
                break
            elif body and not spaced and any(cells[max(len(body[0]), len(header)) :]):
                raise SourceError(
                    f"{origin}, line {number}: it has {len(cells)} cells, and the lines above have fewer"
                )
            elif cells != header or not body:
                body.append(cells)
        if body:
            return _table(
                " ".join(header).split() if spaced else header, body, dialect, is_name, spaced, origin
            )
    return None


def _has_name_column(cells: list[str]) -> bool:
    return any(re.sub(r"[ -]", "_", cell.lower()) in _NAME_COLUMNS for cell in cells)


def _is_spaced(cells: list[str], is_name: Any) -> bool:
    return not any(map(is_name, cells)) and any(map(is_name, _spaced_cells(" ".join(cells))))


def _spaced_cells(line: str) -> list[str]:
    """A name may have spaces up to its extension, and so may a label that is not a row of numbers."""
    match = _NAME_THEN_REST.fullmatch(line := line.strip())
    name, rest = (match[1], match[2] or "") if match else (*line.split(maxsplit=1), "")[:2]
    first, _, after = name.partition(" ")
    cells = [first, after] if first.isdigit() and "/" in after else [name]
    words = rest.split()
    numbers = [bool(re.fullmatch(r"[-+.\deE]+", word)) for word in words]
    return cells + (words if all(numbers) or (len(words) > 2 and all(numbers[1:])) else [rest])


def _table(
    header: list[str], body: list[list[str]], dialect: Dialect, is_name: Any, spaced: bool, origin: str
) -> pa.Table | None:
    width = max(map(len, body))
    if (
        len(header) == width - 1 > 1 and extension(body[0][0]) in IMAGE_EXTENSIONS
    ):  # as CelebA's header leaves it out
        header = ["file_name", *header]
    cells = [
        [row[place] if place < len(row) else "" for row in body] for place in range(max(width, len(header)))
    ]
    is_header = len(header) >= width and all(header[place] for place in range(1, width) if any(cells[place]))
    if not is_header or (spaced and len(header) > width):
        header, cells = [], cells[:width]
    name_place = _name_place(header, [values[:_PROBED_ROWS] for values in cells], is_name, origin)
    if name_place is None:
        return None
    if not header:
        # With no header, the label follows the name. One before it may be a mere row number, as in CUB's lists.
        counts_rows = all(cell.isdecimal() and int(cell) - row in (0, 1) for row, cell in enumerate(cells[0]))
        label_place = name_place + 1 if name_place + 1 < width else None if counts_rows else 0
        header = [
            "file_name" if p == name_place else "label" if p == label_place else f"column_{p}"
            for p in range(width)
        ]
    columns = {
        name: pa.array(values, pa.string()) if place == name_place else typed_column(values, dialect)
        for place, (name, values) in enumerate(zip(unique_names(header), cells, strict=True))
        if header[place] or any(values)
    }
    return pa.table(columns)
