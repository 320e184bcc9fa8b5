"""A labelled contact sheet of a store."""

import base64
import html
import io

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from fastimg.errors import UsageError
from fastimg.format.manifest import ColumnSpec
from fastimg.store.base_store import BaseStore
from fastimg.store.boxes import objects_column, take_objects
from fastimg.store.columns.base import Column
from fastimg.store.columns.objects import VISIBILITY, Objects
from fastimg.store.roles import image_column, target_column

_TILE, _CAPTION, _GAP, _ACROSS = 112, 18, 8, 8
_ANNOTATED_TILE, _MASK_OPACITY, _MAX_DRAWN = 224, 160, 200
# Far apart in hue, so that neighbouring class ids can be told apart.
_MASK_COLOURS = (np.arange(256)[:, None] * [97, 173, 53] % 256).astype(np.uint8)


def contact_sheet(store: BaseStore, count: int = 32, column: str | None = None) -> Image.Image:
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
    values = [name for name in store.columns if store[name].spec.role == "value"]
    caption_column = target if target in values else values[0] if len(values) == 1 else None
    objects = objects_column(store, column)
    masks = [name for name in store.columns if name != column and store[name].spec.kind == "mask"]
    mask = target if target in masks else next(iter(masks), None)
    side = _ANNOTATED_TILE if objects or mask else _TILE
    rows = np.unique(np.linspace(0, len(store) - 1, count).astype(int)).tolist()
    across = min(_ACROSS * _TILE // side, len(rows))
    width, height = side + _GAP, side + _CAPTION + _GAP
    sheet = Image.new("RGB", (across * width + _GAP, -(-len(rows) // across) * height + _GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for place, row in enumerate(rows):
        left, top = _GAP + place % across * width, _GAP + place // across * height
        if (pixels := _first(store[column][row])) is not None:
            tile = _tile(pixels, store[column].spec, side)
            if mask and (classes := _first(store[mask][row])) is not None:
                _draw_mask(tile, classes, store[mask].spec)
            if objects:
                row_objects = take_objects(store[objects], np.array([row]))
                _draw_objects(tile, row_objects, store[objects].spec.classes or (), pixels.shape[:2])
            sheet.paste(tile, (left + (side - tile.width) // 2, top + (side - tile.height) // 2), tile)
        caption = f"{row}: {_label(store[caption_column], row)}" if caption_column else str(row)
        while draw.textlength(caption, font) > width - _GAP:
            caption = caption.removesuffix("...")[:-1] + "..."
        draw.text((left, top + side + 2), caption, "black", font)
    return sheet


def as_html(store: BaseStore) -> str:
    text = f"<pre style='white-space: pre-wrap'>{html.escape(repr(store))}</pre>"
    try:
        sheet = contact_sheet(store, 16)
    except UsageError:
        return text
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return f'{text}<img alt="contact sheet" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'


def _label(column: Column, row: int) -> str:
    value, classes = column[row], column.spec.classes
    names = dict(enumerate(classes or ()))
    shown = [
        names.get(label, label) if isinstance(label, int) else label
        for label in (value if isinstance(value, list) else [value])
    ]
    return " ".join(", ".join(map(str, shown))[:80].split())


def _first(value: np.ndarray | list[np.ndarray]) -> np.ndarray | None:
    return next(iter(value), None) if isinstance(value, list) else value


def _picture(pixels: np.ndarray, spec: ColumnSpec) -> Image.Image:
    if pixels.shape[2:] > (4,):
        pixels = pixels[..., :3]
    if spec.kind == "mask" and pixels.ndim == 2:
        colours = _MASK_COLOURS.copy()
        colours.flat[: len(spec.palette or ())] = spec.palette or 0
        pixels = colours[np.nan_to_num(pixels).astype(np.int64) % 256]
    elif pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    return Image.fromarray(pixels).convert("RGBA")


def _tile(pixels: np.ndarray, spec: ColumnSpec, side: int) -> Image.Image:
    image = _picture(pixels, spec)
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    is_sharp = spec.kind == "mask" or scale > 1
    return image.resize(size, Image.Resampling.NEAREST if is_sharp else Image.Resampling.BILINEAR)


def _draw_mask(tile: Image.Image, classes: np.ndarray, spec: ColumnSpec) -> None:
    """Class 0, or black, is the background, and stays clear."""
    overlay = _picture(classes, spec)
    is_object = np.atleast_3d(classes)[..., :3].any(axis=2)
    overlay.putalpha(Image.fromarray(is_object.astype(np.uint8) * _MASK_OPACITY))
    tile.alpha_composite(overlay.resize(tile.size, Image.Resampling.NEAREST))


def _draw_objects(
    tile: Image.Image, objects: Objects, classes: tuple[str, ...], size: tuple[int, ...]
) -> None:
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(10)

    def placed(points: np.ndarray) -> np.ndarray:
        scaled = np.nan_to_num(points.reshape(-1, 2)) * (np.array(tile.size) / size[::-1])
        return scaled.clip(0, np.array(tile.size) - 1)

    for number, box in enumerate(objects.boxes[:_MAX_DRAWN]):
        label = None if objects.labels is None else int(objects.labels[number])
        colour = ImageColor.getrgb(f"hsv({(label or 0) * 137 % 360}, 80%, 100%)")
        left, top, right, bottom = np.sort(placed(box), axis=0).ravel().tolist()
        draw.rectangle((left, top, right, bottom), outline=colour, width=2)
        if objects.keypoints is not None:
            points = objects.keypoints[number]
            is_shown = (
                objects.fields[VISIBILITY][number] > 0 if VISIBILITY in objects.fields else points.any(axis=1)
            )
            for point in placed(points[is_shown] if is_shown.shape == points.shape[:1] else points).tolist():
                draw.circle(point, 2, colour, "black")
        if label is not None:
            name = " ".join(classes[label][:30].split()) if 0 <= label < len(classes) else str(label)
            draw.rectangle(draw.textbbox((left + 2, top), name, font), colour)
            draw.text((left + 2, top), name, "black", font)
