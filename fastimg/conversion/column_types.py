"""Chooses one dtype, channel count and palette for an image column, after all its images are decoded."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from fastimg.conversion.events import EventCounts
from fastimg.conversion.parts import COUNT, DTYPE, SHAPE, Items
from fastimg.conversion.report import Report
from fastimg.decoding import decoder
from fastimg.decoding.decoder import PALETTE
from fastimg.errors import SourceError
from fastimg.format.layout import DTYPES
from fastimg.system.units import counted, listing


@dataclass(frozen=True)
class ColumnType:
    kind: str
    dtype: str
    channels: int | None = None
    """None for items that aren't images, which keep their own shapes."""

    def stored_shapes(self, shapes: np.ndarray) -> np.ndarray:
        if self.channels is None:
            return shapes
        if self.channels == 1:
            return shapes[:, :2]
        return np.column_stack([shapes[:, :2], np.full(len(shapes), self.channels)])


def choose_type(
    name: str, splits: list[Items], events: EventCounts, named_mask: bool, report: Report
) -> ColumnType:
    runs = np.concatenate([items.runs for items in splits])
    channels, codes = runs[:, SHAPE + 2], runs[:, DTYPE]
    dtypes = sorted(DTYPES[code] for code in np.unique(codes)) or ["uint8"]

    def count(which: np.ndarray) -> int:
        return int(runs[which, COUNT].sum())

    total, as_masks = count(channels > 0), events[name, decoder.AS_MASK]
    if rotated := events[name, decoder.ROTATED]:
        report.notes.append(f"{name}: {counted(rotated, 'image')} rotated by EXIF orientation")
    if animated := events[name, decoder.ANIMATED]:
        report.notes.append(
            f"{name}: took the first frame of {counted(animated, 'animated or multi-page file')}"
        )

    if named_mask or as_masks:
        if count(channels == 2) == events[name, decoder.OPAQUE]:  # alpha is opaque everywhere
            channels = np.where(channels == 2, 1, channels)
        if count(channels == 1) == events[name, decoder.BLANK] < total:
            channels = np.where(channels == 1, channels.max(), channels)
        if len(np.unique(channels)) > 1:
            raise SourceError(
                f"column {name!r} is {'' if named_mask else 'named like '}a mask, but mixes "
                f"{counted(count(channels == 1), 'palette or grey image')} with {count(channels > 1):,} of more "
                "channels. Class ids and colours can't share a column; save them all one way."
            )
        if not named_mask:
            report.notes.append(
                f"{name}: treated as a mask because of its name, so its values are kept as they are"
            )
        return ColumnType("mask", np.result_type(*dtypes).name, int(channels[0]) if total else 1)

    if dtypes == ["uint16", "uint8"]:
        deep = count(codes == DTYPES.index("uint16"))
        report.warnings.append(f"{name}: {deep:,} of {total:,} images had 16 bits, and were scaled to 8")
    elif len(dtypes) > 1:
        raise SourceError(
            f"the images of column {name!r} mix the types {listing(dtypes)}, which have no common scale"
        )
    if channels.max(initial=0) > 4:
        if len(bands := np.unique(channels)) > 1:
            raise SourceError(
                f"the images of column {name!r} have different numbers of bands: {listing(bands.tolist())}"
            )
        return ColumnType("image", dtypes[-1], int(bands[0]))
    colour, alpha = count(channels >= 3), count(channels % 2 == 0)
    if 0 < colour < total:
        report.notes.append(
            f"{name}: {counted(total - colour, 'grey image')} among colour ones stored as RGB"
        )
    if 0 < alpha < total:
        report.warnings.append(
            f'{name}: {alpha:,} of {total:,} images had alpha or a fourth band, which was dropped; mode="RGBA" keeps it'
        )
    if 0 < alpha == total and events[name, decoder.STRAIGHT_ALPHA]:
        report.notes.append(
            f'{name}: colour was resized apart from alpha; mode="RGBA" or "LA" premultiplies, as Pillow does'
        )
    return ColumnType("image", dtypes[-1], (3 if colour else 1) + (0 < alpha == total))


def choose_palette(
    name: str, events: EventCounts, known: tuple[int, ...] | None, report: Report
) -> tuple[int, ...] | None:
    """`known`, or else the commonest palette. A prefix counts as the same one, as encoders drop the unused end."""
    counts = Counter(
        {
            event.removeprefix(PALETTE): count
            for (column, event), count in sorted(events.items())
            if column == name and event.startswith(PALETTE)
        }
    )
    if not counts:
        return known
    start = bytes(known).hex() if known else counts.most_common(1)[0][0]
    best = max((palette for palette in counts if palette.startswith(start)), key=len, default=start)
    if others := sum(count for palette, count in counts.items() if not best.startswith(palette)):
        report.warnings.append(
            f"{name}: {others:,} of {counts.total():,} masks have another palette than the one that was kept. Their "
            "indices are stored as they are, so check that one index means one class in all of them"
        )
    return tuple(bytes.fromhex(best))
