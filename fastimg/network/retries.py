"""The one retry policy, for sources, stores, uploads and the Hub."""

import email.utils
import logging
import os
import random
import re
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from fastimg.errors import Error, UsageError, printable

if TYPE_CHECKING:
    from tenacity import RetryCallState

_DEFAULT_SECONDS = 300
_FIRST_PAUSE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 10
_MAX_REQUESTED_PAUSE_SECONDS = 900
_FEW_ATTEMPTS = 6
# Neither a clear answer from the server nor a mistake in the call is retried.
_FINAL_ANSWERS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)
_MISTAKES = (ValueError, TypeError, LookupError, NotImplementedError, ImportError, zipfile.BadZipFile)
# By name, as their libraries are optional.
_MISTAKE_NAMES = re.compile("Credential|ParamValidation|ProfileNotFound|OfflineMode|UnsupportedProtocol")
Result = TypeVar("Result")


class Failed(Exception):
    """A request failed, for a reason other than a missing or forbidden file."""


class Garbled(Exception):
    """A response had the wrong content. That is seldom transient, so it gets only a few attempts."""


def retried(attempt: Callable[[], Result], what: str, *, is_first: bool = False) -> Result:
    """Retries transient errors, and raises `Failed` on giving up. A missing or forbidden file raises at once.

    `is_first` says that the server has never answered, so a failure probably means a wrong address.
    """
    import tenacity

    limit = _retry_seconds()

    def should_stop(state: "RetryCallState") -> bool:
        error, elapsed = _failure(state), state.seconds_since_start or 0
        is_doubtful = isinstance(error, Garbled) or (is_first and _status(error) is None)
        return elapsed >= limit or (is_doubtful and (state.attempt_number >= _FEW_ATTEMPTS or elapsed > 10))

    def log_waiting(state: "RetryCallState") -> None:
        if state.attempt_number == _FEW_ATTEMPTS or state.upcoming_sleep > _MAX_PAUSE_SECONDS:
            message = f"fastimg: waiting for {what}: {_describe(_failure(state))}"
            logging.getLogger("fastimg").warning("%s", printable(message))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=_pause,
        stop=should_stop,
        before_sleep=log_waiting,
    )
    try:
        return retrying(attempt)
    except tenacity.RetryError as gave_up:
        last = gave_up.last_attempt
        raise Failed(
            f"{_describe(last.exception())}, after {last.attempt_number} attempts"
        ) from last.exception()
    except (Error, FileExistsError, MemoryError):
        raise
    except Exception as error:  # every backend has errors of its own
        if (status := _status(error)) in (401, 403):
            raise PermissionError(f"access was refused (HTTP {status})") from error
        if status in (404, 410):
            raise FileNotFoundError(f"it does not exist (HTTP {status})") from error
        if isinstance(_innermost(error), _FINAL_ANSWERS):
            raise
        raise Failed(_describe(error)) from error


def _retry_seconds() -> float:
    text = os.environ.get("FASTIMG_RETRY_SECONDS") or str(_DEFAULT_SECONDS)
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?|inf", text):
        raise UsageError(f"FASTIMG_RETRY_SECONDS must be a number of seconds, not {text!r}")
    return float(text)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, Error | Failed | MemoryError) or not isinstance(error, Exception):
        return False
    if (status := _status(error)) is not None and status >= 400:
        return (
            status in (408, 425, 429)
            or (status >= 500 and status != 501)
            or "RequestTimeout" in str(error.__cause__)
        )
    error = _innermost(error)
    return not (isinstance(error, _FINAL_ANSWERS + _MISTAKES) or _MISTAKE_NAMES.search(type(error).__name__))


def _pause(state: "RetryCallState") -> float:
    longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(state.attempt_number, 30), _MAX_PAUSE_SECONDS)
    # Not `random`'s own generator, which belongs to the training script.
    pause = longest * random.SystemRandom().uniform(0.5, 1)
    return max(pause, min(_requested_pause(_failure(state)), _MAX_REQUESTED_PAUSE_SECONDS))


def _requested_pause(error: BaseException | None) -> float:
    headers = next((headers for _, headers in _responses(error)), {})
    if text := headers.get("retry-after", "").strip():
        date = email.utils.parsedate_tz(text)
        return email.utils.mktime_tz(date) - time.time() if date else float(text) if text.isdecimal() else 0
    spent = re.search(r"r=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", ""))  # the Hub's way to say it
    return float(spent[1]) if spent else 0


def _failure(state: "RetryCallState") -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _innermost(error: BaseException) -> BaseException:
    """fsspec and the Hub's client report a server that is down as a missing file."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    # A KeyError behind it, as from the memory filesystem, does mean that the file is missing.
    return error if cause is None or isinstance(cause, LookupError) else cause


def _responses(error: BaseException | None) -> Iterator[tuple[int, Mapping[str, str]]]:
    """The status and headers behind an error of aiohttp, botocore or httpx, however it is wrapped."""
    while error is not None:
        response = getattr(error, "response", error)
        if isinstance(response, dict):
            described = response.get("ResponseMetadata", {})
            status, headers = described.get("HTTPStatusCode"), described.get("HTTPHeaders")
        else:
            status = getattr(response, "status_code", None) or getattr(response, "status", None)
            headers = getattr(response, "headers", None)
        if isinstance(status, int):
            yield status, headers or {}
        error = error.__cause__


def _status(error: BaseException | None) -> int | None:
    return next((status for status, _ in _responses(error)), None)


def _describe(error: BaseException | None) -> str:
    error, status = error and _innermost(error), _status(error)
    text = str(error).strip().partition("\n")[0] or type(error).__name__
    return text if status is None or str(status) in text else f"HTTP {status}: {text}"
