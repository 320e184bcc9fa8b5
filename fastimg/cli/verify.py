"""`fastimg verify`: checks a store's checksums, and prints any damage."""

import json
import time
from dataclasses import asdict

import click

from fastimg.errors import printable
from fastimg.store.opening import connect
from fastimg.store.verify import Damage, find_damage
from fastimg.system.units import counted, format_bytes

_MAX_LINES = 50
_MAX_RANGES = 12


def run_verify(path: str, as_json: bool, progress: bool) -> bool:
    """Returns whether the store is whole."""
    started = time.perf_counter()
    files, manifest = connect(path)
    damages, seconds = find_damage(files, manifest, progress=progress), time.perf_counter() - started
    chunks, size = sum(array.chunks for array in manifest.arrays()), manifest.stored_bytes
    if as_json:
        result = {
            "path": files.location,
            "ok": not damages,
            "chunks": chunks,
            "bytes": size,
            "seconds": seconds,
        }
        click.echo(json.dumps({**result, "damage": list(map(asdict, damages))}, indent=2))
        return not damages
    verdict = f"is damaged in {counted(len(damages), 'file')}" if damages else "is whole"
    click.echo(
        f"{printable(files.location)} {verdict}: checked {counted(chunks, 'chunk')}, "
        f"{format_bytes(size)}, in {seconds:.2f} s"
    )
    for damage in damages[:_MAX_LINES]:
        click.echo(printable(f"  {damage.file}: {damage.cause}{_rows(damage)}"))
    if len(damages) > _MAX_LINES:
        click.echo(f"  and {len(damages) - _MAX_LINES:,} more, which --json lists")
    return not damages


def _rows(damage: Damage) -> str:
    if not damage.rows:
        return ""
    shown = [f"{first}-{last}" if last > first else str(first) for first, last in damage.rows[:_MAX_RANGES]]
    more = " and more" * (len(damage.rows) > _MAX_RANGES)
    return f"; split {damage.split!r}, column {damage.column!r}, rows {', '.join(shown)}{more}"
