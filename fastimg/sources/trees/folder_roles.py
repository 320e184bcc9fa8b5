"""Infers from folder names which folders are splits, which are classes, and which only wrap the rest."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from fastimg.sources.splits import SPLIT_WORDS, split_in_name

IMAGE_FOLDERS = frozenset({"images", "image", "imgs", "img", "jpegimages"})
_MASK_FOLDERS = frozenset({"masks", "mask", "annotations", "labels", "segmentationclass", "trimaps"})
_NON_CLASS_FOLDERS = IMAGE_FOLDERS | {"data", "unknown", "unlabeled", "unlabelled"}
_FILLERS = _NON_CLASS_FOLDERS | {"set", "dataset", "split", "stg", "stage", "public", "private", "jpg", "png"}

FolderKey = tuple[str | None, str]
"""The split that a folder's archive or dataset card gives, and the folder's path."""


@dataclass
class FolderRole:
    """The split and class of the images in one folder."""

    split: str | None
    below: tuple[str, ...]
    """The path components that are not yet explained as a split or a wrapper. In the end, the first is the class."""
    left_out: bool = False
    """The images lie outside the split or class folders, and get no rows."""
    image_count: int = field(default=0, compare=False)

    @property
    def label(self) -> str | None:
        return self.below[0] if self.below else None


def infer_roles(images_in: Counter[FolderKey]) -> dict[FolderKey, FolderRole]:
    """Gives each folder a split and a class, from the folders' names and the number of images in each."""
    roles = {
        (split, path): FolderRole(split, tuple(filter(None, path.split("/"))), image_count=count)
        for (split, path), count in images_in.items()
    }
    for group in _by_split(roles):
        _find_splits(group)
    groups = _by_split(roles)
    while True:
        for group in groups:
            _skip_while(group, lambda name, group=group: _is_no_class(name, group[0].split))
        tops = {role.label for group in groups for role in group if not role.left_out} - {None}
        if len(tops) != 1:
            break
        for group in filter(_has_folders, groups):  # one folder around everything is a wrapper, not a class
            _skip_shared(group)
    for group in filter(_has_folders, groups):
        _exclude_loose_images(group)
    return roles


def _by_split(roles: dict[FolderKey, FolderRole]) -> list[list[FolderRole]]:
    groups: dict[str | None, list[FolderRole]] = {}
    for role in roles.values():
        if not role.left_out:
            groups.setdefault(role.split, []).append(role)
    return list(groups.values())


def _has_folders(group: list[FolderRole]) -> bool:
    return any(role.below for role in group if not role.left_out)


def _is_no_class(name: str, split: str | None) -> bool:
    return name.lower() in _NON_CLASS_FOLDERS or (split is not None and name.lower() == split.lower())


def _shared_top(group: list[FolderRole]) -> str | None:
    """The one folder that holds all the images, bar a few strays such as a README's picture."""
    kept = [role for role in group if not role.left_out]
    tops = {role.label for role in kept} - {None}
    loose = sum(role.image_count for role in kept if not role.below)
    total = sum(role.image_count for role in kept)
    return tops.pop() if len(tops) == 1 and loose * 10 < total else None


def _skip_shared(group: list[FolderRole]) -> None:
    """Strips the top folder that the group shares, and leaves out the few images outside it."""
    if _shared_top(group) is None:
        for role in group:  # loose images and one subfolder: just images, with no classes
            role.below = ()
        return
    for role in group:
        role.left_out, role.below = role.left_out or not role.below, role.below[1:]


def _skip_while(group: list[FolderRole], wanted: Callable[..., bool]) -> None:
    while (top := _shared_top(group)) is not None and wanted(top):
        _skip_shared(group)


def _find_splits(group: list[FolderRole]) -> None:
    """Looks below any wrappers for split folders, and changes nothing if there are none."""
    trial = [FolderRole(role.split, role.below, image_count=role.image_count) for role in group]
    _skip_while(trial, lambda name: name.lower() not in SPLIT_WORDS)
    names = _split_names([role for role in trial if role.below])
    for role, skipped in zip(group, trial, strict=True) if names else ():
        if not skipped.below:
            role.left_out = True
        else:
            role.below = skipped.below[1:]
            # A dataset card's name for the split outranks its folder's.
            role.split = role.split if role.split and len(names) == 1 else names[skipped.below[0]]
    for folder, split in names.items():
        if folder.lower() not in SPLIT_WORDS:  # a wrapper is often named like its split: seg_train/seg_train
            _skip_while([role for role in group if role.split == split], folder.__eq__)


def _split_names(group: list[FolderRole]) -> dict[str, str]:
    """Maps each top folder to a split's name. Empty if the folders are classes, even if one is called `train`."""
    subfolders: dict[str, set[str]] = {}
    for role in group:
        subfolders.setdefault(role.below[0], set()).update(role.below[1:2])
    exact = [name for name in subfolders if name.lower() in SPLIT_WORDS]
    has_classes = any(len(subfolders[name]) > 1 for name in exact) and len(subfolders) <= 4
    are_many_exact = len(exact) > 1 and len(subfolders) <= 2 * len(exact) + 1
    if len(exact) == len(subfolders) or are_many_exact or has_classes:
        return {name: name.lower() if name in exact else name for name in subfolders}
    stated = {name: split_in_name(name) for name in subfolders}
    splits = [split for split in stated.values() if split]
    max_folders = len(splits) + differ_only_in_split([name for name, split in stated.items() if split])
    if len(splits) == len(set(splits)) > 1 and len(subfolders) <= max_folders:  # train2017, seg_test
        return {name: split or name for name, split in stated.items()}
    return {}


def differ_only_in_split(names: list[str]) -> bool:
    """Whether names differ only in their split: `seg_train` and `seg_test`, but not `train` and `test tube`."""
    rests = {frozenset(re.findall("[a-z]{3,}", name.lower())) - {*SPLIT_WORDS, *_FILLERS} for name in names}
    return len(rests) == 1


def _exclude_loose_images(group: list[FolderRole]) -> None:
    """Images beside class folders have no class. `ImageFolder` leaves them out, and so does this."""
    loose = sum(role.image_count for role in group if not role.below and not role.left_out)
    mostly_loose = 2 * loose > sum(role.image_count for role in group)
    for role in group:
        if mostly_loose:
            role.below = ()
        elif not role.below:
            role.left_out = True
