"""Gives the splits of a Hub dataset the same channels, though each is downloaded and converted alone."""

import json
import os
import warnings
from contextlib import suppress
from dataclasses import replace

from fastimg.errors import DataWarning
from fastimg.format.folder import write_atomically
from fastimg.format.manifest import Manifest, digest_of
from fastimg.options import Options
from fastimg.system.cache_settings import cache_folder

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
Channels = dict[str, int]
"""The number of channels of each image column."""


def shared_modes(repo: str, options: Options, manifest: Manifest) -> dict[str, str]:
    """The mode for each column whose channels must change to match the splits loaded so far."""
    key = digest_of([repo, options.revision, replace(options, split=None).identity()])
    path = os.path.join(cache_folder(), "sources", f"{key}.channels.json")
    earlier: dict[str, Channels] = {}
    with suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
        earlier = json.load(file)
    current = {
        split.name: {
            column.name: column.channels
            for column in split.columns
            if column.kind == "image" and column.channels in _MODES and column.dtype == "uint8"
        }
        for split in manifest.splits
        if split.rows
    }
    combined = earlier | current
    if combined != earlier:
        write_atomically(path, json.dumps(combined))
    for split in earlier.keys() - current.keys():
        for column in earlier[split]:
            if (old := _common(earlier, column)) != (new := _common(combined, column)):
                warnings.warn(
                    f"split {split!r} of {repo} was loaded with {column!r} as {_MODES[old]}, and together with "
                    f"{options.split!r} it is {_MODES[new]}. Load {split!r} again to get that, or give mode=",
                    DataWarning,
                    stacklevel=5,
                )
    return {
        column: _MODES[_common(combined, column)]
        for columns in current.values()
        for column, count in columns.items()
        if count != _common(combined, column)
    }


def _common(splits: dict[str, Channels], column: str) -> int:
    """As in one conversion: colour if any image has it, and alpha if all do."""
    counts = [channels[column] for channels in splits.values() if column in channels]
    return (3 if max(counts) >= 3 else 1) + all(count % 2 == 0 for count in counts)
