"""Hands rows that only this process can read to another, through a scratch file and not the scheduler."""

import io
import pickle
from dataclasses import dataclass, replace
from typing import IO, Any

import xxhash
from PIL import Image

from fastimg.conversion.parts import CorruptScratch, part_file
from fastimg.format.folder import Folder
from fastimg.sources.python.values import image_from_state, image_state, settled
from fastimg.sources.rows import Field, Part, Rows

_MIN_SPOOLED_BYTES = 16


def spool_file(number: int) -> str:
    return part_file(number, "spool")


def sendable(part: Part, fields: list[Field], scratch: Folder, number: int) -> Part:
    if not part.in_memory or part.read_in_other_process is not None:
        return Part(part.split, part.read_in_other_process or part.read)
    outline, content = io.BytesIO(), io.BytesIO()
    _Splitter(outline, content).dump([settled(rows, fields) for rows in part.read()])
    scratch.write(spool_file(number), written := content.getvalue())
    spooled = _Spooled(scratch, spool_file(number), xxhash.xxh3_64_intdigest(written), outline.getvalue())
    return replace(part, read=spooled.read)


@dataclass(frozen=True)
class _Spooled:
    """`outline`, the pickle, travels with the task. The file holds only raw bytes, so nothing on disk is unpickled."""

    scratch: Folder
    name: str
    checksum: int
    outline: bytes

    def read(self) -> list[Rows]:
        content = self.scratch.read(self.name)
        if xxhash.xxh3_64_intdigest(content) != self.checksum:
            raise CorruptScratch(self.scratch.path(self.name))
        return _Joiner(self.outline, content).load()


class _Splitter(pickle.Pickler):
    """Pickles into `outline`, but diverts long byte strings to `content`."""

    def __init__(self, outline: IO[bytes], content: IO[bytes]) -> None:
        super().__init__(outline, protocol=4)  # in which arrays give their memory as bytes
        self._content = content

    def persistent_id(self, value: object) -> tuple[int, int] | None:
        if type(value) is not bytes or len(value) < _MIN_SPOOLED_BYTES:
            return None
        return self._content.tell(), self._content.write(value)

    def reducer_override(self, value: object) -> Any:
        return (image_from_state, image_state(value)) if isinstance(value, Image.Image) else NotImplemented


class _Joiner(pickle.Unpickler):
    """Undoes `_Splitter`."""

    def __init__(self, outline: bytes, content: bytes) -> None:
        super().__init__(io.BytesIO(outline))
        self._content = content

    def persistent_load(self, place: tuple[int, int]) -> bytes:
        return self._content[place[0] : sum(place)]
