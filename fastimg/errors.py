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


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name}, which is not installed. "
            f'In the fastimg checkout, run: pip install ".[{extra}]"'
        ) from error
