"""A file in a folder or an archive."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fastimg.errors import SourceError
from fastimg.sources.files import is_clutter, read_file
from fastimg.sources.rows import Unreadable
from fastimg.units import format_bytes


@dataclass(slots=True, eq=False)
class Member:
    name: str
    size: int
    container: "Container"
    place: int | str | tuple[int, ...]
    """Where its container finds it. Places sort in the order in which they are best read."""

    @property
    def full_name(self) -> str:
        return self.place if isinstance(self.place, str) else f"{self.container.path}: {self.name}"

    def read(self) -> bytes:
        (content,) = self.container.read([self])
        if isinstance(content, Unreadable):
            raise SourceError(f"can't read {self.full_name}: {content.cause}")
        return content


@dataclass(eq=False)
class Container(ABC):
    path: str
    most_member_bytes: int
    is_stream: bool = False
    """It can only be read from its start."""
    warnings: list[str] = field(default_factory=list)

    @abstractmethod
    def read(self, members: Iterable[Member]) -> Iterator[bytes | Unreadable]:
        """The content of each. A stream needs them in the order of their places."""

    def too_large(self, member: Member) -> Unreadable | None:
        if member.size <= self.most_member_bytes:
            return None
        return Unreadable(
            f"it has {format_bytes(member.size)}, over the limit of {format_bytes(self.most_member_bytes)}; "
            "max_member_bytes= (--max-member-bytes) raises the limit"
        )


class LooseFiles(Container):
    def read(self, members: Iterable[Member]) -> Iterator[bytes | Unreadable]:
        for member in members:
            try:
                content = self.too_large(member) or read_file(str(member.place))
            except SourceError as error:
                content = Unreadable(str(error))
            yield content


def tidy_name(name: str) -> str | None:
    """A member's name with forward slashes and no dots for folders, or None for clutter.

    Nothing is ever written under this name, so `../x` and `/x` are merely odd ways to say `x`.
    """
    pieces = [piece for piece in name.replace("\\", "/").split("/") if piece not in ("", ".", "..")]
    return "/".join(pieces) if pieces and not any(map(is_clutter, pieces)) else None


def members_in(cells: Iterable[Member | list[Member] | None]) -> Iterator[Member]:
    return (member for cell in cells for member in (cell if isinstance(cell, list) else [cell]) if member)
