"""Lazy PIL images. One is of Pillow's own class, or an opened file's, and holds a plan in place of its pixels.

Pillow keeps the pixels in `_im`, which a lazy image lacks. Reading that runs the plan, so any method gives the right
result, and the few that are patched here only put that moment off.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps, ImagePalette

from fastimg.augment.formats import ImageFormat
from fastimg.augment.planned_image import ENTRY_BYTES, PlannedImage
from fastimg.errors import UsageError
from fastimg.hooks.generators import this_thread
from fastimg.hooks.patching import Function, passes, patch_function, patch_method

PlanCall = Callable[[str, Function, Image.Image, tuple[Any, ...], dict[str, Any]], Image.Image | None]
"""Takes a call's name, Pillow's function, a lazy image and the other arguments. Gives a lazy result, or None."""

Info = dict[str | tuple[int, int], Any]
"""The type of a PIL image's `info`."""

MODES = ("L", "LA", "RGB", "RGBA")
"""For one to four channels."""
_METHODS = ("convert", "copy", "crop", "filter", "resize", "rotate", "transform", "transpose")
_FUNCTIONS = ("autocontrast", "equalize", "exif_transpose", "expand", "invert", "posterize", "solarize")
_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness)
_MAX_PLAN_BYTES = (
    64 * ENTRY_BYTES
)  # an image that is transformed again and again must not redo it all each time
_BLANK = {name: value for name, value in vars(Image.Image()).items() if name != "_im"}
_RGB = ImageFormat("uint8", 3, False)
_GREY, _BYTE = Image.new("L", (0, 0)), np.dtype(np.uint8)


def _wrap_grey(pixels: np.ndarray) -> Image.Image:
    # What `Image.frombuffer(...).copy()` does, in a third of the time.
    return _GREY._new(Image.core.map_buffer(pixels, pixels.shape[::-1], "raw", 0, ("L", 0, 1)).copy())


_SAMPLE = np.arange(6, dtype=np.uint8).reshape(2, 3)
_WRAPS_GREY = passes(lambda: _wrap_grey(_SAMPLE) == Image.fromarray(_SAMPLE).copy())


def to_pil(pixels: np.ndarray) -> Image.Image:
    """A real image, which shares no memory with the array."""
    pixels = pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.ndim == 2 and pixels.dtype is _BYTE and _WRAPS_GREY:
        return _wrap_grey(pixels)
    try:
        image = getattr(Image.fromarray, "__wrapped__", Image.fromarray)(pixels)  # as the patch may be lazy
    except TypeError:
        raise UsageError(
            f"PIL has no mode for {pixels.dtype} pixels of shape {pixels.shape}; "
            'use image_type="tensor" or image_type="numpy"'
        ) from None
    return image.copy() if image.readonly else image


def pixels_of(planned: PlannedImage) -> np.ndarray:
    """They must not be written to."""
    return this_thread.planner.array(planned) if planned.entries else planned.source_pixels()


def _real(planned: PlannedImage) -> Image.Image:
    owner, address, *_ = planned.source
    return to_pil(pixels_of(planned)) if address or planned.entries else owner.real()


def lazy_image(
    planned: PlannedImage,
    mode: str,
    palette: ImagePalette.ImagePalette | None = None,
    info: Info | None = None,
) -> Image.Image:
    """Where this Pillow can't have lazy images, it is real."""
    if not _Patched.works or len(planned.entries) > _MAX_PLAN_BYTES:
        image = _real(planned)
        if palette is not None:
            image.putpalette(palette)
        image.info = dict(info or ())
        return image
    image = object.__new__(Image.Image)
    image.__dict__ = {
        **_BLANK,
        "_plan": planned,
        "_mode": mode,
        "_size": (planned.width, planned.height),
        "info": info.copy() if info else {},
    }
    if palette is not None:
        image.palette = palette.copy()
    return image


def plan_of(image: object) -> PlannedImage | None:
    """None unless it is a lazy image."""
    if isinstance(image, Image.Image) and "_im" not in (attributes := image.__dict__):
        return None if attributes.get("tile") else attributes.get("_plan")  # a tile is another frame
    return None


def loaded_plan_of(image: object) -> PlannedImage | None:
    """For a caller that needs the pixels. A file that has only been opened may turn lazy when it is loaded."""
    if isinstance(image, Image.Image) and image.__dict__.get("_im", image) is None:
        image.load()
    return plan_of(image)


def make_lazy(image: Image.Image, planned: PlannedImage) -> object:
    """For an opened file. Returns what its `load` should, or None if this Pillow can't have lazy images."""
    if not _Patched.works:
        return None
    attributes, made = image.__dict__, []  # type: ignore[var-annotated]
    attributes.update(_plan=planned, _made=made, _access=partial(_PixelAccess, planned, made))
    del attributes["_im"]
    return _PixelAccess(planned, made, image)


class _PixelAccess:
    """Stands in for the result of `load`, which nearly every caller drops."""

    __slots__ = ("_image", "_made", "_planned", "_real")

    def __init__(self, planned: PlannedImage, made: list[Any], image: Image.Image) -> None:
        self._planned, self._made, self._image = planned, made, image
        self._real: Any = None

    def _access(self) -> Any:
        if not self._made:  # the image may have been closed since
            self._made.append(self._image.im if plan_of(self._image) else _real(self._planned).im)
        self._real = self._made[0].pixel_access(0)
        return self._real

    def __getitem__(self, place: tuple[int, int]) -> object:
        return (self._real or self._access())[place]

    def __setitem__(self, place: tuple[int, int], colour: object) -> None:
        (self._real or self._access())[place] = colour


