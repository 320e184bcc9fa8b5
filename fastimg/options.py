"""The options of a conversion: their checks, the ones that a store records, and their type hints."""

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
_RECORDED = (
    *("pixels", "quality", "keep_encoded", "mode", "masks", "exif", "on_error", "shuffle"),
    *("resize", "enlarge", "max_size", "interpolation"),
)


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
    """Pairs of a column and its path pattern."""
    annotations: tuple[tuple[str | None, str], ...] | None = None
    """Pairs of a split (None if the caller named none) and a file, folder or pattern."""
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
    given: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """Not an option: the names of the options that the caller gave, even with their default values."""

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> "Options":
        """Checks and normalises each option. One that is missing or None gets its default."""
        known = [option.name for option in fields(cls) if option.name != "given"]
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"unknown option {listing(unknown)}; the options are {', '.join(known)}")
        values: dict[str, Any] = {
            name: _checked(name, value) for name, value in given.items() if value is not None
        }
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
        return cls(**values, given=frozenset(values))

    @property
    def resizes(self) -> bool:
        return self.resize is not None or self.max_size is not None

    @property
    def keeps_second_copy(self) -> bool:
        """Whether each image's original file is stored beside its pixels."""
        return self.keep_encoded and self.pixels != "original"

    def check_together(self) -> None:
        """Checks the options against each other. `parse` can't, as an append adds its store's options later."""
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

    def recorded(self) -> dict[str, object]:
        """The options that affect the stored values. Every store records all of them in its manifest."""
        return {name: getattr(self, name) for name in _RECORDED}

    def identity(self) -> dict[str, object]:
        """The options that can change the result for one source, as JSON for a cache key.

        The content of metadata and annotation files is left out, because it counts as part of the source.
        """
        names = [*_RECORDED, "split", "columns", "config", "classes", "layout", "encoding", "limit"]
        names += ["boxes", "box_format"]
        if self.on_error == "skip":  # then these limits drop rows, instead of raising
            names += ["max_pixels", "max_member_bytes"]
        return {
            **{name: getattr(self, name) for name in names},
            "annotations": [split for split, _ in self.annotations or ()],
            "metadata": _metadata_key(self.metadata),
        }


def _checked(name: str, value: object) -> object:
    """One option's value, in the form that `Options` holds."""
    if name in ("columns", "masks", "classes"):
        return _names(name, value)
    if name == "resize" and isinstance(value, list | tuple) and len(value) == 2:
        return tuple(require_int(name, side) for side in value)
    if name in ("resize", "workers", "limit", "quality") or name.startswith("max_"):
        return require_int(name, value)
    if name in ("keep_encoded", "enlarge", "exif", "progress"):
        return bool(value)
    if name == "metadata" and isinstance(value, Iterator):
        return list(value)
    if name == "storage_options" and not isinstance(value, Mapping):
        raise UsageError(f"storage_options must be a dict, not a {type(value).__name__}")
    if name == "layout":
        return _patterns(value)
    if name == "annotations":
        return _annotation_paths(value)
    if name == "encoding":
        return _codec(value)
    if name == "shuffle":
        return None if value is False else require_int("shuffle, a seed,", value, least=0)
    if name == "boxes" and isinstance(value, list | tuple):
        return ",".join(_names(name, value))
    if name in ("split", "config", "revision", "boxes"):
        if isinstance(value, bool) or callable(value):
            raise UsageError(f"{name} must be a name, not {value!r:.80}")
        return str(value)
    if name == "box_format" and (text := str(getattr(value, "name", value)).lower()) in BOX_FORMATS:
        return text  # torchvision's formats are an enum with upper-case names
    if name in _CHOICES and value not in _CHOICES[name]:
        raise UsageError(f"{name} must be one of {listing(_CHOICES[name])}, not {value!r}")
    return value


def _metadata_key(metadata: object) -> str | None:
    if metadata is None or isinstance(metadata, str | os.PathLike):
        return None if metadata is None else "a file"
    return json.dumps(metadata, default=_as_json)


def _as_json(value: object) -> object:
    """Converts every element, because `str` would abbreviate a long array or table."""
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


# ---- Type hints for `**options`, for editors and `help()` ----

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])
PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class ImageOptions(TypedDict, total=False):
    """The options that don't describe a source's layout. `fastimg.convert` explains each; None is the default."""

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
