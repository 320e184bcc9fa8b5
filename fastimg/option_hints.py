"""The options of a conversion as editors and `help()` see them. `fastimg.convert` says what each means."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypedDict, TypeVar

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])
PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class ImageOptions(TypedDict, total=False):
    """Those that say nothing of the source's layout. For every option, None stands for the default."""

    pixels: Literal["raw", "original", "jpeg"] | None
    quality: int | None
    keep_encoded: bool | None
    mode: str | None
    resize: int | Sequence[int] | None
    enlarge: bool | None
    max_size: int | None
    interpolation: Literal["bilinear", "bicubic", "lanczos", "box", "nearest"] | None
    classes: Iterable[str] | None
    exif: bool | None
    on_error: Literal["raise", "skip"] | None
    shuffle: int | None
    max_pixels: int | None
    max_member_bytes: int | None
    workers: int | None
    progress: bool | None


class _SharedOptions(ImageOptions, total=False):
    columns: Iterable[str] | None
    masks: Iterable[str] | None
    metadata: object
    layout: PathLike | Mapping[str, PathLike] | None
    annotations: Paths | Mapping[str, PathLike] | None
    boxes: str | Sequence[str] | None
    box_format: str | None
    encoding: str | None
    limit: int | None
    config: str | None
    revision: str | None
    token: str | bool | None
    max_metadata_bytes: int | None


class ConvertOptions(_SharedOptions, total=False):
    split: str | None


class LoadOptions(_SharedOptions, total=False):
    key: str | None
    storage_options: Mapping[str, object] | None


def shows_options(function: FunctionT) -> FunctionT:
    """Spells out `**options: Unpack[...]` in the signature. Editors read that form, but `help()` doesn't."""
    signature = inspect.signature(function)
    *named, options = signature.parameters.values()
    (hints,) = options.annotation.__args__
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in hints.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords])
    return function
