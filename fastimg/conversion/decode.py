"""The first step of a conversion: reads one part of a source, and decodes it into scratch files."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastimg.conversion.annotations import ObjectsFitter
from fastimg.conversion.disk_space import DiskSpace
from fastimg.conversion.events import (
    MASK_SIZE_DIFFERS,
    NOT_UNICODE,
    OUTSIDE_CLASSES,
    ROTATED_ALONE,
    UNSCALED_BOXES,
    UNSCALED_CORNER,
    UNSCALED_POINTS,
)
from fastimg.conversion.parts import (
    ORIGINALS,
    PIXELS,
    PartSummary,
    PartWriter,
    changed_form_error,
    save_summary,
    saved_summary,
)
from fastimg.conversion.resize import resize_decoded
from fastimg.conversion.stored_files import Decoded, NotForJpeg, stored_file
from fastimg.decoding.decoder import (
    AS_MASK,
    BLANK,
    ROTATED,
    SIDES_SWAPPED,
    Decoder,
    unapplied_orientation,
)
from fastimg.errors import SourceError
from fastimg.format.folder import Folder
from fastimg.options import Options
from fastimg.sources.annotations.common import SKIP_ADVICE
from fastimg.sources.file_types import is_mask_name
from fastimg.sources.files import open_file
from fastimg.sources.identity import part_digest
from fastimg.sources.python.values import with_images_loaded
from fastimg.sources.remote import Session, Unreachable
from fastimg.sources.rows import Blank, Field, ImageFile, Part, Rows, Unreadable, WithOriginal
from fastimg.store.boxes import boxes_in, boxes_in_array, has_points, is_corner

_SLAB_ROWS = 256  # small images are decoded this many at a time; larger blocks cause page faults


class _BadRow(Exception):
    """A row that `on_error="skip"` may leave out."""


@dataclass(frozen=True)
class DecodeTask:
    scratch: Folder
    number: int
    part: Part
    fields: list[Field]
    options: Options
    member: int
    session: Session
    space: DiskSpace
    is_identified: bool
    """The source as a whole is known to be unchanged since earlier runs. If not, each part's rows are hashed."""
    may_reuse: bool
    """Reuse this part if an earlier run finished it."""
    allows_deleted: bool
    """Reuse this part even if some of its scratch files were deleted after packing."""

    def __call__(self) -> PartSummary:
        with self.session.active():
            return self._run()

    def _run(self) -> PartSummary:
        pieces, digest = self.part.read(), None
        if not self.is_identified:
            pieces = [with_images_loaded(rows, self.fields) for rows in pieces]
            digest = part_digest(self.part.split, pieces)
        saved = saved_summary(self.scratch, self.number) if self.may_reuse else None
        if (
            saved is not None
            and (saved.source_digest, saved.member) == (digest, self.member)
            and (self.allows_deleted or not saved.deleted)
            and (self.options.on_error == "skip" or not saved.skipped)
        ):
            return saved
        with PartWriter(self.scratch, self.number, str(self.part.split), self.space) as writer:
            writer.summary.member, writer.summary.source_digest = self.member, digest
            for rows in pieces:
                writer.summary.where = writer.summary.where or (rows.where(0) if len(rows) else rows.origin)
                RowDecoder(rows, self.fields, self.options, writer).run()
            save_summary(self.scratch, summary := writer.finish())
        return summary


