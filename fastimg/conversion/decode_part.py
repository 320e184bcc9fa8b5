"""The first step's task: reads one part of a source, and decodes it into scratch files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fastimg.conversion.decode import Decoder
from fastimg.conversion.parts import (
    ORIGINALS,
    PIXELS,
    PartWriter,
    Summary,
    changed_form,
    save_summary,
    saved_summary,
)
from fastimg.errors import SourceError
from fastimg.format.folder import Folder
from fastimg.options import Options
from fastimg.sources.files import open_file
from fastimg.sources.identity import part_digest
from fastimg.sources.rows import Field, ImageFile, Part, Rows, Unreadable, WithOriginal
from fastimg.sources.settling import settled
from fastimg.sources.signatures import is_mask_name

_SLAB_ROWS = 256  # small images are decoded this many at a time; more would take fresh pages from the system


class _BadImage(Exception):
    pass


@dataclass(frozen=True)
class DecodeTask:
    scratch: Folder
    number: int
    part: Part
    fields: list[Field]
    options: Options
    member: int
    is_vouched_for: bool
    """The source is known to be what it was in earlier runs. If not, each part is known by its rows."""
    may_reuse: bool
    may_be_spent: bool

    def __call__(self) -> Summary:
        pieces, digest = self.part.read(), None
        if not self.is_vouched_for:
            pieces = [settled(rows, self.fields) for rows in pieces]
            digest = part_digest(self.part.split, pieces)
        saved = saved_summary(self.scratch, self.number) if self.may_reuse else None
        if (
            saved is not None
            and (saved.source_digest, saved.member) == (digest, self.member)
            and (self.may_be_spent or not saved.spent)
            and (self.options.on_error == "skip" or not saved.skipped)
        ):
            return saved
        with PartWriter(self.scratch, self.number, str(self.part.split)) as writer:
            writer.summary.member, writer.summary.source_digest = self.member, digest
            for rows in pieces:
                writer.summary.where = writer.summary.where or (rows.where(0) if len(rows) else rows.origin)
                _RowDecoder(rows, self.fields, self.options, writer).run()
            save_summary(self.scratch, summary := writer.finish())
        return summary


class _RowDecoder:
    def __init__(self, rows: Rows, fields: list[Field], options: Options, writer: PartWriter) -> None:
        self.rows = rows
        self.fields = fields
        self.options = options
        self.writer = writer
        self.decoders = {
            column: decoder_for(field, options)
            for column, field in enumerate(fields)
            if field.kind.startswith("image")
        }
        self.kept = np.ones(len(rows), bool)

    def run(self) -> None:
        rows, kept = self.rows, self.kept
        for start in range(0, len(rows) if self.decoders else 0, _SLAB_ROWS):
            stop = min(start + _SLAB_ROWS, len(rows))
            if not self._add_stacks(start, stop):
                for row in range(start, stop):
                    self._add_row(row)
        for column, field in enumerate(self.fields):
            values = rows.columns[field.name]
            if field.kind == "value":
                self.writer.add_values(column, values if kept.all() else values.filter(pa.array(kept)))
            elif field.kind == "array":
                self._add_arrays(column, values)
        if rows.positions is not None:
            self.writer.add_positions(rows.positions[kept])
        self.writer.summary.rows += int(kept.sum())

    def _add_arrays(self, column: int, arrays: Any) -> None:
        whole = isinstance(arrays, np.ndarray) and self.kept.all()
        for row in np.flatnonzero(self.kept)[: 1 if whole else None].tolist():
            form = arrays[row].dtype.name, arrays[row].ndim
            if (first := self.writer.summary.array_forms.setdefault(column, form)) != form:
                raise changed_form(self.rows.where(row), self.fields[column].name, form, first)
            self.writer.add_items(PIXELS, column, arrays if whole else arrays[row][None])

    def _add_stacks(self, start: int, stop: int) -> bool:
        stacks = {}
        for column, decoder in self.decoders.items():
            field = self.fields[column]
            images = self.rows.columns[field.name][start:stop]
            if field.kind != "image" or (stack := decoder.decode_stack(images)) is None:
                return False
            stacks[column] = images, stack
        for column, (images, stack) in stacks.items():
            self.writer.add_items(PIXELS, column, stack.reshape(*stack.shape[:3], -1))
            if self.options.keep_encoded and not isinstance(images, np.ndarray):
                for image in images:
                    self._add_original(column, image)
        return True

    def _add_row(self, row: int) -> None:
        # A row is decoded whole before any of it is written, so that skipping it leaves no trace.
        try:
            decoded = {column: self._decode_cell(column, row) for column in self.decoders}
        except _BadImage as error:
            message = f"{self.rows.where(row)}, {error}"
            if self.options.on_error == "raise":
                remedy = 'To leave such rows out, use on_error="skip" (--on-error skip).'
                raise SourceError(f"{message}. {remedy}") from error.__cause__
            self.kept[row] = False
            self.writer.summary.skipped.append(message)
            return
        for column, images in decoded.items():
            field = self.fields[column]
            if field.kind == "images":
                self.writer.add_list_length(column, len(images))
            for original, pixels, seen in images:
                self.writer.add_items(PIXELS, column, pixels.reshape(1, *pixels.shape[:2], -1))
                for event in seen:
                    self.writer.summary.seen[field.name, event] += 1
                if self.options.keep_encoded and isinstance(original, bytes):
                    self._add_original(column, original)

    def _decode_cell(self, column: int, row: int) -> list[tuple[Any, np.ndarray, list[str]]]:
        field = self.fields[column]
        cell = self.rows.columns[field.name][row]
        images: Sequence[Any] = cell if field.kind == "images" and cell is not None else [cell]
        decoded = []
        for number, cell_image in enumerate(images):
            seen: list[str] = []
            try:
                original, image = (
                    (cell_image.original, cell_image.pixels)
                    if isinstance(cell_image, WithOriginal)
                    else [_loaded(cell_image, self.options.max_member_bytes)] * 2
                )
                decoded.append((original, self.decoders[column].decode(image, seen), seen))
            except MemoryError:
                raise
            except Exception as error:  # decoders raise anything at all for a damaged file
                which = f", image {number}" if field.kind == "images" else ""
                if isinstance(cell_image, ImageFile) and self.rows.names is None:
                    which += f" ({cell_image.path})"
                cause = str(error).rstrip(".") or type(error).__name__
                raise _BadImage(f"column {field.name!r}{which}: can't decode the image: {cause}") from error
        return decoded

    def _add_original(self, column: int, original: bytes) -> None:
        self.writer.add_items(ORIGINALS, column, np.frombuffer(original, np.uint8)[None])


def decoder_for(field: Field, options: Options) -> Decoder:
    return Decoder(
        mode=options.mode or field.mode,
        exif=options.exif and field.exif,
        resize=options.resize,
        max_pixels=options.max_pixels,
        mask=field.mask or field.name in options.masks,
        named_like_mask=is_mask_name(field.name),
        as_torchvision=field.as_torchvision,
        allows_truncated=field.allows_truncated,
    )


def _loaded(image: Any, most_bytes: int) -> Any:
    if image is None:
        raise ValueError("it is null")
    if isinstance(image, Unreadable):
        raise ValueError(image.cause)
    if isinstance(image, ImageFile):
        if os.path.exists(image.path) and not os.path.isfile(image.path):  # a pipe would never end
            raise ValueError(f"{image.path} is not a regular file")
        with open_file(image.path) as file:
            if file.seek(0, os.SEEK_END) > most_bytes:
                raise ValueError(
                    f"{image.path} is over max_member_bytes= (--max-member-bytes), {most_bytes:,}"
                )
            file.seek(0)
            return file.read()
    return image
