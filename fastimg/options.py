"""The options of a conversion, checked once."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from fastimg.errors import UsageError
from fastimg.units import listing, require_int, usable_cores

MODES = ("L", "LA", "RGB", "RGBA", "I;16")
ON_ERROR = ("raise", "skip")


@dataclass(frozen=True)
class Options:
    split: str | None = None
    columns: tuple[str, ...] | None = None
    keep_encoded: bool = False
    mode: str | None = None
    resize: int | tuple[int, int] | None = None
    classes: tuple[str, ...] | None = None
    metadata: Any = None
    masks: tuple[str, ...] = ()
    exif: bool = True
    on_error: str = "raise"
    shuffle: int | None = None
    config: str | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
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
            elif name == "workers" or name.startswith("max_"):
                values[name] = require_int(name, value)
            elif name == "resize":
                is_pair = isinstance(value, list | tuple) and len(value) == 2
                values[name] = (
                    tuple(require_int(name, side) for side in value) if is_pair else require_int(name, value)
                )
            elif name == "metadata" and isinstance(value, Iterator):
                values[name] = list(value)
            elif name == "shuffle":
                values[name] = None if value is False else require_int("shuffle, a seed,", value, least=0)
            elif name in ("split", "config", "revision"):
                if isinstance(value, bool) or callable(value):
                    raise UsageError(f"{name} must be a name, not {value!r:.80}")
                values[name] = str(value)
            elif name in ("keep_encoded", "exif", "progress"):
                values[name] = bool(value)
            elif name in ("mode", "on_error") and value not in (
                allowed := MODES if name == "mode" else ON_ERROR
            ):
                raise UsageError(f"{name} must be one of {listing(allowed)}, not {value!r}")
        if values.get("columns") == ():
            raise UsageError("columns must name at least one column")
        return cls(**values)

    def recorded(self) -> dict[str, Any]:
        """The options that shape the stored values, which the store records."""
        names = ("keep_encoded", "mode", "resize", "masks", "exif", "on_error", "shuffle")
        return {name: getattr(self, name) for name in names}

    def identity(self) -> dict[str, Any]:
        """The options that can change the result for one source."""
        chosen = {name: getattr(self, name) for name in ("split", "columns", "config", "classes")}
        return {**self.recorded(), **chosen, "metadata": _described(self.metadata)}


def _described(metadata: Any) -> Any:
    """A file's content counts as part of the source, so here its name is enough."""
    if isinstance(metadata, str | os.PathLike):
        return os.path.basename(metadata)
    if hasattr(metadata, "__arrow_c_stream__"):
        import pyarrow as pa

        metadata = pa.table(metadata).to_pydict()
    return (
        metadata
        if metadata is None
        else json.dumps(metadata, default=lambda value: getattr(value, "tolist", value.__str__)())
    )


def _names(option: str, value: Any) -> tuple[str, ...]:
    try:
        names = (value,) if isinstance(value, str) else tuple(value)
    except TypeError:
        names = (value,)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise UsageError(f"{option} must be a list of different names, not {value!r:.200}")
    return names
