"""`Store.map` and `Store.filter`. A result is an overlay: a store of the new columns, laid over its parent."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastimg.cache.pruning import enforce_limit
from fastimg.cache.stores import CachedStore, cache_keys_of
from fastimg.conversion.convert import writing
from fastimg.conversion.job import Job
from fastimg.errors import DataWarning, UsageError
from fastimg.format.columns import ObjectsSpec
from fastimg.format.folder import write_atomically
from fastimg.format.manifest import FORMAT_VERSION, digest_of
from fastimg.format.publish import Build
from fastimg.map.code import signature
from fastimg.map.fingerprint import Fingerprint, FingerprintError
from fastimg.map.outputs import ColumnChanged, FunctionFailed, Outputs, OutputSchema, stale_box_warnings
from fastimg.options import Options
from fastimg.sources.rows import Field
from fastimg.store.base_store import BaseStore, fingerprint, originals_of
from fastimg.store.opening import build_store, connect
from fastimg.system.cache_settings import cache_folder
from fastimg.system.units import require_int

StoreT = TypeVar("StoreT", bound=BaseStore)
logger = logging.getLogger("fastimg")
_SCHEMA_FILE = "shape.json"
_FUNCTION = "the function"


class MapRequest(NamedTuple):
    function: Callable[..., Any]
    batched: bool
    batch_size: int
    fn_kwargs: Mapping[str, Any] | None
    workers: int
    key: str | None
    refresh: bool
    progress: bool


def map_store(
    store: StoreT, request: MapRequest, remove_columns: str | Iterable[str] | None, *, is_filter: bool = False
) -> StoreT:
    function, batched, batch_size, fn_kwargs, workers, key, refresh, progress = request
    if not callable(function) or not isinstance(key, str | None):
        raise UsageError(f"expected a function and a text as key, and got {function!r:.60} and {key!r:.60}")
    names = [remove_columns] if isinstance(remove_columns, str) else list(remove_columns or ())
    for name in names:
        store[str(name)]  # raises if there is no such column
    removed = tuple(name for name in store.columns if name in names)
    size = require_int("batch_size", batch_size) if batched else None
    options = Options(workers=require_int("workers", workers), progress=progress)
    parts = _fingerprint_parts(function, fn_kwargs or {}, key)
    parts |= {
        "the data": fingerprint(store),
        "batching or remove_columns": digest_of([size, removed, is_filter]),
    }
    entry, name = CachedStore.named("map", digest_of([FORMAT_VERSION, parts])), _name_of(function)
    call = partial(function, **fn_kwargs) if fn_kwargs else function
    outputs = Outputs(store, partial(_filter_as_map, call, batched) if is_filter else call, size, removed)
    try:
        with writing(cache_folder()), entry.in_use():
            if refresh or not entry.is_intact():
                with (build := Build(entry.path)).locked(wait=True):
                    if refresh or not entry.is_intact():
                        _explain_cache_miss(name, parts, entry, refresh, progress)
                        _compute(outputs, options, build, restart=refresh)
                        origin = f"{'filter' if is_filter else 'map'} of {name} over {store.path}"
                        entry.write_metadata(origin, parents=cache_keys_of(store))
                enforce_limit()
            return _overlay(store, entry, removed, is_filter)
    except FunctionFailed as raised:
        error = raised.__cause__
    assert error is not None
    raise error


def _fingerprint_parts(function: object, arguments: Mapping[str, object], key: str | None) -> dict[str, str]:
    described = Fingerprint()
    if key is None:
        described.add(_FUNCTION, function)
        described.add("what rows are made of", np.ndarray)
        described.parts["the version of `Python`"] = sys.version.split()[0]
    for name in sorted(arguments):
        try:
            described.add(f"fn_kwargs[{name!r}]", arguments[name])
        except FingerprintError:
            if key is None:
                raise
    if key is not None:
        described.parts |= {"the key": key, _FUNCTION: digest_of(signature(function))}
    return described.parts


def _name_of(function: object) -> str:
    return str(getattr(getattr(function, "func", function), "__qualname__", type(function).__name__))


def _filter_as_map(function: Callable[[Any], Any], batched: bool, rows: dict[str, Any]) -> dict[str, Any]:
    """Runs a filter as a map, whose one unnamed column says which rows stay."""
    if not batched:
        return {"": bool(function(rows))}
    count, flags = len(next(iter(rows.values()))), np.asarray(function(rows))
    if flags.shape != (count,):
        raise UsageError(
            f"a batched filter must return {count} truth values, and returned shape {flags.shape}"
        )
    return {"": flags.astype(bool)}


def _explain_cache_miss(
    name: str, parts: dict[str, str], entry: CachedStore, refresh: bool, progress: bool
) -> None:
    """Says why the result is computed, by comparing with the last few calls of a function of this name."""
    path, earlier = CachedStore.named("history", digest_of(name)).metadata_path, []
    with suppress(OSError, ValueError, TypeError), open(path, encoding="utf-8") as file:
        earlier = list(map(dict, json.load(file)))
    changes = [[label for label in parts if before.get(label) != parts[label]] for before in earlier]
    if refresh or not changes:
        reason = "refresh=True" if refresh else "it has not been run before"
    elif closest := min(changes, key=len):
        reason = ", ".join(closest[:4]) + " changed"
    else:
        reason = "its result was damaged" if entry.exists() else "its result was unfinished or removed"
    logger.info("computing %s, because %s", name, reason)
    if progress and not logger.isEnabledFor(logging.INFO):
        print(f"fastimg: computing {name}, because {reason}", file=sys.stderr)
    write_atomically(path, json.dumps([parts, *(before for before in earlier if before != parts)][:8]))


def _compute(outputs: Outputs, options: Options, build: Build, *, restart: bool) -> None:
    schema, changed_columns = None if restart else _saved_schema(build), set[str]()
    while True:
        if schema is None:
            build.discard()
            schema = outputs.infer_schema(changed_columns)
            write_atomically(os.path.join(build.root, _SCHEMA_FILE), json.dumps(asdict(schema)))
        recorded = {"parent": fingerprint(outputs.store), "columns": [field.name for field in schema.fields]}
        try:
            report = Job(outputs.source(schema), options, build, recorded=recorded, label="Mapping").run()
        except ColumnChanged as error:  # that column must be stored after all, from the first row on
            changed_columns |= error.args[0] | {field.name for field in schema.fields}
            schema = None
        else:
            for warning in report.warnings:
                warnings.warn(warning, DataWarning, stacklevel=4)
            return


def _saved_schema(build: Build) -> OutputSchema | None:
    with (
        suppress(OSError, ValueError, TypeError, KeyError),
        open(os.path.join(build.root, _SCHEMA_FILE), encoding="utf-8") as file,
    ):
        saved = OutputSchema(**json.load(file))
        return replace(saved, fields=list(map(_saved_field, saved.fields)))  # type: ignore[arg-type]
    return None


def _saved_field(saved: dict[str, Any]) -> Field:
    """JSON has turned tuples into lists, and an `ObjectsSpec` into a dict."""
    field = Field(**saved)
    return replace(
        field,
        classes=field.classes and tuple(field.classes),
        palette=field.palette and tuple(field.palette),
        objects=saved["objects"] and ObjectsSpec(**saved["objects"]),
    )


def _overlay(parent: StoreT, entry: CachedStore, removed: tuple[str, ...], is_filter: bool) -> StoreT:
    files, manifest = connect(entry.path)
    computed, names = build_store(files, manifest.splits[0]), manifest.options["columns"]
    if is_filter:
        return parent.select(np.asarray(computed[""]) if names else [])
    kept = [name for name in parent.columns if name not in removed]
    columns = {name: parent[name] for name in kept} | {name: computed[name] for name in names}
    if not columns:
        raise UsageError(
            "the result has no columns: the function returned none, and remove_columns names them all"
        )
    originals = {
        name: files_column
        for name in kept
        if name not in names and (files_column := originals_of(parent, name)) is not None
    }
    result = type(parent)(columns, originals, entry.path, parent.split)
    for warning in stale_box_warnings(parent, result, names):
        warnings.warn(warning, DataWarning, stacklevel=4)
    return result
