"""The options of a conversion, checked once."""

import codecs
import inspect
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict, TypeVar

from fastimg.errors import UsageError
from fastimg.system.machine import usable_cores
from fastimg.system.units import listing, require_int

MODES = ("L", "LA", "RGB", "RGBA", "I;16")
ON_ERROR = ("raise", "skip")
PIXEL_FORMS = ("raw", "original", "jpeg")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "box", "nearest")
BOX_FORMATS = ("xyxy", "xywh", "cxcywh", "relative_xyxy", "relative_xywh", "relative_cxcywh")
_CHOICES = {
    "mode": MODES,
    "on_error": ON_ERROR,
    "pixels": PIXEL_FORMS,
    "interpolation": INTERPOLATIONS,
    "box_format": BOX_FORMATS,
}
# Recorded only where they aren't the default, so that other stores and cache keys stay what they were.
RECORDED_IF_GIVEN = ("pixels", "quality", "enlarge", "max_size", "interpolation")


@dataclass(frozen=True)
class Options:
    split: str | None = None
    columns: tuple[str, ...] | None = None
    keep_encoded: bool = False
    pixels: str = "raw"
    quality: int = 95
    mode: str | None = None
    resize: int | tuple[int, int] | None = None
    enlarge: bool = True
    max_size: int | None = None
    interpolation: str = "bilinear"
    classes: tuple[str, ...] | None = None
    metadata: Any = None
    layout: tuple[tuple[str, str], ...] | None = None
    """Each column, with its path pattern."""
    annotations: tuple[tuple[str | None, str], ...] | None = None
    """Each file, folder or pattern, after the split that the caller gave it."""
    boxes: str | None = None
    box_format: str | None = None
    encoding: str | None = None
    limit: int | None = None
    masks: tuple[str, ...] = ()
    exif: bool = True
    on_error: str = "raise"
    shuffle: int | None = None
    config: str | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    max_pixels: int = 250_000_000
    max_member_bytes: int = 2 << 30
    max_metadata_bytes: int = 2 << 30
    workers: int = field(default_factory=usable_cores)
    progress: bool = True

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "Options":
        known = [option.name for option in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"unknown option {listing(unknown)}; the options are {', '.join(known)}")
        values = {name: value for name, value in given.items() if value is not None}
        for name, value in values.items():
            if name in ("columns", "masks", "classes"):
                values[name] = _names(name, value)
            elif name in ("workers", "limit", "quality") or name.startswith("max_"):
                values[name] = require_int(name, value)
            elif name == "resize":
                is_pair = isinstance(value, list | tuple) and len(value) == 2
                values[name] = (
                    tuple(require_int(name, side) for side in value) if is_pair else require_int(name, value)
                )
            elif name == "metadata" and isinstance(value, Iterator):
                values[name] = list(value)
            elif name == "storage_options" and not isinstance(value, Mapping):
                raise UsageError(f"storage_options must be a dict, not a {type(value).__name__}")
            elif name == "layout":
                values[name] = _patterns(value)
            elif name == "annotations":
                values[name] = _annotation_paths(value)
            elif name == "box_format" and (text := str(getattr(value, "name", value)).lower()) in BOX_FORMATS:
                values[name] = text  # torchvision's are an enum, in capitals
            elif name == "encoding":
                values[name] = _codec(value)
            elif name == "shuffle":
                values[name] = None if value is False else require_int("shuffle, a seed,", value, least=0)
            elif name == "boxes" and isinstance(value, list | tuple):
                values[name] = ",".join(_names(name, value))
            elif name in ("split", "config", "revision", "boxes"):
                if isinstance(value, bool) or callable(value):
                    raise UsageError(f"{name} must be a name, not {value!r:.80}")
                values[name] = str(value)
            elif name in ("keep_encoded", "enlarge", "exif", "progress"):
                values[name] = bool(value)
            elif name in _CHOICES and value not in _CHOICES[name]:
                raise UsageError(f"{name} must be one of {listing(_CHOICES[name])}, not {value!r}")
        if values.get("columns") == ():
            raise UsageError("columns must name at least one column")
        if ("boxes" in values) != ("box_format" in values):
            raise UsageError(
                "boxes= and box_format= go together, as four numbers don't show what they mean. The formats are "
                + listing(BOX_FORMATS)
            )
        if values.keys() >= {"boxes", "annotations", "metadata"}:
            raise UsageError(
                "with boxes=, the table of boxes is given as metadata= or as annotations=, not both"
            )
        return cls(**values)

    @property
    def resizes(self) -> bool:
        return self.resize is not None or self.max_size is not None

    @property
    def keeps_second_copy(self) -> bool:
        """Whether each image's original file is stored beside its pixels."""
        return self.keep_encoded and self.pixels != "original"

    def check_together(self) -> None:
        """Checks the options against each other. Not in `parse`, as an append first takes some from its store."""
        if self.quality != Options.quality and (self.pixels != "jpeg" or self.quality > 100):
            raise UsageError(f'quality is for pixels="jpeg", and from 1 to 100; it is {self.quality}')
        if self.resizes and self.pixels == "original":
            raise UsageError(
                'pixels="original" keeps the files as they are, so they can\'t be resized. pixels="jpeg" can'
            )
        if not self.resizes and (not self.enlarge or self.interpolation != Options.interpolation):
            raise UsageError("enlarge= and interpolation= need resize= or max_size=")
        if self.max_size and self.resize and (isinstance(self.resize, tuple) or self.max_size <= self.resize):
            raise UsageError(
                f"max_size={self.max_size} caps the longer side, so resize must be a shorter side below it, "
                f"and is {self.resize}"
            )

    def credentials(self) -> Mapping[str, Any]:
        """`storage_options`, with `token` for any `hf://` path."""
        given = self.storage_options or {}
        return given if self.token is None else {**given, "hf": {"token": self.token, **given.get("hf", {})}}

    def recorded(self) -> dict[str, Any]:
        """The options that shape the stored values, which the store records."""
        names = ("keep_encoded", "mode", "resize", "masks", "exif", "on_error", "shuffle")
        given = [name for name in RECORDED_IF_GIVEN if getattr(self, name) != getattr(Options, name)]
        return {name: getattr(self, name) for name in (*names, *given)}

    def identity(self) -> dict[str, Any]:
        """The options that can change the result for one source."""
        names = ["split", "columns", "config", "classes", "layout", "encoding", "limit"]
        names += ["max_pixels", "max_member_bytes"] if self.on_error == "skip" else []  # they leave rows out
        names += ["boxes", "box_format"] if self.boxes else []
        chosen = {name: getattr(self, name) for name in names}
        if self.annotations:  # their files count as part of the source
            chosen["annotations"] = [split for split, _ in self.annotations]
        return {**self.recorded(), **chosen, "metadata": _described(self.metadata)}


