"""One interface to folders and archives: a `Container` holds files, which are its `Member`s."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fastimg.errors import SourceError
from fastimg.format.validate import is_text
from fastimg.network.filesystems import is_url
from fastimg.options import Options
from fastimg.sources.file_types import is_image_file
from fastimg.sources.files import CLUTTER, is_clutter, read_file, reading
from fastimg.sources.remote import Unreachable, map_in_threads
from fastimg.sources.rows import Unreadable
from fastimg.sources.text import ENCODING_ADVICE, nfc, text_of, unicode_respellings
from fastimg.system.units import format_bytes

_NEEDS_NORMALISING = re.compile(rf"\\|/([./]|({'|'.join(map(re.escape, CLUTTER))})/)", re.IGNORECASE)
Locator = int | str | tuple[int, ...]
"""An offset in a tar, the path of a loose file, or the numbers from a zip's directory."""


@dataclass(slots=True, eq=False, repr=False)
class Member:
    """A file in a folder or an archive. `name` is its path from the container's root."""

    name: str
    size: int
    container: "Container"
    place: Locator
    """Where the container finds it. Sorting by this gives the fastest order to read members in."""

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def full_name(self) -> str:
        return self.place if isinstance(self.place, str) else f"{self.container.path}: {self.name}"

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def path(self) -> str:
        """The full path, treating an archive as a folder."""
        return self.place if isinstance(self.place, str) else f"{self.container.path}/{self.name}"

    @property
    def folder_path(self) -> str:
        return self.path.rpartition("/")[0]


@dataclass(eq=False)
class Container(ABC):
    """A folder or an archive."""

    path: str
    max_member_bytes: int
    is_stream: bool = False
    """The container can't seek, as with a compressed tar."""
    warnings: list[str] = field(default_factory=list)
    encoding: str | None = None
    """The encoding of the file names that aren't UTF-8."""

    @abstractmethod
    def read(self, members: Iterable[Member]) -> Iterator[bytes | Unreadable]:
        """Yields each member's content. For a stream, the members must be sorted by `place`."""

    def decoded(self, name: str, by_default: str = "utf-8") -> str:
        """Decodes a name that isn't UTF-8, whose bytes are held as surrogates. Different bytes stay different."""
        if name.isascii() or is_text(name):
            return name
        text = name.encode(errors="surrogateescape").decode(self.encoding or by_default, "backslashreplace")
        if self.encoding is None and not any(ENCODING_ADVICE in warning for warning in self.warnings):
            self.warnings.append(
                f"{self.path} has file names that are not Unicode, and one was read as {text}. "
                f"If that is wrong, {ENCODING_ADVICE}"
            )
        return text

    def member_name(self, name: str, by_default: str = "utf-8") -> str | None:
        """An archive entry's normalised name, or None for clutter such as `__MACOSX`.

        A stated encoding is applied first, as in Shift JIS the byte of a backslash can be half of a
        character.
        """
        if self.encoding is not None:
            return _normalised_name(self.decoded(name))
        return (tidy := _normalised_name(name)) and self.decoded(tidy, by_default)

    def too_large(self, member: Member) -> Unreadable | None:
        if member.size <= self.max_member_bytes:
            return None
        return Unreadable(
            f"it has {format_bytes(member.size)}, over the limit of {format_bytes(self.max_member_bytes)}; "
            "max_member_bytes= (--max-member-bytes) raises the limit"
        )


KnownSplits = dict[Member | Container, str | None]
"""The splits that are known before looking at folders: from a dataset card, an archive's name or the caller."""


class LooseFiles(Container):
    """Files that are in no archive, local or remote."""

    def read(self, members: Iterable[Member]) -> Iterator[bytes | Unreadable]:
        members = list(members)
        is_remote = bool(members) and is_url(str(members[0].place))
        yield from map_in_threads(self._content, members) if is_remote else map(self._content, members)

    def _content(self, member: Member) -> bytes | Unreadable:
        try:
            return self.too_large(member) or read_file(str(member.place))
        except Unreachable:
            raise
        except SourceError as error:
            return Unreadable(str(error))


def _normalised_name(name: str) -> str | None:
    """A member's name with forward slashes and no dots for folders, or None for clutter.

    Nothing is ever written under this name, so `../x` and `/x` are merely odd ways to say `x`.
    """
    if not _NEEDS_NORMALISING.search(f"/{name}/"):
        return name
    pieces = [piece for piece in name.replace("\\", "/").split("/") if piece not in ("", ".", "..")]
    return "/".join(pieces) if pieces and not any(map(is_clutter, pieces)) else None


def unify_spellings(members: list[Member]) -> None:
    """Renames members so that each folder has one spelling. macOS decomposes accents, so there may be two."""
    accented = [member for member in members if not member.name.isascii()]
    if respelt := unicode_respellings(piece for member in accented for piece in member.name.split("/")):
        for member in accented:
            member.name = "/".join(respelt.get(piece, piece) for piece in member.name.split("/"))


def contents_of(members: Sequence[Member | None], limit: int) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each table or annotation file. None stands for an empty file."""
    if large := next((file for file in members if file and file.size > limit), None):
        raise SourceError(
            f"{large.full_name} has {format_bytes(large.size)}, over the limit of {format_bytes(limit)}; "
            "max_metadata_bytes= (--max-metadata-bytes) raises the limit"
        )
    contents = read_together(filter(None, members))
    for member in members:
        if isinstance(content := contents[member] if member else b"", Unreadable):
            raise SourceError(f"can't read {member and member.full_name}: {content.cause}")
        yield member.full_name if member else "", content


def lines_of(member: Member, options: Options) -> list[str]:
    ((origin, content),) = contents_of([member], options.max_metadata_bytes)
    with reading(origin, "a list of names"):
        text = nfc(text_of(content, origin, options.encoding))
    return list(filter(None, map(str.strip, text.splitlines())))


def read_together(members: Iterable[Member]) -> dict[Member, bytes | Unreadable]:
    """Reads the members in one pass over each container."""
    groups: dict[Container, list[Member]] = {}
    for member in dict.fromkeys(members):
        groups.setdefault(member.container, []).append(member)
    contents: dict[Member, bytes | Unreadable] = {}
    for container, group in groups.items():
        if container.is_stream:
            group.sort(key=lambda member: member.place)
        contents.update(zip(group, container.read(group), strict=True))
    return contents


def members_in(cells: Iterable[Member | list[Member] | None]) -> Iterator[Member]:
    return (member for cell in cells for member in (cell if isinstance(cell, list) else [cell]) if member)


def is_image(member: Member) -> bool:
    return is_image_file(member.name)
