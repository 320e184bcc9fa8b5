"""Sizes and counts, as people write them and as the machine has them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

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
    return int(
        float(match[1])
        * (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1 if match[2] else 0)
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(values: Iterable[object], most: int = 8) -> str:
    shown = [repr(value) for value in values]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest or "none"


def usable_cores() -> int:
    """The cores that affinity and a container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text(encoding="ascii").split()
        return max(1, min(cores, -(-int(quota) // int(period))))
    except (OSError, ValueError):
        return cores


def memory_bytes() -> float:
    """The machine's memory, or a container's share of it."""
    total = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")
    )
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    except (OSError, ValueError):
        return total


def require_int(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value.__index__())
