"""Opening an image file with Pillow, whatever the caller has done to Pillow's settings."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageFile, UnidentifiedImageError

from fastimg.decoding import other_formats

# Not Pillow's whole list: some of its plugins start other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "DIB", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")


class _PillowSettings:
    """Overrides Pillow's global size limit and truncation setting while any thread decodes, then restores them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._users = 0
        self._allows_truncated = False

    @contextmanager
    def held(self, allows_truncated: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users or self._allows_truncated == allows_truncated)
            if self._users == 0:
                self._callers = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
                Image.MAX_IMAGE_PIXELS = None
                ImageFile.LOAD_TRUNCATED_IMAGES = self._allows_truncated = allows_truncated
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if self._users == 0:
                    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = self._callers
                    self._changed.notify_all()


_pillow_settings = _PillowSettings()


@contextmanager
def opened(data: bytes, allows_truncated: bool = False) -> Iterator[Image.Image]:
    with _pillow_settings.held(allows_truncated):
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except UnidentifiedImageError:
            other = other_formats.by_content(data[:256])
            cause = f"it is {other}" if other else other_formats.not_data(data)
            raise ValueError(cause or f"it is not a readable image; it starts {data[:12]!r}") from None
        with image:
            yield image
