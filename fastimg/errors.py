"""fastimg's exceptions and warnings, and helpers for their messages."""

import importlib
import re
from types import ModuleType

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?([^\s'\"]*[^\s'\":,.)])")
# The parameters that sign a URL for S3, Google Cloud Storage, CloudFront and Azure.
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|token|sig|s[eiprstv]|s[kpr].+)",
    re.IGNORECASE,
)


def printable(text: object) -> str:
    """One line, with control characters escaped. Use it on any text that may hold names from a source or store."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], unsigned(str(text)))


def unsigned(text: str) -> str:
    """Removes the signatures from any URLs in `text`. They are secret, and change each time a URL is signed."""

    def without(match: re.Match[str]) -> str:
        pairs = match[2].split("&")
        if not any(re.match(r"(.*signature|sig|token)=", pair, re.IGNORECASE) for pair in pairs):
            return match[0]
        kept = "&".join(pair for pair in pairs if not _SIGNING.fullmatch(pair.partition("=")[0]))
        return f"{match[1]}?{kept}".removesuffix("?")

    return _QUERY.sub(without, text) if "?" in text else text


class Error(Exception):
    """Base of all fastimg errors.

    Example:
        try:
            fastimg.load("no/such/folder")
        except fastimg.Error as error:
            print(error)
    """

    def __str__(self) -> str:
        return printable(Exception.__str__(self))  # not KeyError's, which would wrap it in quotes


class UsageError(Error, ValueError):
    """An argument or option can't be used as given.

    Example:
        try:
            fastimg.open("mnist.zarr", "no such split")
        except fastimg.UsageError as error:
            print(error)
    """


class SourceError(Error):
    """The data to convert is missing, unrecognised or damaged.

    Example:
        try:
            fastimg.convert("missing.tar", "new.zarr")
        except fastimg.SourceError as error:
            print(error)
    """


class StoreError(Error):
    """A store is missing, foreign or damaged, or can't be written.

    Example:
        try:
            fastimg.open("missing.zarr")
        except fastimg.StoreError as error:
            print(error)
    """


class RowError(Error, IndexError):
    """A row index is out of range or isn't an index."""


class ColumnError(Error, KeyError):
    """There is no such column."""


class MissingExtraError(Error, ImportError):
    """A feature needs an optional dependency."""


class DataWarning(UserWarning):
    """The work went ahead, but the data may not be what the caller expects.

    Example:
        import warnings

        warnings.simplefilter("error", fastimg.DataWarning)  # stop at the first
    """

    def __str__(self) -> str:
        return printable(super().__str__())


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
