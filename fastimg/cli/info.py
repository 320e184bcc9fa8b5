"""`fastimg info`: describes a store, as JSON or as text."""

import math
from typing import Any

from fastimg.errors import printable
from fastimg.store.columns.base import Column, decoded_row_bytes, describe
from fastimg.store.opening import build_column, check_last_shards, connect
from fastimg.store.statistics import channel_stats
from fastimg.system.units import counted, format_bytes, listing

_QUICK_BYTES = 512 << 20  # of pixels, which take about a second to measure


def describe_store(path: str, stats: bool | None = None) -> dict[str, Any]:
    """With `stats` None, channels are measured where that is quick."""
    files, manifest = connect(path)
    splits = {}
    for split in manifest.splits:
        check_last_shards(files, split)
        columns: dict[str, dict[str, object]] = {}
        for spec in split.columns:
            column = build_column(files, spec, split.rows)
            columns[spec.name] = {
                "kind": spec.kind,
                "dtype": column.dtype.name,
                "shape": column.shape[1:],
                "classes": spec.classes,
                "encoded": spec.encoded is not None,
                "bytes": sum(array.stored_bytes for array in spec.arrays()),
                "summary": describe(spec),
            }
            if spec.role == "image" and spec.items:
                columns[spec.name] |= _statistics(column, _is_quick(column) if stats is None else stats)
        splits[split.name] = {"rows": split.rows, "columns": columns}
    return {
        "path": files.location,
        "format": manifest.version,
        "digest": manifest.digest,
        "bytes": manifest.stored_bytes,
        "options": manifest.options,
        "decoders": manifest.decoders,
        "splits": splits,
    }


def _is_quick(column: Column) -> bool:
    slowness = 1 if column.spec.decoding is None else 8
    return not column.files.is_remote and slowness * decoded_row_bytes(column) * len(column) <= _QUICK_BYTES


def _statistics(column: Column, is_wanted: bool) -> dict[str, list[float | None] | None]:
    if not is_wanted:
        return {"mean": None, "std": None}
    stats = channel_stats(column, progress=True)._asdict()
    # JSON has no NaN.
    return {
        name: [value if math.isfinite(value) else None for value in values] for name, values in stats.items()
    }


def _numbers(values: list[float | None]) -> str:
    return f"[{', '.join('nan' if value is None else f'{value:.4g}' for value in values)}]"


def format_description(store: dict[str, Any]) -> str:
    lines = [
        f"{store['path']}: {format_bytes(store['bytes'])}, format {store['format']}, digest {store['digest']}"
    ]
    for name, split in store["splits"].items():
        lines.append(f"{name}: {counted(split['rows'], 'row')}")
        width = max(map(len, split["columns"]))
        for column_name, column in split["columns"].items():
            classes = f": {listing(column['classes'], 10)}" if column["classes"] else ""
            lines.append(
                f"  {column_name:{width}}  {format_bytes(column['bytes']):>10}  {column['summary']}{classes}"
            )
            if column.get("mean"):
                lines.append(
                    f"  {'':{width + 12}}  mean {_numbers(column['mean'])}, std {_numbers(column['std'])}"
                )
    columns = (column for split in store["splits"].values() for column in split["columns"].values())
    if any(column.get("mean", ()) is None for column in columns):
        lines.append(
            "For the mean and standard deviation of each channel, add --stats, which reads every image."
        )
    return "\n".join(map(printable, lines))
