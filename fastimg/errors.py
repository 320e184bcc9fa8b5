"""Everything that fastimg raises or warns about."""

import importlib
from types import ModuleType


class Error(Exception):
    """Base of all fastimg errors."""


class UsageError(Error, ValueError):
    """An argument or option can't be used as given."""


class SourceError(Error):
    """The data to convert is missing, unrecognised or damaged."""


class StoreError(Error):
    """A store is missing, foreign or damaged, or can't be written."""


class RowError(Error, IndexError):
    """A row index is out of range or isn't an index."""


class ColumnError(Error, KeyError):
    """There is no such column."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would wrap the message in quotes


class MissingExtraError(Error, ImportError):
    """A feature needs an optional dependency."""


class DataWarning(UserWarning):
    """The work went ahead, but the data may not be what the caller expects."""


def install_hint(extra: str) -> str:
    """Names the extra's own packages: fastimg is in no index, and the user may have no checkout."""
    from importlib import metadata

    try:
        requirements = [line.partition(";") for line in metadata.requires("fastimg") or ()]
    except metadata.PackageNotFoundError:  # run from its source, without being installed
        requirements = []
    packages = [
        f'"{package.strip()}"'
        for package, _, marker in requirements
        if marker.strip().replace('"', "'") == f"extra == '{extra}'"
    ]
    if not packages:
        return f'In the fastimg checkout, run: pip install ".[{extra}]"'
    return f"Run: pip install {' '.join(packages)}"


def remote_hint(url: str) -> str:
    """The end of a message about a missing filesystem. For other protocols, fsspec names the package."""
    is_in_extra = url.startswith(("http://", "https://", "s3://", "s3a://"))
    return f". {install_hint('remote')}" if is_in_extra else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name}, which is not installed. {install_hint(extra)}"
        ) from error
