"""CSV as people and spreadsheets really save it."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from fastimg.errors import SourceError

# Whole numbers with leading zeros are codes, and stay text.
_WHOLE = r"[-+]?(0|[1-9][0-9]{0,17})"
_REAL = r"[-+]?((0|[1-9][0-9]{0,14})(P[0-9]*)?|P[0-9]+)([eE][-+]?[0-9]{1,3})?|(?i:nan|[-+]?inf)"
_KINDS = (pa.int64(), pa.float64(), pa.bool_())
_MOST_CELL_CHARACTERS = 1 << 30


def _as_windows_text(error: Any) -> tuple[str, int]:
    """Text that isn't UTF-8 nearly always comes from Windows."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("fastimg-cp1252", _as_windows_text)


def text_lines(stream: IO[bytes]) -> Iterator[str]:
    """Lines with their endings, in whichever encoding the first bytes show."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    head = buffered.peek(4)[:4]
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding, errors = "utf-16", "replace"
    elif len(head) == 4 and (head[0::2] == b"\0\0") != (head[1::2] == b"\0\0"):
        encoding, errors = "utf-16-le" if head[0] else "utf-16-be", "replace"
    else:
        encoding, errors = "utf-8-sig", "fastimg-cp1252"
    with io.TextIOWrapper(buffered, encoding, errors, newline="") as text:
        yield from text


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    width: int
    """The usual number of cells in a row."""

    @classmethod
    def sniff(cls, head: bytes) -> "Dialect":
        lines = list(text_lines(io.BytesIO(head)))[:500]
        stated = re.fullmatch(r"sep=(.)\s*", lines[0]) if lines else None
        best, best_score = cls(",", 1), (0.5, False)
        for delimiter in stated[1] if stated else "\t;|,":
            try:
                rows = [cells for _, cells in cls(delimiter, 0).rows(lines, "", strict=False)]
            except SourceError:
                continue
            if rows:
                width, count = max(Counter(map(len, rows)).items(), key=lambda pair: (pair[1], pair[0]))
                split_rows = sum(len(cells) > 1 for cells in rows)
                # Where two fit, the wrong one leaves quotes or the other delimiter in the first line.
                score = (count + split_rows) / (2 * len(rows)), not any('"' in cell for cell in rows[0])
                if width > 1 and score > best_score:
                    best, best_score = cls(delimiter, width), score
        return best

    def rows(
        self, lines: Iterable[str], origin: str, *, strict: bool = True
    ) -> Iterator[tuple[int, list[str]]]:
        """The number and cells of each line that isn't blank."""
        csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if any(cells) and not (reader.line_num == 1 and cells[0].startswith("sep=")):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise SourceError(
                f"{origin}, line {reader.line_num}: its quotes don't pair up ({error})"
            ) from None

    def fitting_kinds(self, cells: list[str]) -> list[Any]:
        """The types, besides text, that can hold all of `cells`."""
        values = pa.array([cell for cell in cells if cell], pa.string())
        real = _REAL.replace("P", r"\." if self.delimiter == "," else "[.,]")
        patterns = zip(_KINDS, (_WHOLE, real, "(?i:true|false)"), strict=True)
        kinds = [
            kind
            for kind, own in patterns
            if pc.all(pc.match_substring_regex(values, f"^({own})$"), min_count=0).as_py()
        ]
        # 1,234 may be a thousand and more, or one and a bit.
        commas = values.filter(pc.match_substring(values, ","))
        unclear = pc.all(pc.match_substring_regex(commas, r"^[-+]?[1-9][0-9]{0,2},[0-9]{3}$")).as_py()
        return [] if unclear else kinds

    def converted(self, cells: list[str], kind: Any) -> pa.Array:
        values = pa.array([cell or None for cell in cells], pa.string())
        if kind == pa.string():
            return values
        return pc.utf8_lower(pc.utf8_ltrim(pc.replace_substring(values, ",", "."), "+")).cast(kind)


def nearly_numeric(name: str, cells: list[str], origin: str) -> list[str]:
    """A warning if a few cells, such as `n/a` or a row of units, turn a column of numbers into text."""
    values = pa.array([cell for cell in cells if cell], pa.string())
    odd = values.filter(pc.invert(pc.match_substring_regex(values, r"^[-+]?[0-9.,]+([eE][-+]?[0-9]+)?$")))
    if not 0 < 2 * len(odd) < len(values):
        return []
    return [
        f"{origin}: column {name!r} is mostly numbers, but was kept as text because of {odd[0].as_py()!r:.60}"
    ]


def typed_column(cells: list[str], dialect: Dialect) -> pa.Array:
    return dialect.converted(cells, next(iter(dialect.fitting_kinds(cells)), pa.string()))


def unique_names(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for place, name in enumerate(header):
        name = name or f"column_{place}"
        while name in names:
            name += f"_{place}"
        names[name] = None
    return list(names)
