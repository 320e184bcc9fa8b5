"""Settles one dtype and channel count for an image column, once all its images have been seen."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fastimg.conversion import annotations
from fastimg.conversion.parts import COUNT, DTYPE, SHAPE, Items
from fastimg.conversion.report import Report
from fastimg.decoding import decoder
from fastimg.decoding.decoder import PALETTE
from fastimg.errors import SourceError
from fastimg.format.layout import DTYPES
from fastimg.sources.text import ENCODING_ADVICE
from fastimg.system.units import counted, listing

OUTSIDE_CLASSES, NOT_UNICODE, SHRUNK = "outside classes", "not Unicode", "shrunk"
CORNER, POINTS, TURNED_ALONE = "corner left behind", "points left behind", "turned alone"
_LOSSES = {
    decoder.PAGES: "only the first page was taken from {count:,} of its TIFFs. Save bands as bands, not pages",
    decoder.LOST_DEPTH: "the depth was cut to 8 bits in {count:,} of its images. PNG and TIFF keep it for grey and RGB",
    OUTSIDE_CLASSES: "{count:,} of its labels lie outside its classes. classes= (--classes) names them all",
    NOT_UNICODE: "bytes that aren't UTF-8 became escapes in {count:,} of its texts; " + ENCODING_ADVICE,
    CORNER: "it looks like a box's edge, which stayed where it was as the images were resized. boxes= (--boxes) "
    "with a box's four columns, and box_format=, moves them",
    POINTS: "it seems to hold points or outlines, which stayed where they were as the images were resized. Without "
    "resize= and max_size= they fit",
    TURNED_ALONE: "in {count:,} rows EXIF orientation turned only one of the image and its mask. If the masks were "
    "drawn on the images as they are saved, give exif=False (--no-exif)",
    annotations.BACKWARDS: "{count:,} of its boxes have a negative width or height. Is their format the right one?",
    annotations.OUTSIDE: "{count:,} of its boxes reach well outside their image. Is their format the right one, and "
    "were they drawn on images of this size?",
    annotations.FRACTIONS: "{count:,} of its boxes lie within their image's first two pixels. For fractions of its "
    'size, give a box_format= such as "relative_xywh"',
    annotations.TURNED: "EXIF orientation turned {count:,} of its images, and their boxes were taken to be on the "
    "upright image. If they aren't, give exif=False (--no-exif)",
}
# Prefixes of events whose name ends in a detail for the message.
OTHER_SIZE, LEFT_BEHIND = "other size: ", "left behind: "
_DETAILED_LOSSES = {
    OTHER_SIZE: "{count:,} of its masks have another size than their image. The first: {first}",
    LEFT_BEHIND: 'it looks like boxes, which stayed where they were as the images were resized. boxes="{first}" '
    "(--boxes) with box_format= moves them",
}


def losses(seen: Counter[tuple[str, str]]) -> list[str]:
    """The warnings for what decoding saw. `seen` counts each (column, event)."""
    warnings = [
        f"{name}: {_LOSSES[event].format(count=count)}"
        for (name, event), count in sorted(seen.items())
        if count and event in _LOSSES
    ]
    for prefix, message in _DETAILED_LOSSES.items():
        details: dict[str, Counter[str]] = {}
        for (name, event), count in seen.items():
            if event.startswith(prefix):
                details.setdefault(name, Counter())[event.removeprefix(prefix)] = count
        warnings += [
            f"{name}: {message.format(count=counts.total(), first=next(iter(counts)))}"
            for name, counts in details.items()
        ]
    return warnings


@dataclass(frozen=True)
class ColumnType:
    kind: str
    dtype: str
    channels: int | None = None
    """None for what isn't an image, and is stored in the shape that it has."""

    def stored_shapes(self, shapes: np.ndarray) -> np.ndarray:
        if self.channels is None:
            return shapes
        if self.channels == 1:
            return shapes[:, :2]
        return np.column_stack([shapes[:, :2], np.full(len(shapes), self.channels)])


def settle_type(
    name: str, splits: list[Items], seen: Counter[tuple[str, str]], named_mask: bool, report: Report
) -> ColumnType:
    runs = np.concatenate([items.runs for items in splits])
    channels, codes = runs[:, SHAPE + 2], runs[:, DTYPE]
    dtypes = sorted(DTYPES[code] for code in np.unique(codes)) or ["uint8"]

    def count(which: np.ndarray) -> int:
        return int(runs[which, COUNT].sum())

    total, as_masks = count(channels > 0), seen[name, decoder.AS_MASK]
    if rotated := seen[name, decoder.ROTATED]:
        report.notes.append(f"{name}: {counted(rotated, 'image')} rotated by EXIF orientation")
    if animated := seen[name, decoder.ANIMATED]:
        report.notes.append(
            f"{name}: took the first frame of {counted(animated, 'animated or multi-page file')}"
        )

    if named_mask or as_masks:
        if count(channels == 2) == seen[name, decoder.OPAQUE]:  # an alpha band that says nothing
            channels = np.where(channels == 2, 1, channels)
        if count(channels == 1) == seen[name, decoder.BLANK] < total:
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
    if 0 < alpha == total and seen[name, decoder.STRAIGHT_ALPHA]:
        report.notes.append(
            f'{name}: colour was resized apart from alpha; mode="RGBA" or "LA" premultiplies, as Pillow does'
        )
    return ColumnType("image", dtypes[-1], (3 if colour else 1) + (0 < alpha == total))


# ------------------------------------------------------------------------------------------------------------
# What a conversion finds out about masks: their palette, and whether colours stand for classes.


_MAX_CLASS_COLOURS = 256


def is_colour_coded(pixels: np.ndarray) -> bool:
    """Whether it has so few colours that they must stand for classes. A tiny image is allowed fewer."""
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)):
        return False
    limit = min(_MAX_CLASS_COLOURS, pixels.shape[0] * pixels.shape[1] // 4)
    return Image.fromarray(pixels).getcolors(max(limit, 1)) is not None


def settle_palette(
    name: str, seen: Counter[tuple[str, str]], known: tuple[int, ...] | None, report: Report
) -> tuple[int, ...] | None:
    """`known`, or else the commonest palette. A prefix counts as the same one, as encoders drop the unused end."""
    counts = Counter(
        {
            event.removeprefix(PALETTE): count
            for (column, event), count in sorted(seen.items())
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
