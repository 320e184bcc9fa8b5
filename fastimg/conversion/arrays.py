"""Creates the arrays of the store that is being built."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fastimg.format.folder import Folder
from fastimg.format.layout import ArraySpec, Sizing
from fastimg.format.writer import ArrayTarget, ShardWriter


@dataclass(frozen=True)
class ArrayMaker:
    folder: Folder
    sizing: Sizing

    def target(
        self, path: str, dtype: str, row_shape: tuple[int, ...], *, packed: bool = False
    ) -> ArrayTarget:
        return ArrayTarget(
            self.folder, path, dtype, row_shape, self.sizing.grid(dtype, row_shape, packed=packed)
        )

    def writer(
        self, path: str, dtype: str, row_shape: tuple[int, ...], *, packed: bool = False
    ) -> ShardWriter:
        return ShardWriter(self.target(path, dtype, row_shape, packed=packed))

    def write(
        self, path: str, dtype: str, row_shape: tuple[int, ...], blocks: Iterable[np.ndarray]
    ) -> ArraySpec:
        with self.writer(path, dtype, row_shape) as writer:
            for block in blocks:
                writer.write(block)
            return writer.target.finish(writer.end_array(), bytes(writer.checksums))

    def write_starts(self, path: str, lengths: np.ndarray) -> ArraySpec:
        return self.write(path, "int64", (), [np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])
