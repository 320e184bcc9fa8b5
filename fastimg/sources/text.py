"""Decodes text files, and normalises names that have two spellings in Unicode."""

import unicodedata
from collections.abc import Collection, Iterable

from fastimg.errors import SourceError

# Lower is preferred. Text in a later encoding hardly ever decodes in an earlier one without errors or NULs.
_ENCODINGS = {"utf_8": 0, "utf_16": 1, "cp1252": 2, "utf_16_le": 3, "utf_16_be": 3}
ENCODING_ADVICE = "name the right one with encoding= (--encoding)"


class NotText(SourceError):
    """A file can't be decoded as text."""


def encoding_of(content: bytes, origin: str) -> str:
    from charset_normalizer import from_bytes

    # Labels and captions needn't look like prose, so the threshold rules out no encoding for giving odd text.
    readings = from_bytes(content, threshold=1e9, cp_isolation=list(_ENCODINGS), preemptive_behaviour=False)
    best = min(
        readings, key=lambda reading: ("\0" in str(reading), _ENCODINGS[reading.encoding]), default=None
    )
    if best is None:
        raise NotText(f"{origin} is not text in UTF-8, UTF-16 or Windows-1252; {ENCODING_ADVICE}")
    return best.encoding


def text_of(content: bytes, origin: str, encoding: str | None) -> str:
    # Guessing the encoding is slow, and there may be a file for each image.
    is_plain = content.isascii() and b"\0" not in content
    encoding = encoding or ("ascii" if is_plain else encoding_of(content, origin))
    return content.decode(encoding).lstrip("\ufeff")


def common_prefix(texts: Collection[str]) -> str:
    """As `os.path.commonprefix`, which is deprecated."""
    first, last = min(texts, default=""), max(texts, default="")
    return first[: next((at for at, letter in enumerate(first) if letter != last[at]), len(first))]


def escape_surrogates(text: str) -> str:
    """JSON and file names can hold lone surrogates, which Arrow and a store's manifest refuse."""
    return text.encode(errors="backslashreplace").decode()


def nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def unicode_respellings(names: Iterable[str]) -> dict[str, str]:
    """Maps to its composed form each name that occurs in two Unicode spellings. Others are left out."""
    spellings: dict[str, set[str]] = {}
    for name in set(names):
        if not name.isascii():
            spellings.setdefault(nfc(name), set()).add(name)
    return {
        name: form
        for form, variants in spellings.items()
        if len(variants) > 1
        for name in variants
        if name != form
    }
