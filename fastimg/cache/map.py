"""`Store.map` and `Store.filter`. A result is an overlay: a store of the new columns, laid over its parent."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastimg.cache.entries import Entry, entries_of, write_atomically
from fastimg.cache.fingerprint import Fingerprint, Unknowable
from fastimg.cache.outputs import Outputs, Raised, Shape, Touched
from fastimg.cache.pruning import enforce_limit
from fastimg.conversion.convert import writing
from fastimg.conversion.job import Job
from fastimg.errors import DataWarning, UsageError
from fastimg.format.manifest import FORMAT_VERSION, digest_of
from fastimg.format.publish import Build
from fastimg.options import Options
from fastimg.places import cache_folder
from fastimg.sources.rows import Field
from fastimg.store.opening import build_store, connect
from fastimg.store.store import Store, fingerprint, originals_of
from fastimg.units import require_int

logger = logging.getLogger("fastimg")
_SHAPE_FILE = "shape.json"
_FUNCTION = "the function"


class Request(NamedTuple):
    function: Callable[..., Any]
    batched: bool
    batch_size: int
    fn_kwargs: Mapping[str, Any] | None
    workers: int
    key: str | None
    refresh: bool
    progress: bool


def map_store(store: Store, request: Request, remove_columns: Any, *, is_filter: bool = False) -> Store:
    function, batched, batch_size, fn_kwargs, workers, key, refresh, progress = request
    if not callable(function) or not isinstance(key, str | None):
        raise UsageError(f"expected a function and a text as key, and got {function!r:.60} and {key!r:.60}")
    names = [remove_columns] if isinstance(remove_columns, str) else list(remove_columns or ())
    for name in names:
        store[str(name)]
    removed = tuple(name for name in store.columns if name in names)
    size = require_int("batch_size", batch_size) if batched else None
    options = Options(workers=require_int("workers", workers), progress=progress)
    parts = _parts_of(function, fn_kwargs or {}, key)
    parts |= {
        "the data": fingerprint(store),
        "batching or remove_columns": digest_of([size, removed, is_filter]),
    }
    entry, name = Entry.named("map", digest_of([FORMAT_VERSION, parts])), _name_of(function)
    call = partial(function, **fn_kwargs) if fn_kwargs else function
    outputs = Outputs(store, partial(_keeps, call, batched) if is_filter else call, size, removed)
    try:
        with writing(cache_folder()), entry.held():
            if refresh or not entry.is_whole():
                with (build := Build(entry.path)).locked(wait=True):
                    if refresh or not entry.is_whole():
                        _say_why(name, parts, entry, refresh, progress)
                        _compute(outputs, options, build, restart=refresh)
                        origin = f"{'filter' if is_filter else 'map'} of {name} over {store.path}"
                        entry.describe(origin, parents=entries_of(store))
                enforce_limit()
            return _overlay(store, entry, removed, is_filter)
    except Raised as raised:
        error = raised.__cause__
    assert error is not None
    raise error


def _parts_of(function: Any, arguments: Mapping[str, Any], key: str | None) -> dict[str, str]:
    known = Fingerprint()
    if key is None:
        known.add(_FUNCTION, function)
        known.add("what rows are made of", np.ndarray)
        known.parts["the version of `Python`"] = sys.version.split()[0]
    for name in sorted(arguments):
        try:
            known.add(f"fn_kwargs[{name!r}]", arguments[name])
        except Unknowable:
            if key is None:
                raise
    return known.parts if key is None else {**known.parts, "the key": key}


def _name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__qualname__", type(function).__name__))


def _keeps(function: Callable[[Any], Any], batched: bool, rows: dict[str, Any]) -> dict[str, Any]:
    if not batched:
        return {"": bool(function(rows))}
    count, flags = len(next(iter(rows.values()))), np.asarray(function(rows))
    if flags.shape != (count,):
        raise UsageError(
            f"a batched filter must return {count} truth values, and returned shape {flags.shape}"
        )
    return {"": flags.astype(bool)}


def _say_why(name: str, parts: dict[str, str], entry: Entry, refresh: bool, progress: bool) -> None:
    """Compares with the closest of the last few calls of a function of this name."""
    path, earlier = Entry.named("history", digest_of(name)).note_path, []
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
    shape, touched = None if restart else _saved_shape(build), set[str]()
    while True:
        if shape is None:
            build.discard()
            shape = outputs.first_shape(touched)
            write_atomically(os.path.join(build.root, _SHAPE_FILE), json.dumps(asdict(shape)))
        recorded = {"parent": fingerprint(outputs.store), "columns": [field.name for field in shape.fields]}
        try:
            report = Job(outputs.source(shape), options, build, recorded=recorded, label="Mapping").run()
        except Touched as error:  # it has to be stored after all, from the first row on
            touched |= error.args[0] | {field.name for field in shape.fields}
            shape = None
        else:
            for warning in report.warnings:
                warnings.warn(warning, DataWarning, stacklevel=4)
            return


def _saved_shape(build: Build) -> Shape | None:
    with (
        suppress(OSError, ValueError, TypeError, KeyError),
        open(os.path.join(build.root, _SHAPE_FILE), encoding="utf-8") as file,
    ):
        saved = Shape(**json.load(file))
        return replace(saved, fields=[Field(**field) for field in saved.fields])  # type: ignore[arg-type]
    return None


def _overlay(parent: Store, entry: Entry, removed: tuple[str, ...], is_filter: bool) -> Store:
    files, manifest = connect(entry.path)
    own, names = build_store(files, manifest.splits[0]), manifest.options["columns"]
    if is_filter:
        return parent.select(np.asarray(own[""]) if names else [])
    kept = [name for name in parent.columns if name not in removed]
    columns = {name: parent[name] for name in kept} | {name: own[name] for name in names}
    if not columns:
        raise UsageError(
            "the result has no columns: the function returned none, and remove_columns names them all"
        )
    originals = {
        name: found
        for name in kept
        if name not in names and (found := originals_of(parent, name)) is not None
    }
    return Store(columns, originals, entry.path, parent.split)