class RowDecoder:
    """Decodes some rows, column by column, into a `PartWriter`."""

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
        self.fitters = {
            column: ObjectsFitter(rows.columns[field.name], field.objects)
            for column, field in enumerate(fields)
            if field.objects is not None
        }
        self.kept = np.ones(len(rows), bool)
        self._orientations = {
            field.orientation_column: np.ones(len(rows), np.uint16)
            for field in fields
            if field.orientation_column
        }
        self._is_any_resized = False
        self._other_size: str | None = None

    def run(self) -> None:
        rows, kept = self.rows, self.kept
        for start in range(0, len(rows) if self.decoders or self.fitters else 0, _SLAB_ROWS):
            stop = min(start + _SLAB_ROWS, len(rows))
            if self.fitters or not self._add_stacks(start, stop):
                for row in range(start, stop):
                    self._add_row(row)
        for column, field in enumerate(self.fields):
            values = rows.columns[field.name]
            if column in self.fitters:
                counts: Counter[str] = Counter()
                self.writer.add_values(column, self.fitters[column].values(kept, counts))
                self.writer.summary.events.update(
                    {(field.name, event): n for event, n in counts.items() if n}
                )
            elif field.name in self._orientations:
                self._add_values(column, pa.array(self._orientations[field.name][kept]))
            elif field.kind == "value":
                self._add_values(column, values if kept.all() else values.filter(pa.array(kept)))
            elif field.kind == "array":
                self._add_arrays(column, values)
            if self._is_any_resized and (event := _unscaled_coordinates(field, values)):
                self.writer.summary.events[field.name, event] += 1
        if rows.positions is not None:
            self.writer.add_positions(rows.positions[kept])
        self.writer.summary.rows += int(kept.sum())

    def _add_values(self, column: int, values: pa.Array) -> None:
        field, events = self.fields[column], self.writer.summary.events
        self.writer.add_values(column, values)
        labels = values.flatten() if pa.types.is_list(values.type) else values
        if field.classes is not None and pa.types.is_integer(labels.type):
            events[field.name, OUTSIDE_CLASSES] += pc.greater_equal(labels, len(field.classes)).true_count
        if escaped := self.rows.not_unicode[field.name]:
            events[field.name, NOT_UNICODE] += escaped

    def _add_arrays(self, column: int, arrays: np.ndarray | Sequence[np.ndarray]) -> None:
        stack = arrays if isinstance(arrays, np.ndarray) and self.kept.all() else None
        for row in np.flatnonzero(self.kept)[: None if stack is None else 1].tolist():
            form = arrays[row].dtype.name, arrays[row].ndim
            if (first := self.writer.summary.array_forms.setdefault(column, form)) != form:
                raise changed_form_error(self.rows.where(row), self.fields[column].name, form, first)
            self.writer.add_items(PIXELS, column, arrays[row][None] if stack is None else stack)

    def _add_stacks(self, start: int, stop: int) -> bool:
        """The fast path: decodes the rows' images in one step for each column. Returns False if it can't."""
        stacks = {}
        for column, decoder in self.decoders.items():
            field = self.fields[column]
            images = self.rows.columns[field.name][start:stop]
            if (
                field.kind != "image"
                or self.options.resizes
                or (stack := decoder.decode_stack(images)) is None
            ):
                return False
            stacks[column] = images, stack
        if self.options.pixels == "raw":
            size = sum(stack[0].nbytes for _, stack in stacks.values())
            files = [images for images, _ in stacks.values() if not isinstance(images, np.ndarray)]
            file_size = sum(sum(map(len, images)) for images in files) // (stop - start)
            for _ in range(start, stop):
                self.writer.sample_row(size, file_size)
        for column, (images, stack) in stacks.items():
            are_files = not isinstance(images, np.ndarray)
            if self.options.pixels != "raw":
                for place, pixels in enumerate(stack):
                    image = Decoded(pixels, [], images[place] if are_files else None, are_files)
                    self._add_image(column, start + place, image)
                continue
            self.writer.add_items(PIXELS, column, stack.reshape(*stack.shape[:3], -1))
            for original in images if are_files and self.options.keep_encoded else ():
                self._add_original(column, original)
        return True

    def _add_row(self, row: int) -> None:
        # A row is decoded whole before any of it is written, so that skipping it leaves no trace.
        decoded: dict[int, list[Decoded]] = {}
        try:
            for column in self.decoders:
                if isinstance(self.rows.columns[self.fields[column].name][row], Blank):
                    decoded[column] = [Decoded(_blank_like(decoded), [AS_MASK, BLANK])]
                else:
                    decoded[column] = self._decode_cell(column, row)
            self._fit_objects(row, decoded)
        except _BadRow as error:
            message = f"{self.rows.where(row)}, {error}"
            if self.options.on_error == "raise":
                raise SourceError(f"{message}. {SKIP_ADVICE}") from error.__cause__
            self.kept[row] = False
            self.writer.summary.skipped.append(message)
            return
        if self.options.pixels == "raw":
            size = file_size = 0
            for image in itertools.chain(*decoded.values()):
                size += image.pixels.nbytes
                file_size += len(image.original) if image.original else image.pixels.nbytes
            self.writer.sample_row(size, file_size)
        for column, images in decoded.items():
            field = self.fields[column]
            if field.kind == "images":
                self.writer.add_list_length(column, len(images))
            elif field.orientation_column:
                self._orientations[field.orientation_column][row] = unapplied_orientation(images[0].events)
            for image in images:
                self._add_image(column, row, image)
                self._is_any_resized |= image.source_size not in (None, image.pixels.shape[:2])
        if len(decoded) > 1:
            self._compare_sizes(row, decoded)

    def _fit_objects(self, row: int, decoded: dict[int, list[Decoded]]) -> None:
        for column, fitter in self.fitters.items():
            problem, name = fitter.problem(row), self.fields[column].name
            for image_column, images in decoded.items():
                field = self.fields[image_column]
                if not problem and field.name == fitter.spec.image and field.kind == "image":
                    after, is_turned = images[0].pixels.shape[:2], ROTATED in images[0].events
                    problem = fitter.fit(row, images[0].source_size or after, after, is_turned)
            if problem:
                raise _BadRow(f"column {name!r}: {problem}")

    def _compare_sizes(self, row: int, decoded: dict[int, list[Decoded]]) -> None:
        """Notes masks that don't match their image in size or rotation, which resizing would hide."""
        images = [(self.fields[column].name, image) for column, cell in decoded.items() for image in cell]
        sizes = [image.source_size for _, image in images if AS_MASK not in image.events]
        for name, mask in images:
            if sizes and sizes[0] and mask.source_size and mask.source_size not in sizes:
                actual, wanted = (f"{width}×{height}" for height, width in (mask.source_size, sizes[0]))
                is_turned = any(ROTATED in image.events for _, image in images)
                cause = ", after EXIF orientation; exif=False (--no-exif) turns that off" * is_turned
                self._other_size = (
                    self._other_size or f"{self.rows.where(row)} has {actual} for {wanted}{cause}"
                )
                self.writer.summary.events[name, MASK_SIZE_DIFFERS + self._other_size] += 1
            elif AS_MASK in mask.events and BLANK not in mask.events:
                # If the rotation swapped the sides, the equal sizes already show that the two agree.
                turns = [own.events for own in (images[0][1], mask) if ROTATED in own.events]
                if len(turns) == 1 and SIDES_SWAPPED not in turns[0]:
                    self.writer.summary.events[name, ROTATED_ALONE] += 1

    def _add_image(self, column: int, row: int, image: Decoded) -> None:
        name, pixels = self.fields[column].name, image.pixels
        if self.options.pixels == "raw":
            self.writer.add_items(PIXELS, column, pixels.reshape(1, *pixels.shape[:2], -1))
        else:
            try:
                self.writer.add_file(column, pixels, *stored_file(image, self.decoders[column], self.options))
            except NotForJpeg as error:
                raise SourceError(f"{self.rows.where(row)}, column {name!r}: {error}") from None
        for event in image.events:
            self.writer.summary.events[name, event] += 1
        if self.options.keeps_second_copy and image.original is not None:
            self._add_original(column, image.original)

    def _decode_cell(self, column: int, row: int) -> list[Decoded]:
        field = self.fields[column]
        cell = self.rows.columns[field.name][row]
        images: Sequence[object] = cell if field.kind == "images" and cell is not None else [cell]
        decoded = []
        for number, cell_image in enumerate(images):
            events: list[str] = []
            try:
                original, image = (
                    (cell_image.original, cell_image.pixels)
                    if isinstance(cell_image, WithOriginal)
                    else [read_if_file(cell_image, self.options.max_member_bytes)] * 2
                )
                full_size = self.decoders[column].decode(image, events)
                pixels = resize_decoded(full_size, self.decoders[column], self.options, events)
                file = original if isinstance(original, bytes) else None
                decoded.append(Decoded(pixels, events, file, file is image, full_size.shape[:2]))
            except (MemoryError, Unreachable):
                raise
            except Exception as error:  # decoders raise anything at all for a damaged file
                which = f", image {number}" if field.kind == "images" else ""
                if isinstance(cell_image, ImageFile) and self.rows.names is None:
                    which += f" ({cell_image.path})"
                cause = str(error).rstrip(".") or type(error).__name__
                raise _BadRow(f"column {field.name!r}{which}: can't decode the image: {cause}") from error
        return decoded

    def _add_original(self, column: int, original: bytes) -> None:
        self.writer.add_items(ORIGINALS, column, np.frombuffer(original, np.uint8)[None])