def _described(metadata: object) -> str | None:
    """A file counts as part of the source, so here it is enough that there is one."""
    if metadata is None or isinstance(metadata, str | os.PathLike):
        return None if metadata is None else "a file"
    return json.dumps(metadata, default=_as_json)


def _as_json(value: object) -> object:
    """Whole, where `str` would cut a long array or table short."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__arrow_c_stream__"):
        import pyarrow as pa

        return pa.chunked_array(value).to_pylist()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) else repr(value)


def _patterns(layout: object) -> tuple[tuple[str, str], ...]:
    patterns = {"image": layout} if isinstance(layout, str | os.PathLike) else layout
    if not (
        isinstance(patterns, Mapping)
        and patterns
        and all(
            isinstance(name, str) and isinstance(pattern, str | os.PathLike)
            for name, pattern in patterns.items()
        )
    ):
        raise UsageError(
            f'layout must be a pattern such as "{{label}}/*.jpg", or a dict with one for each column, not '
            f"{layout!r:.200}"
        )
    return tuple((name, os.fspath(pattern)) for name, pattern in patterns.items())


def _annotation_paths(given: object) -> tuple[tuple[str | None, str], ...]:
    groups = given.items() if isinstance(given, Mapping) else [(None, given)]
    pairs = [
        (split, path)
        for split, group in groups
        for path in (group if isinstance(group, list | tuple) else [group])
    ]
    paths = [os.fspath(path) if isinstance(path, str | os.PathLike) else "" for _, path in pairs]
    if not paths or not all(paths):
        raise UsageError(
            f"annotations must be a path, a list of paths, or a dict with those for each split, not {given!r:.200}"
        )
    return tuple(zip([None if split is None else str(split) for split, _ in pairs], paths, strict=True))


def _codec(encoding: object) -> str:
    try:
        "".encode(str(encoding))  # unlike a lookup, this refuses codecs that aren't for text
    except (LookupError, ValueError):
        raise UsageError(
            f'encoding must be the name of one, such as "shift_jis", not {encoding!r:.80}'
        ) from None
    return codecs.lookup(str(encoding)).name


def _names(option: str, value: Any) -> tuple[str, ...]:
    try:
        names = (value,) if isinstance(value, str) else tuple(value)
    except TypeError:
        names = (value,)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise UsageError(f"{option} must be a list of different names, not {value!r:.200}")
    return names


# ------------------------------------------------------------------------------------------------------------
# The options of a conversion as editors and `help()` see them. `fastimg.convert` says what each means.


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
