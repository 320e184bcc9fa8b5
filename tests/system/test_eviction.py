"""The eviction rule that all the caches share."""

import os

import pytest

from fastimg.system.eviction import CacheItem, evict, files_in

ITEMS = [CacheItem(name, 10, "abcd".index(name)) for name in "cadb"]


def evicted(**options):
    return "".join(item.path for item in evict(ITEMS, **{"remove": lambda _: True, **options}))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ""),
        ({"max_bytes": 40}, ""),
        ({"max_bytes": 29}, "ab"),
        ({"max_bytes": 30, "last_used_by": 2}, "abc"),
        ({"max_bytes": 20, "is_in_use": lambda item: item.path == "a"}, "bc"),
        ({"max_bytes": 0, "remove": lambda item: item.path != "b"}, "acd"),
    ],
)
def test_the_least_recently_used_go_first(options, expected):
    assert evicted(**options) == expected


def test_an_item_goes_as_soon_as_its_last_user_has_gone():
    gone = []
    order = evicted(
        max_bytes=10,
        is_in_use=lambda item: item.path == "a" and "c" not in gone,
        remove=lambda item: gone.append(item.path) is None,
    )
    assert order == "bca"


def test_files_are_evicted_by_their_modification_time(tmp_path):
    (tmp_path / "folder").mkdir()
    for time, name in enumerate("cab"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (time, time))
    files = files_in(str(tmp_path))
    (tmp_path / "c").unlink()  # by another process, which frees the room just as well
    assert len(evict(files, 10)) == 2 and sorted(os.listdir(tmp_path)) == ["b", "folder"]
    assert files_in(str(tmp_path / "missing")) == []
