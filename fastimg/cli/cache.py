"""`fastimg cache`: lists and prunes the cache."""

import json
import re
import time
from dataclasses import asdict, replace

import click

from fastimg.cache.file_cache import files_folder
from fastimg.cache.pruning import FILES, Listed, list_cache, prune
from fastimg.errors import UsageError, printable
from fastimg.system.cache_settings import cache_folder
from fastimg.system.units import format_bytes, parse_bytes

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def run_cache(older_than: str | None, max_size: str | None, as_json: bool) -> None:
    if older_than is not None or max_size is not None:
        age = None if older_than is None else _parse_age(older_than)
        removed = prune(
            older_than=age, max_bytes=None if max_size is None else parse_bytes("--max-size", max_size)
        )
        click.echo(
            f"Removed {len(removed)}, freeing {format_bytes(sum(item.bytes for item in removed))}", err=True
        )
    items = _joining_segments(list_cache())
    if as_json:
        click.echo(json.dumps([asdict(item) for item in items], indent=2))
        return
    click.echo(f"{cache_folder()}: {format_bytes(sum(item.bytes for item in items))}")
    for item in reversed(items):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.last_use))
        click.echo(f"  {format_bytes(item.bytes):>10}  {used}  {item.kind:6}  {printable(item.origin)}")


def _joining_segments(items: list[Listed]) -> list[Listed]:
    """The file cache is pruned by segments, and shown as one entry."""
    if not (segments := [item for item in items if item.kind == FILES]):
        return items
    whole = replace(segments[-1], path=files_folder(), bytes=sum(item.bytes for item in segments))
    return [
        whole if item is segments[-1] else item
        for item in items
        if item.kind != FILES or item is segments[-1]
    ]


def _parse_age(text: str) -> float:
    if (match := re.fullmatch(r"([0-9]+\.?[0-9]*) ?([smhdw])", text)) is None:
        raise UsageError(f"--older-than takes an age such as 30d or 12h, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]
