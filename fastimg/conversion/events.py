"""Events: things noticed while decoding, such as a rotated image, which are counted and then reported.

An event is a string, so that its count can be saved as JSON. `decoding/decoder.py` defines those of single images.
"""

from collections import Counter

from fastimg.decoding import decoder
from fastimg.sources.text import ENCODING_ADVICE

OUTSIDE_CLASSES, NOT_UNICODE, SHRUNK = "outside classes", "not Unicode", "shrunk"
CORNER, POINTS, TURNED_ALONE = "corner left behind", "points left behind", "turned alone"
BACKWARDS, OUTSIDE = "backwards boxes", "boxes outside"
FRACTIONS, TURNED = "boxes as fractions", "turned with boxes"
EventCounts = Counter[tuple[str, str]]
"""How often each (column, event) came up."""

_WARNINGS = {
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
    BACKWARDS: "{count:,} of its boxes have a negative width or height. Is their format the right one?",
    OUTSIDE: "{count:,} of its boxes reach well outside their image. Is their format the right one, and "
    "were they drawn on images of this size?",
    FRACTIONS: "{count:,} of its boxes lie within their image's first two pixels. For fractions of its "
    'size, give a box_format= such as "relative_xywh"',
    TURNED: "EXIF orientation turned {count:,} of its images, and their boxes were taken to be on the "
    "upright image. If they aren't, give exif=False (--no-exif)",
}
# These events are prefixes, followed by a detail for the message.
OTHER_SIZE, LEFT_BEHIND = "other size: ", "left behind: "
_DETAILED_WARNINGS = {
    OTHER_SIZE: "{count:,} of its masks have another size than their image. The first: {first}",
    LEFT_BEHIND: 'it looks like boxes, which stayed where they were as the images were resized. boxes="{first}" '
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
