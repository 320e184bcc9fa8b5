"""Infers the type of a column of text cells. Every cell counts, and they may arrive in blocks."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from fastimg.sources.text import respellings
from fastimg.store.roles import LABEL_NAMES

# Whole numbers with leading zeros are codes, and stay text.
_WHOLE = r"[-+]?(0|[1-9][0-9]{0,17})"
# P stands for the decimal mark.
_REAL = r"[-+]?((0|[1-9][0-9]{0,14})(P[0-9]*)?|P[0-9]+)([eE][-+]?[0-9]{1,3})?|(?i:nan|[-+]?inf)"
_LIKE_A_NUMBER = r"[-+]?[0-9.,]+([eE][-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9][0-9]{0,2}((,[0-9]{3})+(\.[0-9]+)?|(\.[0-9]{3})+,[0-9]+)"  # 1,250.5 or 1.250,5
_THOUSANDS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
_MAX_LABELS = 1 << 20


def _matching(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^({pattern})$")


def _ungrouped(cells: pa.Array) -> pa.Array:
    """In `1,250.5` the comma can only mark thousands."""
    return pc.replace_substring_regex(cells, r"^([-+]?[1-9][0-9]{0,2}),([0-9]{3}\.[0-9]+)$", r"\1\2")


class CellType:
    """Call `add` for each block of cells, then `settle`, then `converted` for each block."""

    def __init__(self, name: str, delimiter: str) -> None:
        self.name = name
        self.filled = 0
        self._is_label = name.lower() in LABEL_NAMES
        self._delimiter = delimiter
        real = _REAL.replace("P", r"\." if delimiter == "," else "[.,]")
        self._fitting = {pa.int64(): _WHOLE, pa.float64(): real, pa.bool_(): "(?i:true|false)"}
        self._words = self._commas = self._thousands = 0
        self._first_word: str | None = None
        self._labels: set[str] = set()

    def add(self, cells: pa.Array) -> None:
        values = cells.drop_null() if self._is_label else _ungrouped(cells.drop_null())
        self.filled += len(values)
        for arrow_type, pattern in list(self._fitting.items()):
            if _matching(values, pattern).false_count:
                del self._fitting[arrow_type]
        if self._is_label and len(self._labels) < _MAX_LABELS:
            self._labels.update(values.unique().to_pylist())
        if pa.int64() in self._fitting:
            return
        is_word = pc.or_(pc.invert(_matching(values, _LIKE_A_NUMBER)), _matching(values, _GROUPED))
        words = values.filter(is_word)
        self._words += len(words)
        self._first_word = self._first_word or next(iter(words[:1].to_pylist()), None)
        if self._fitting:
            self._commas += pc.match_substring(values, ",").true_count
            self._thousands += _matching(values, _THOUSANDS).true_count

    def settle(self) -> str | None:
        """Fixes the type. Returns why numbers stay text, if they do."""
        self.type = next(iter(self._fitting), pa.string())
        self._respelt = respellings(self._labels)
        doubt = None
        if self.type == pa.string() and 0 < 2 * self._words < self.filled:
            doubt = f"because of {self._first_word!r:.60}"
        elif self.type == pa.float64():
            doubt = self._doubt_about_fractions()
        if doubt:
            self.type = pa.string()
        return doubt and f"column {self.name!r} is mostly numbers, but was kept as text {doubt}"

    def _doubt_about_fractions(self) -> str | None:
        if 0 < self._thousands == self._commas:
            return "because its commas may mark thousands or decimals"
        if self._is_label and self._commas and self._delimiter != ";":  # semicolons come with decimal commas
            return "because its commas may part several labels"
        seen: dict[float, str] = {}
        for label in sorted(self._labels):
            number = float(label.replace(",", "."))
            if number % 1 and (other := seen.setdefault(number, label)) != label:
                return f"because {other!r} and {label!r} would become one label"
        return None

    def converted(self, cells: pa.Array) -> pa.Array:
        if self.type != pa.string():
            return pc.utf8_lower(pc.utf8_ltrim(pc.replace_substring(_ungrouped(cells), ",", "."), "+")).cast(
                self.type
            )
        if self._respelt:
            return as_cells([self._respelt.get(cell, cell) for cell in cells.to_pylist()])
        return cells


def as_cells(texts: Sequence[str]) -> pa.Array:
    return pa.array([text or None for text in texts], pa.string())
