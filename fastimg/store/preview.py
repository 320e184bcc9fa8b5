"""A labelled contact sheet of a store."""

import base64
import html
import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastimg.errors import UsageError
from fastimg.store.store import Store, image_column, target_column

_TILE, _CAPTION, _GAP, _ACROSS = 112, 18, 8, 8
# Far apart in hue, so that neighbouring class ids can be told apart.
_MASK_COLOURS = (np.arange(256)[:, None] * [97, 173, 53] % 256).astype(np.uint8)


def contact_sheet(store: Store, count: int = 32, column: str | None = None) -> Image.Image:
    """Rows are spread evenly over the store, as many stores are sorted by class."""
    column = column or image_column(store, "--column")
    if store[column].spec.kind not in ("image", "mask"):
        raise UsageError(f"column {column!r} holds no images")
    if not len(store):
        raise UsageError(f"split {store.split!r} of {store.path} has no rows to draw")
    try:
        target = target_column(store, column)
    except UsageError:
        target = None
    shown = [column, *([target] if target and store[target].spec.kind == "mask" else [])]
    rows = np.unique(np.linspace(0, len(store) - 1, count).astype(int)).tolist()
    across = min(_ACROSS // len(shown), len(rows))
    width, height = len(shown) * _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new("RGB", (across * width + _GAP, -(-len(rows) // across) * height + _GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for place, row in enumerate(rows):
        left, top = _GAP + place % across * width, _GAP + place // across * height
        for number, name in enumerate(shown):
            value = store[name][row]
            for pixels in value[:1] if isinstance(value, list) else [value]:
                tile = _tile(pixels, store[name].spec.kind == "mask")
                corner = left + number * _TILE + (_TILE - tile.width) // 2, top + (_TILE - tile.height) // 2
                sheet.paste(tile, corner, tile)
        caption = f"{row}: {_label(store[target], row)}" if target and len(shown) == 1 else str(row)
        while draw.textlength(caption, font) > width - _GAP:
            caption = caption.removesuffix("...")[:-1] + "..."
        draw.text((left, top + _TILE + 2), caption, "black", font)
    return sheet


def as_html(store: Store) -> str:
    text = f"<pre style='white-space: pre-wrap'>{html.escape(repr(store))}</pre>"
    try:
        sheet = contact_sheet(store, 16)
    except UsageError:
        return text
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return f'{text}<img alt="contact sheet" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'


def _label(column: Any, row: int) -> str:
    value, classes = column[row], column.spec.classes
    names = dict(enumerate(classes or ()))
    shown = [
        names.get(own, own) if isinstance(own, int) else own
        for own in (value if isinstance(value, list) else [value])
    ]
    return " ".join(", ".join(map(str, shown))[:80].split())


def _tile(pixels: np.ndarray, is_mask: bool) -> Image.Image:
    if is_mask and pixels.ndim == 2:
        pixels = _MASK_COLOURS[pixels.astype(np.int64) % 256]
    elif pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    image = Image.fromarray(pixels).convert("RGBA")
    scale = _TILE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if is_mask or scale > 1 else Image.Resampling.BILINEAR)