class _Pixels:
    """`Image._im`, for an image that has none of its own. Real images never get here."""

    def __init__(self, on_pixels: Callable[[Image.Image], None]) -> None:
        self._on_pixels = on_pixels

    def __get__(self, image: Image.Image | None, kind: object = None) -> object:
        attributes = {} if image is None else image.__dict__
        if image is not None and (planned := attributes.get("_plan")) is not None:
            self._on_pixels(image)
            pixels = _real(planned).im
            if image.palette:
                pixels.putpalette(image.palette.mode, *image.palette.getdata())
            attributes.setdefault("_im", pixels)  # another thread may have been faster
            attributes.pop("_made", []).append(attributes["_im"])
            attributes.pop("_plan", None)
            attributes.pop("_access", None)
        if "_im" not in attributes:
            raise AttributeError("_im")
        return attributes["_im"]


class _Patched:
    works = False


@cache
def patch_pillow(
    plan_call: PlanCall, on_pixels: Callable[[Image.Image], None], is_fusing: Callable[[], bool]
) -> None:
    """`on_pixels` is told when a lazy image has to become real."""
    Image.Image._im = _Pixels(on_pixels)  # type: ignore[assignment]
    _Patched.works = True  # for the test
    _Patched.works = passes(lazy_images_work)
    for name in _METHODS:
        patch_method(Image.Image, name, partial(planning, plan_call, name))
    patch_method(Image.Image, "tobytes", partial(_bytes_of_plan, on_pixels))
    patch_function(Image.fromarray, partial(_lazy_from_array, is_fusing))
    for name in _FUNCTIONS:
        patch_function(getattr(ImageOps, name, None), partial(planning, plan_call, name))
    for kind in _ENHANCERS:
        patch_method(kind, "__init__", partial(_lazy_enhancer, plan_call, kind))
        patch_method(kind, "enhance", partial(_lazy_enhancing, plan_call, kind))


def lazy_images_work() -> bool:
    image, real = lazy_image(PlannedImage.of(_SAMPLE, ImageFormat("uint8", 1, False)), "L"), to_pil(_SAMPLE)
    is_alike = "_im" in vars(real) and (image.size, image.mode) == (real.size, real.mode)
    return (
        is_alike and plan_of(image) is not None and image == real and vars(image).keys() == vars(real).keys()
    )


def planning(plan_call: PlanCall, name: str, original: Function) -> Function:
    """For a function whose first argument is an image."""

    def function(*arguments: Any, **options: Any) -> object:
        if arguments and loaded_plan_of(arguments[0]):
            planned = plan_call(name, original, arguments[0], arguments[1:], options)
            if planned is not None:
                return planned
        return original(*arguments, **options)

    return function


def _lazy_from_array(is_fusing: Callable[[], bool], original: Function) -> Function:
    """For RGB, which Pillow copies too. It would pad each pixel to four bytes, and a kernel would need that undone."""

    def fromarray(*arguments: Any, **options: object) -> object:
        array = arguments[0] if len(arguments) == 1 and not options else None
        is_rgb = type(array) is np.ndarray and array.dtype == _BYTE and array.shape[2:] == (3,) and array.size
        if is_rgb and is_fusing():
            return lazy_image(PlannedImage.of(array.copy(), _RGB), "RGB")  # type: ignore[union-attr]
        return original(*arguments, **options)

    return fromarray


def _bytes_of_plan(on_pixels: Callable[[Image.Image], None], original: Function) -> Function:
    """`np.array` calls this. Going through Pillow's own pixels would convert them twice."""

    def tobytes(self: Image.Image, *arguments: object, **options: object) -> bytes:
        if arguments or options or (planned := loaded_plan_of(self)) is None:
            return original(self, *arguments, **options)
        on_pixels(self)
        return pixels_of(planned).tobytes()

    return tobytes


def _enhanced(plan_call: PlanCall, kind: Any, image: Image.Image, factor: float) -> Image.Image | None:
    def with_pillow(real: Image.Image, *_: object) -> Image.Image:
        return kind(real).enhance(factor)

    return plan_call("enhance", with_pillow, image, (kind.__name__, factor), {})


def _lazy_enhancer(plan_call: PlanCall, kind: type, original: Function) -> Function:
    """An enhancer blends its image with a dull one, which is its result for a factor of 0."""

    def __init__(self: Any, image: Image.Image) -> None:
        dull = _enhanced(plan_call, kind, image, 0) if type(self) is kind and loaded_plan_of(image) else None
        if dull is None:
            return original(self, image)
        self.image, self.degenerate, self._plans = image, dull, (plan_of(image), plan_of(dull))
        if kind is ImageEnhance.Color:
            self.intermediate_mode = "L"

    return __init__


def _lazy_enhancing(plan_call: PlanCall, kind: type, original: Function) -> Function:
    def enhance(self: Any, factor: float) -> Image.Image:
        image, dull = vars(self).get("_plans", (None, None))
        is_untouched = image and plan_of(self.image) is image and plan_of(self.degenerate) is dull
        planned = _enhanced(plan_call, kind, self.image, factor) if is_untouched else None
        return original(self, factor) if planned is None else planned

    return enhance
