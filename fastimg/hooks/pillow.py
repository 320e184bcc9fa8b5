"""Lazy PIL images: instances of Pillow's own classes that hold a plan of pending ops instead of pixels.

Pillow keeps the pixels in `_im`, which a lazy image lacks. Reading `_im` runs the plan, so every method gives the
right result. The few methods that are patched here extend the plan instead of running it.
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
"""Takes a call's name, Pillow's function, a lazy image and the other arguments. Returns a lazy result, or None."""

Info = dict[str | tuple[int, int], Any]
"""The type of a PIL image's `info`."""

MODES = ("L", "LA", "RGB", "RGBA")
"""For one to four channels."""
_METHODS = ("convert", "copy", "crop", "filter", "resize", "rotate", "transform", "transpose")
_FUNCTIONS = ("autocontrast", "equalize", "exif_transpose", "expand", "invert", "posterize", "solarize")
_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness)
_MAX_PLAN_BYTES = 64 * ENTRY_BYTES  # a longer plan is run now, or each later read would redo all of it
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
    """Runs the plan. The result may be the stored pixels themselves, so it must not be written to."""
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
    """Returns an ordinary image instead if the plan is long, or this version of Pillow can't have lazy ones."""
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
    """The plan of a lazy image, or None for anything else."""
    if isinstance(image, Image.Image) and "_im" not in (attributes := image.__dict__):
        return None if attributes.get("tile") else attributes.get("_plan")  # a tile is another frame
    return None


def loaded_plan_of(image: object) -> PlannedImage | None:
    """`plan_of`, after loading a file that has only been opened, because loading may make it lazy."""
    if isinstance(image, Image.Image) and image.__dict__.get("_im", image) is None:
        image.load()
    return plan_of(image)


def make_lazy(image: Image.Image, planned: PlannedImage) -> object:
    """Makes an opened file lazy. Returns the result for its `load`, or None if this Pillow can't do that."""
    if not _Patched.works:
        return None
    attributes, made = image.__dict__, []  # type: ignore[var-annotated]
    attributes.update(_plan=planned, _made=made, _access=partial(_PixelAccess, planned, made))
    del attributes["_im"]
    return _PixelAccess(planned, made, image)


class _PixelAccess:
    """A lazy proxy for the result of `load`, which nearly every caller discards."""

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
    """The descriptor for `Image._im`, which runs a lazy image's plan. An ordinary image's own `_im` hides it."""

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
    """`on_pixels` is called when a lazy image's plan has to run."""
    Image.Image._im = _Pixels(on_pixels)  # type: ignore[assignment]
    _Patched.works = True  # so that the self-test makes a lazy image
    _Patched.works = passes(_lazy_images_work)
    for name in _METHODS:
        patch_method(Image.Image, name, partial(planning, plan_call, name))
    patch_method(Image.Image, "tobytes", partial(_bytes_of_plan, on_pixels))
    patch_function(Image.fromarray, partial(_lazy_from_array, is_fusing))
    for name in _FUNCTIONS:
        patch_function(getattr(ImageOps, name, None), partial(planning, plan_call, name))
    for kind in _ENHANCERS:
        patch_method(kind, "__init__", partial(_lazy_enhancer, plan_call, kind))
        patch_method(kind, "enhance", partial(_lazy_enhancing, plan_call, kind))


def _lazy_images_work() -> bool:
    image, real = lazy_image(PlannedImage.of(_SAMPLE, ImageFormat("uint8", 1, False)), "L"), to_pil(_SAMPLE)
    is_alike = "_im" in vars(real) and (image.size, image.mode) == (real.size, real.mode)
    return (
        is_alike and plan_of(image) is not None and image == real and vars(image).keys() == vars(real).keys()
    )


def planning(plan_call: PlanCall, name: str, original: Function) -> Function:
    """Patches a function whose first argument is an image, so that a lazy image gives a lazy result."""

    def function(*arguments: Any, **options: Any) -> object:
        if arguments and loaded_plan_of(arguments[0]):
            planned = plan_call(name, original, arguments[0], arguments[1:], options)
            if planned is not None:
                return planned
        return original(*arguments, **options)

    return function


def _lazy_from_array(is_fusing: Callable[[], bool], original: Function) -> Function:
    """Only for RGB. Pillow would copy that too, padding each pixel to four bytes, which a kernel must then undo."""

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


def _enhanced(plan_call: PlanCall, kind: type, image: Image.Image, factor: float) -> Image.Image | None:
    def with_pillow(real: Image.Image, *_: object) -> Image.Image:
        return kind(real).enhance(factor)

    return plan_call("enhance", with_pillow, image, (kind.__name__, factor), {})


def _lazy_enhancer(plan_call: PlanCall, kind: type, original: Function) -> Function:
    """An enhancer blends its image with a "degenerate" one, which equals its result for a factor of 0."""

    def __init__(self: Any, image: Image.Image) -> None:
        degenerate = (
            _enhanced(plan_call, kind, image, 0) if type(self) is kind and loaded_plan_of(image) else None
        )
        if degenerate is None:
            return original(self, image)
        self.image, self.degenerate, self._plans = image, degenerate, (plan_of(image), plan_of(degenerate))
        if kind is ImageEnhance.Color:
            self.intermediate_mode = "L"

    return __init__


def _lazy_enhancing(plan_call: PlanCall, kind: type, original: Function) -> Function:
    def enhance(self: Any, factor: float) -> Image.Image:
        image, degenerate = vars(self).get("_plans", (None, None))
        is_untouched = image and plan_of(self.image) is image and plan_of(self.degenerate) is degenerate
        planned = _enhanced(plan_call, kind, self.image, factor) if is_untouched else None
        return original(self, factor) if planned is None else planned

    return enhance
