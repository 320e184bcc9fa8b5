"""Resolves the image names in a table or an annotation file to the files of a tree.

A name may be a full path, only its end, another machine's path, or lack its extension. All names of one list
are resolved by the same rule.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fastimg.errors import SourceError
from fastimg.sources.file_types import is_image_file, stem_of, without_extension
from fastimg.sources.splits import split_in_name, split_of
from fastimg.sources.text import nfc
from fastimg.sources.trees.containers import Container, Member
from fastimg.system.units import listing, some

_WHOLE_PATH = 0
_LEADING = re.compile(r"^(\.\./|/)+")
_Candidates = dict[str, list[Member]]
"""The images that each name may mean."""


@dataclass(frozen=True)
class ListLocation:
    """Where a list is stored. Its names are first tried relative to that folder."""

    origin: str
    name: str = ""
    container: Container | None = None

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]


def missing_images_warning(origin: str, names: Sequence[object]) -> str:
    return f"{origin}: left out {some(names, 'row', 'with no image')}"


def _normal(name: str) -> str:
    return nfc(posixpath.normpath(name.strip().replace("\\", "/")))


class NameResolver:
    def __init__(self, images: list[Member], masks: Iterable[Member | None], root: str) -> None:
        """A name that fits an image and its mask means the image. `root` is the source's own path."""
        self._images, self._masks, self._root = images, set(masks), root
        self._indexes: dict[tuple[int, bool], _Candidates] = {}

    def among(self, images: list[Member]) -> "NameResolver":
        """A resolver for a subset of the images."""
        return self if len(images) == len(self._images) else NameResolver(images, self._masks, self._root)

    def can_resolve(self, name: str, location: ListLocation) -> bool:
        name = _normal(name)
        return bool(self._fitting(name, location.folder) or next(self._without_prefix(name), None))

    def find(self, names: Iterable[str], location: ListLocation) -> dict[str, Member]:
        """The image for each name. Names with no image are left out, and ambiguous ones are refused."""
        normal = {name: _normal(name) for name in dict.fromkeys(names)}
        fits = {name: self._fitting(name, location.folder) for name in normal.values()}
        fits |= self._with_prefix_dropped(fits)
        fits = self._narrowed({name: members for name, members in fits.items() if members}, location)
        member_of = self._require_unambiguous(fits, location)
        return {name: member_of[normalised] for name, normalised in normal.items() if normalised in member_of}

    @cached_property
    def _exact(self) -> _Candidates:
        exact: _Candidates = {}
        for member in self._images:
            exact.setdefault(_normal(member.name), []).append(member)
        return exact

    def _ending_in(self, name: str, depth: int) -> list[Member]:
        """The images whose last `depth` path pieces are `name`, ignoring case. `name` may lack the extension."""
        has_extension = is_image_file(name)
        if (index := self._indexes.get((depth, has_extension))) is None:
            index = self._indexes[depth, has_extension] = {}
            for path, members in self._exact.items():
                end = "/".join(path.lower().split("/")[-depth:])
                index.setdefault(end if has_extension else without_extension(end), []).extend(members)
        return index.get(name.lower(), [])

    @cached_property
    def _deepest(self) -> int:
        return max((path.count("/") + 1 for path in self._exact), default=0)

    def _fitting(self, name: str, folder: str) -> list[Member]:
        """The images that a name matches: relative to `folder`, from the root, or else as the end of a path."""
        beside = posixpath.normpath(posixpath.join(folder, name)) if folder else name
        if exact := self._exact.get(beside) or self._exact.get(name):
            return exact
        depth = (name := _LEADING.sub("", name)).count("/") + 1
        return self._ending_in(name, depth) if depth <= self._deepest else []

    def _without_prefix(self, name: str) -> Iterator[tuple[str, list[Member]]]:
        """Each prefix whose removal leaves an image's whole path, with the images at that path."""
        pieces = name.split("/")
        for cut in range(max(1, len(pieces) - self._deepest), len(pieces)):
            rest = "/".join(pieces[cut:])
            if members := self._exact.get(rest) or self._ending_in(rest, _WHOLE_PATH):
                yield "/".join(pieces[:cut]), members
        # Where all images are in one folder, the list may know it by another name, such as a labelling tool's.
        if len(pieces) > 1 and len(self._folders) == 1:
            splits = {split_in_name(posixpath.basename(folder)) for folder in (*self._folders, pieces[-2])}
            if len(splits - {None}) < 2 and (members := self._ending_in(pieces[-1], 1)):
                yield posixpath.dirname(name), members

    @cached_property
    def _folders(self) -> set[str]:
        return {member.folder for member in self._images}

    def _with_prefix_dropped(self, fits: _Candidates) -> _Candidates:
        """Resolves the names with extra leading folders, as in a list that was written on another machine."""
        cut = {
            name: stripped
            for name, members in fits.items()
            if not members and (stripped := next(self._without_prefix(name), None))
        }
        last_folders = {prefix: posixpath.basename(prefix) for prefix, _ in cut.values()}
        root = posixpath.basename(self._root.replace("\\", "/").rstrip("/"))
        dropped = {prefix for prefix, last in last_folders.items() if last in (root, root.partition(".")[0])}
        if not dropped and not any(fits.values()):
            split = split_in_name(root)
            splits = {prefix: split_in_name(last) for prefix, last in last_folders.items()}
            dropped = {prefix for prefix, other in splits.items() if not split or other in (None, split)}
        return {name: members for name, (prefix, members) in cut.items() if prefix in dropped}

    def _narrowed(self, fits: _Candidates, location: ListLocation) -> _Candidates:
        """Where names fit several images, prefers photos to masks, then the list's folder, archive and split."""

        def only(test: Callable[[str, Member], bool]) -> _Candidates:
            kept = {
                name: [member for member in members if test(name, member)] for name, members in fits.items()
            }
            return {name: members for name, members in kept.items() if members}

        def is_ambiguous() -> bool:
            return any(len(members) > 1 for members in fits.values())

        if self._masks:
            fits |= only(lambda _, member: member not in self._masks)
        if location.folder and (
            inside := only(lambda _, member: member.name.startswith(f"{location.folder}/"))
        ):
            # A bare name that is missing here must not reach another folder's image.
            fits = {name: members for name, members in fits.items() if "/" in name} | inside
        if is_ambiguous():
            fits = only(lambda _, member: member.container is location.container) or fits
        if is_ambiguous() and (split := split_in_name(stem_of(location.origin))):
            fits = only(lambda _, member: split == _split_of(member)) or fits
        if is_ambiguous():
            shared = set.intersection(*({_above(name, member) for member in fits[name]} for name in fits))
            fits = only(lambda name, member: _above(name, member) in shared) if len(shared) == 1 else fits
        return fits

    def _require_unambiguous(self, fits: _Candidates, location: ListLocation) -> dict[str, Member]:
        """Refuses a name that still fits several images, and an image that several names fit only loosely."""
        names: dict[Member, list[str]] = {}
        for name, members in fits.items():
            if len(members) > 1:
                raise SourceError(
                    f"{location.origin}: the name {name!r} fits several images: {listing(members, 4)}. "
                    "Give more of its path in the list, or convert one folder at a time, with its list as "
                    "metadata= (--metadata)."
                )
            names.setdefault(members[0], []).append(name)
        for member, aliases in names.items():
            if len(aliases) > 1:
                path = _normal(member.name)
                exact = [name for name in aliases if path in (name, posixpath.join(location.folder, name))]
                if not exact:
                    raise SourceError(
                        f"{location.origin}: the names {listing(aliases, 4)} would all be the image {member.name!r}. "
                        "Convert the folder that the list's paths start from, or keep only this folder's rows."
                    )
                aliases[:] = exact
        return {name: member for member, aliases in names.items() for name in aliases}


def _split_of(member: Member) -> str | None:
    return split_of(member.name) or split_in_name(stem_of(member.container.path))


def _above(name: str, member: Member) -> tuple[Container, str]:
    """The folder from which `name` leads to the member."""
    return member.container, "/".join(member.name.split("/")[: -name.count("/") - 1])