def _unscaled_coordinates(field: Field, values: pa.Array | Sequence[np.ndarray]) -> str | None:
    """The event for a column that seems to hold coordinates, which resizing doesn't scale."""
    plain = values.type if isinstance(values, pa.Array) and not field.objects else None
    if field.kind == "array":
        path = boxes_in_array(field.name, values[0].shape)
    else:
        path = None if plain is None else boxes_in(field.name, plain)
    if path:
        return UNSCALED_BOXES + path
    if is_corner(field.name):
        return UNSCALED_CORNER
    return (
        UNSCALED_POINTS
        if field.kind == "value" and plain is not None and has_points(field.name, plain)
        else None
    )


def _blank_like(decoded: dict[int, list[Decoded]]) -> np.ndarray:
    for images in decoded.values():
        return np.zeros(images[0].pixels.shape[:2], np.uint8)
    raise _BadRow("a missing mask takes its size from the image, which columns= leaves out")


def decoder_for(field: Field, options: Options) -> Decoder:
    return Decoder(
        mode=options.mode or field.mode,
        exif=options.exif and field.exif,
        max_pixels=options.max_pixels,
        mask=field.mask or field.name in options.masks,
        named_like_mask=is_mask_name(field.name),
        as_torchvision=field.as_torchvision,
        allows_truncated=field.allows_truncated,
        notes_orientation=field.orientation_column is not None,
    )


def decode_and_resize(decoder: Decoder, image: object, options: Options, events: list[str]) -> np.ndarray:
    return resize_decoded(decoder.decode(image, events), decoder, options, events)


def read_if_file(image: object, max_bytes: int) -> object:
    """The bytes of an `ImageFile`, and any other image as it is."""
    if image is None:
        raise ValueError("it is null")
    if isinstance(image, Unreadable):
        raise ValueError(image.cause)
    if isinstance(image, ImageFile):
        if os.path.exists(image.path) and not os.path.isfile(image.path):  # a pipe would never end
            raise ValueError(f"{image.path} is not a regular file")
        with open_file(image.path) as file:
            if file.seek(0, os.SEEK_END) > max_bytes:
                raise ValueError(
                    f"{image.path} is over max_member_bytes= (--max-member-bytes), {max_bytes:,}"
                )
            file.seek(0)
            return file.read()
    return image
