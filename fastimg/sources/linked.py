"""Sources whose rows hold paths of images, so that the size of a table says little about the work."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from fastimg.network.filesystems import is_url
from fastimg.sources.files import file_at
from fastimg.sources.rows import PART_BYTES, PART_ROWS, ImageFile, Part, Rows, Source

_ASSUMED_REMOTE_BYTES = 128 << 10  # asking would take a request for each


def cut_by_file_size(source: Source) -> Source:
    """Cuts parts by the size of the linked files, so that the first part predicts the disk space in time."""

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for part in source.parts(wanted):
            for rows in part.read():
                sizes = _linked_bytes(rows)
                before = (np.cumsum(sizes) - sizes) // PART_BYTES
                before += np.arange(len(rows)) // PART_ROWS
                for indices in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(before)) + 1):
                    yield Part.holding(part.split, rows.take(indices))

    return replace(source, parts=parts, links_files=True)


def _linked_bytes(rows: Rows) -> np.ndarray:
    def size(cell: object) -> int:
        if isinstance(cell, ImageFile):
            return _ASSUMED_REMOTE_BYTES if is_url(cell.path) else file_at(cell.path).size
        return sum(map(size, cell)) if isinstance(cell, list) else 0

    columns = [list(map(size, cells)) for cells in rows.columns.values() if isinstance(cells, list)]
    return np.array([[0] * len(rows), *columns], np.int64).sum(axis=0)
