"""Estimates a store's size with each value of `pixels=`, to help the user choose one."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from fastimg.conversion.decode import RowDecoder, read_if_file
from fastimg.conversion.parts import PartWriter
from fastimg.conversion.resize import new_size
from fastimg.decoding.pillow import opened
from fastimg.errors import SourceError
from fastimg.format.folder import Buffer, Folder
from fastimg.format.writer import as_bytes
from fastimg.options import PIXEL_FORMS, Options
from fastimg.sources.rows import Field, Rows, WithOriginal
from fastimg.system.units import format_bytes

SAMPLE_ROWS = 32
_SAMPLE_PIXELS = 24_000_000
_LARGE_BYTES = 256 << 20
_MANY_TIMES = 4


def growth_notice(how: str, size: int, growth: float, options: Options) -> str | None:
    """A notice for a large store many times the size of its source, unless the caller chose a size or form."""
    if size < _LARGE_BYTES or growth < _MANY_TIMES or options.resizes or "pixels" in options.given:
        return None
    return (
        f"the store will take {how} {format_bytes(size)}, {growth:,.0f} times as much as its image files. For a "
        'smaller one, use resize= (--resize), or keep the files as they are with pixels="original" (--pixels).'
    )


class _CountingWriter(PartWriter):
    """Counts the bytes, and writes none."""

    def _write(self, name: str, content: Buffer) -> None:
        self.summary.written_bytes += len(as_bytes(content))


class SizeSample:
    """A sample of rows. Only a few large images are decoded; the others are measured from their headers."""

    def __init__(self, pieces: Sequence[Rows], fields: Sequence[Field], options: Options) -> None:
        self._fields, self._options = list(fields), options
        lines = [_measure_row(rows, row, fields, options) for rows in pieces for row in range(len(rows))]
        areas, heights, stored_areas, file_sizes = np.array(lines, float).reshape(-1, 4).T
        is_known = areas > 0
        is_kept = ~is_known
        # Spread from the smallest to the largest, so that the sample shows whether sizes differ.
        order = np.lexsort((heights, areas))[is_kept.sum() :]
        count = min(len(order), max(2, int(len(order) * _SAMPLE_PIXELS / max(areas.sum(), 1))))
        is_kept[order[np.linspace(0, len(order) - 1, count).round().astype(int)]] = True

        def scale(sizes: np.ndarray) -> float:
            kept = sizes[is_known & is_kept]
            return float(sizes[is_known].mean() / kept.mean()) if kept.any() else 1

        self.scales = {
            form: scale(file_sizes if form == "original" else stored_areas) for form in PIXEL_FORMS
        }
        """For each form, how many times larger the mean row is than the mean of `pieces`."""
        self.left_out = int((~is_kept).sum())
        ends = np.cumsum([len(rows) for rows in pieces])
        self.pieces = [
            rows.take(np.flatnonzero(is_kept[end - len(rows) : end]))
            for rows, end in zip(pieces, ends, strict=True)
        ]

    def bytes_per_row(self) -> dict[str, float]:
        """For each other value of `pixels=` that can hold the rows. Originals are counted without any resizing."""
        sizes = {}
        for form in (form for form in PIXEL_FORMS if form != self._options.pixels):
            options = replace(self._options, pixels=form, on_error="skip")
            options = replace(options, resize=None, max_size=None) if form == "original" else options
            counter = _CountingWriter(Folder(""), 0, "")
            with suppress(SourceError):
                for rows in filter(len, self.pieces):
                    RowDecoder(rows, self._fields, options, counter).run()
                summary = counter.finish()
                sizes[form] = self.scales[form] * summary.written_bytes / max(summary.rows, 1)
        return sizes


def _measure_row(rows: Rows, row: int, fields: Iterable[Field], options: Options) -> np.ndarray:
    """A row's pixels, height, pixels once resized, and bytes in files. Zeros if a header can't be read."""
    sums = np.zeros(4)
    try:
        for field in (field for field in fields if field.kind.startswith("image")):
            cell = rows.columns[field.name][row]
            for image in cell if field.kind == "images" else [cell]:
                height, width, size = _header(read_if_file(image, options.max_member_bytes))
                stored = new_size(height, width, options) if options.resizes else (height, width)
                sums += height * width, height, stored[0] * stored[1], size
    except Exception:  # decoding the row says what is wrong with it, if anything
        sums[:] = 0
    return sums


def _header(image: Any) -> tuple[int, int, int]:
    if isinstance(image, WithOriginal):
        return image.pixels.shape[0], image.pixels.shape[1], len(image.original)
    if isinstance(image, bytes):
        with opened(image) as file:
            return file.height, file.width, len(image)
    height, width = image.size[::-1] if isinstance(image, Image.Image) else image.shape[:2]
    return height, width, height * width


def as_option(form: str, options: Options) -> str:
    return f'pixels="{form}"' + " without resizing" * (form == "original" and options.resizes)
