"""Events: things noticed while decoding, such as a rotated image, which are counted and then reported.

An event is a string, so that its count can be saved as JSON. `decoding/decoder.py` defines those of single images.
"""

from collections import Counter

from fastimg.decoding import decoder
from fastimg.sources.text import ENCODING_ADVICE

OUTSIDE_CLASSES, NOT_UNICODE, SHRUNK = "outside classes", "not Unicode", "shrunk"
UNSCALED_CORNER, UNSCALED_POINTS, ROTATED_ALONE = "corner left behind", "points left behind", "turned alone"
BACKWARDS_BOXES, BOXES_OUTSIDE = "backwards boxes", "boxes outside"
RELATIVE_BOXES, ROTATED_BOXES = "boxes as fractions", "turned with boxes"
EventCounts = Counter[tuple[str, str]]
"""How often each (column, event) came up."""

_WARNINGS = {
    decoder.PAGES: "only the first page was taken from {count:,} of its TIFFs. Save bands as bands, not pages",
    decoder.LOST_DEPTH: "the depth was cut to 8 bits in {count:,} of its images. PNG and TIFF keep it for grey and RGB",
    OUTSIDE_CLASSES: "{count:,} of its labels lie outside its classes. classes= (--classes) names them all",
    NOT_UNICODE: "bytes that aren't UTF-8 became escapes in {count:,} of its texts; " + ENCODING_ADVICE,
    UNSCALED_CORNER: "it looks like a box's edge, which stayed where it was as the images were resized. "
    "boxes= (--boxes) with a box's four columns, and box_format=, moves them",
    UNSCALED_POINTS: "it seems to hold points or outlines, which stayed where they were as the images were resized. "
    "Without resize= and max_size= they fit",
    ROTATED_ALONE: "in {count:,} rows EXIF orientation turned only one of the image and its mask. If the masks were "
    "drawn on the images as they are saved, give exif=False (--no-exif)",
    BACKWARDS_BOXES: "{count:,} of its boxes have a negative width or height. Is their format the right one?",
    BOXES_OUTSIDE: "{count:,} of its boxes reach well outside their image. Is their format the right one, and "
    "were they drawn on images of this size?",
    RELATIVE_BOXES: "{count:,} of its boxes lie within their image's first two pixels. For fractions of its "
    'size, give a box_format= such as "relative_xywh"',
    ROTATED_BOXES: "EXIF orientation turned {count:,} of its images, and their boxes were taken to be on the "
    "upright image. If they aren't, give exif=False (--no-exif)",
}
# These events are prefixes, followed by a detail for the message.
MASK_SIZE_DIFFERS, UNSCALED_BOXES = "other size: ", "left behind: "
_DETAILED_WARNINGS = {
    MASK_SIZE_DIFFERS: "{count:,} of its masks have another size than their image. The first: {first}",
    UNSCALED_BOXES: 'it looks like boxes, which stayed where they were as the images were resized. boxes="{first}" '
    "(--boxes) with box_format= moves them",
}


def warnings_for(events: EventCounts) -> list[str]:
    warnings = [
        f"{name}: {_WARNINGS[event].format(count=count)}"
        for (name, event), count in sorted(events.items())
        if count and event in _WARNINGS
    ]
    for prefix, message in _DETAILED_WARNINGS.items():
        details: dict[str, Counter[str]] = {}
        for (name, event), count in events.items():
            if event.startswith(prefix):
                details.setdefault(name, Counter())[event.removeprefix(prefix)] = count
        warnings += [
            f"{name}: {message.format(count=counts.total(), first=next(iter(counts)))}"
            for name, counts in details.items()
        ]
    return warnings
