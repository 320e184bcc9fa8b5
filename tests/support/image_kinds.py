"""Image files of every kind that the file cache serves, and what a script can see of one that Pillow has opened."""

import io

import numpy as np
from helpers import deep_png, encode, pixels, png_chunk
from PIL import Image


def _files():
    colour, turned = Image.fromarray(pixels(0, (22, 31, 3))), Image.Exif()
    turned[0x112] = 6
    plain, end = encode(colour), png_chunk(b"IEND", b"")
    trailing = (
        png_chunk(b"tEXt", b"date\0today")
        + png_chunk(b"eXIf", turned.tobytes()[6:])
        + png_chunk(b"prVt", b"x")
    )
    return {
        **{f"{mode}.png": encode(colour.convert(mode)) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
        **{f"{mode}.jpg": encode(colour.convert(mode), "JPEG", dpi=(7, 7)) for mode in ("L", "RGB", "CMYK")},
        **{
            f"{mode}.tif": encode(colour.convert(mode), "TIFF", compression="tiff_lzw")
            for mode in ("F", "P", "RGB")
        },
        **{f"colour.{kind}": encode(colour, kind) for kind in ("bmp", "gif", "ppm", "tiff", "webp")},
        **{f"turned.{kind}": encode(colour, kind, exif=turned) for kind in ("jpeg", "png", "webp")},
        "alpha.webp": encode(colour.convert("RGBA").rotate(30), "WEBP"),
        "grey.gif": encode(colour.convert("L"), "GIF"),
        "clear.png": encode(colour.convert("P"), transparency=3),
        "keyed.png": encode(colour, transparency=colour.getpixel((0, 0))),
        "deep.png": deep_png(pixels(1, (22, 31), np.uint16)),
        "trailing.png": plain.removesuffix(end) + trailing + end,
        "progressive.jpg": encode(colour, "JPEG", progressive=True),
        "frames.mpo": encode(colour, "MPO", save_all=True, append_images=[colour.rotate(9)]),
        "frames.gif": encode(colour, "GIF", save_all=True, append_images=[colour.rotate(9)]),
    }, {
        "turned.tif": encode(colour, "TIFF", exif=turned),
        "mapped.bmp": encode(colour.convert("L"), "BMP"),
        "other.tga": encode(colour, "TGA"),
        **{
            f"frames.{kind}": encode(colour, kind, save_all=True, append_images=[colour.rotate(9)])
            for kind in ("png", "tiff", "webp")
        },
    }


SERVED, LEFT = _files()


def seen(source):
    """Before and after loading, with its last frame."""
    views = []
    with Image.open(source) as image:
        views += [dict(image.info), (access := image.load()) is None, getattr(image, "text", None)]
        views += [image.fp is None or image.fp.closed, image.tile, dict(image.info), dict(image.getexif())]
        views += [type(image), image.format, image.mode, image.size, image.tobytes(), access[0, 0]]
        views += [image.palette and vars(image.palette.copy()), getattr(image, "private_chunks", None)]
        views += [image.convert("RGBA").tobytes(), image.copy().info, image.getpalette(), image.readonly]
        if getattr(image, "is_animated", False):
            image.seek(1)
            views.append(image.convert("RGB").tobytes())
    return [repr(view) for view in views]


def seen_in(content):
    return seen(io.BytesIO(content))
