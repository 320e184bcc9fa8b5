"""Parsing, checking and formatting sizes, counts and lists, for options and messages."""

import re
from collections.abc import Iterable, Sequence

from fastimg.errors import UsageError


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def parse_bytes(name: str, value: object) -> int:
    match = re.fullmatch(r"\s*([0-9]+\.?[0-9]*)\s*(?:([kmgt])(i)?)?b?\s*", str(value), re.IGNORECASE)
    if match is None:
        raise UsageError(f'{name} must be a number of bytes or a size such as "2GiB", not {value!r}')
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(values: Iterable[object], limit: int = 8) -> str:
    shown = [repr(value) for value in values]
    rest = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest or "none"


def some(names: Sequence[object], noun: str, phrase: str = "") -> str:
    """Such as "5 images with no row: 'a', 'b', 'c' and 2 more"."""
    return f"{counted(len(names), noun)} {phrase}".rstrip() + f": {listing(names, 3)}"


def require_int(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value.__index__())
