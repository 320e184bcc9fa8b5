"""`ImageEnhance`'s classes, which would otherwise read a stand-in's pixels as soon as they are made."""

from collections.abc import Callable
from functools import cache
from typing import Any

from PIL import Image, ImageEnhance

from fastimg.torch.translating import pillow_calls
from fastimg.torch.recording.stand_ins import LazyImage, pending_of, through

CLASSES = (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness)


def lazy_init(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, image: Image.Image) -> None:
        if type(self) in CLASSES and isinstance(image, LazyImage) and pending_of(image):
            self.__class__, self.image, self._image_at_init = _lazy(self.__class__), image, image.copy()
        else:
            original(self, image)

    __init__.original = original  # type: ignore[attr-defined]
    return __init__


@cache
def _lazy(kind: Any) -> type:
    def __getattr__(self: Any, name: str) -> Any:
        """Any use of what `__init__` would have made runs it, on the image as it was then."""
        if "_image_at_init" not in vars(self):
            raise AttributeError(name)
        image, self.__class__ = self.image, kind
        getattr(kind.__init__, "original", kind.__init__)(self, vars(self).pop("_image_at_init"))
        self.image = image
        return getattr(self, name)

    def enhance(self: Any, factor: float) -> Image.Image:
        is_same = pending_of(self.image) is pending_of(self._image_at_init) and "degenerate" not in vars(self)
        enhanced = (
            through(self.image, lambda _: pillow_calls.enhance(kind.__name__, factor)) if is_same else None
        )
        return enhanced or kind.enhance(self, factor)

    return type(kind.__name__, (kind,), {"__getattr__": __getattr__, "enhance": enhance})
