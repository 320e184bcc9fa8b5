"""`fastimg info`."""

from typing import Any

from fastimg.format.manifest import FORMAT_VERSION
from fastimg.store.columns import describe
from fastimg.store.opening import build_column, check_last_shards, connect
from fastimg.units import counted, format_bytes, listing


def describe_store(path: str) -> dict[str, Any]:
    files, manifest = connect(path)
    splits = {}
    for split in manifest.splits:
        check_last_shards(files, split)
        columns = {}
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
        splits[split.name] = {"rows": split.rows, "columns": columns}
    return {
        "path": files.location,
        "format": FORMAT_VERSION,
        "digest": manifest.digest,
        "bytes": manifest.stored_bytes,
        "options": manifest.options,
        "decoders": manifest.decoders,
        "splits": splits,
    }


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
    return "\n".join(lines)
