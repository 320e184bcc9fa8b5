"""Tables and plain lists that name the images of a tree."""

import io
import re
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from fastimg.decoding.other_formats import not_data
from fastimg.errors import SourceError
from fastimg.sources.files import reading
from fastimg.sources.huggingface.features import with_names
from fastimg.sources.signatures import stem_of
from fastimg.sources.splits import SPLIT_WORDS, stated_split
from fastimg.sources.tables.header import NAME_TITLES, name_place, tidy_title, unique_names
from fastimg.sources.tables.text_table import PROBED_LINES, TextTable
from fastimg.sources.trees.finder import Finder, Place
from fastimg.store.roles import LABEL_NAMES

_KNOWN_TITLES = (*NAME_TITLES, *LABEL_NAMES, "file_names", "split")


@dataclass
class Listing:
    """A table with a column of image names."""

    place: Place
    table: pa.Table
    name_columns: dict[str, str]
    """For each image column of the result, the table's column that has its names."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    given_split: str | None = None

    @property
    def origin(self) -> str:
        return self.place.origin

    @property
    def split(self) -> str | None:
        """The split that its file's name states."""
        stem = stem_of(self.origin.replace("\\", "/").rpartition(": ")[2]).lower()
        return stem if stem in SPLIT_WORDS else stated_split(self.origin.rpartition(": ")[2])

    def first_names(self) -> list[str]:
        cells = self.table[next(iter(self.name_columns.values()))][:PROBED_LINES].to_pylist()
        return [str(cell[0] if isinstance(cell, list) else cell) for cell in cells if cell not in (None, [])]


def read_listing(content: bytes, place: Place, finder: Finder, encoding: str | None) -> Listing | None:
    """Parses a parquet or text table. None if it has no column of image names."""
    if content and (cause := not_data(content)):
        raise SourceError(f"can't read {place.origin}: {cause}")
    with reading(place.origin, "a table"):
        if content.startswith(b"PAR1"):
            table = pq.read_table(pa.BufferReader(content))
            table.validate(full=True)
            return listing_of(table, place, finder)
        text = TextTable(
            partial(io.BytesIO, content), place.origin, encoding, partial(finder.knows, place=place)
        )
        if not text.is_json and text.names_at is None:
            return None
        text.survey(names_as_text=True)
        table = pa.Table.from_batches(list(text.batches()), text.schema)
        names_at = None if text.is_json else table.column_names.index(text.name_column)
        if name_list := listing_of(table, place, finder, names_at):
            name_list.notes, name_list.warnings = text.notes, text.warnings
        return name_list


def listing_of(table: pa.Table, place: Place, finder: Finder, names_at: int | None = None) -> Listing | None:
    titles = [
        tidy if (tidy := tidy_title(title)) in _KNOWN_TITLES or tidy.endswith("file_name") else title
        for title in table.column_names
    ]
    table = with_names(table, titles := unique_names(titles))
    named = {
        re.sub(r"_?file_name(s?)$", r"\1", title).removesuffix("s" * (title == "file_names"))
        or "image": title
        for title in titles
        if re.search(r"(^|_)file_names?$", title)
    }
    if not named and names_at is None:
        columns = [table[title][:PROBED_LINES].to_pylist() for title in titles]
        names_at = name_place(titles, columns, partial(finder.knows, place=place), place.origin)
    if not named and names_at is not None:
        named = {"image": titles[names_at]}
    return Listing(place, table, named) if named else None
