"""The file cache keeps to its budget, and whatever happens to it costs only speed."""

import errno
import json
import os
import resource
import shutil
import signal
import stat
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from faults import KILLED, forked
from helpers import assert_same, counted_images, encode, pillow, pixels
from PIL import Image

from fastimg import cli
from fastimg.cache import file_cache as module
from fastimg.cache.file_cache import FULL, UNWRITABLE, file_cache, files_folder
from fastimg.system import this_run

SHAPE = 150, 150, 3  # large enough to be mapped
FILES = [encode(pixels(number, SHAPE), "BMP") for number in range(40)]


pytestmark = pytest.mark.usefixtures("accelerated")


def epoch(numbers=range(20)):
    """Where the images came from, once they are seen to be right."""
    images, counts = counted_images(lambda: [pillow(FILES[number]) for number in numbers])
    for number, image in zip(numbers, images, strict=True):
        assert_same(image, pixels(number, SHAPE))
    return counts


def new_run():
    time.sleep(0.011)  # files' times tick more slowly than the clock
    module._caches.clear()
    this_run.started = time.time()
    time.sleep(0.011)


def segments():
    return sorted(Path(files_folder()).glob("*.segment"))


def used_bytes():
    return sum(path.stat().st_size for path in Path(files_folder()).iterdir())


def test_later_runs_share_entries_that_are_private_to_the_user():
    assert (epoch(), epoch()) == ({"added": 20}, {"hit": 20})
    new_run()
    assert epoch(range(10, 30)) == {"hit": 10, "added": 10}
    folder = Path(files_folder())
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    folder.chmod(0o777)
    new_run()
    assert epoch() == {UNWRITABLE: 20}


def test_a_full_cache_keeps_what_this_run_uses_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setenv("FASTIMG_CACHE_LIMIT", "1MB")
    first = epoch()
    assert 10 < (kept := first["added"]) < 15 and used_bytes() <= 1e6
    file_cache()._next_try = 0
    assert epoch() == {"hit": kept, FULL: 20 - kept}
    assert ["FASTIMG_CACHE_LIMIT" in record.message for record in caplog.records] == [True]


def test_what_no_run_has_used_lately_makes_room(monkeypatch):
    monkeypatch.setenv("FASTIMG_CACHE_LIMIT", "1MB")
    epoch(range(12))
    new_run()
    assert epoch(range(4)) == {"hit": 4}
    assert epoch(range(20, 26)) == {"added": 6}
    assert epoch([*range(4), *range(20, 26)]) == {"hit": 10} and used_bytes() <= 1e6


@pytest.mark.parametrize("count", [1, 8])
def test_files_that_are_written_anew_leave_no_pile_of_old_versions(tmp_path, count):
    paths = [tmp_path / f"{number}.bmp" for number in range(count)]
    for version in range(5):
        for number, path in enumerate(paths, version * count):
            path.write_bytes(FILES[number])
            assert_same(np.array(Image.open(path)), pixels(number, SHAPE))
        assert sum(path.stat().st_blocks * 512 for path in segments()) < 2 * count * len(FILES[0])
    for _ in range(2):
        counts = counted_images(lambda: [np.array(Image.open(path)) for path in paths])[1]
    assert counts == {"hit": count}


@pytest.mark.parametrize(
    ("memory", "free", "limit", "most"),
    [(2e6, 1e12, "", 1e6), (1e12, 5e6, "", 1e6), (1e6, 1.1e6, "9TB", 1e6)],
)
def test_the_budget_follows_the_memory_and_the_disk(monkeypatch, memory, free, limit, most):
    usage = shutil.disk_usage(".")
    written = lambda: sum(path.stat().st_blocks * 512 for path in Path(files_folder()).iterdir())  # noqa: E731
    monkeypatch.setattr(module, "memory_bytes", lambda: memory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free - written()))
    monkeypatch.setenv("FASTIMG_CACHE_LIMIT", limit)
    assert FULL in epoch() and 0.8 * most < used_bytes() <= most


def test_several_jobs_at_once_keep_to_one_budget(monkeypatch):
    monkeypatch.setenv("FASTIMG_CACHE_LIMIT", "2MB")

    def job(seed):
        orders = (np.random.default_rng([seed, thread]).permutation(40).tolist() for thread in range(4))
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(epoch, orders)) and 0

    with ThreadPoolExecutor() as launcher:
        assert list(launcher.map(lambda seed: forked(lambda: job(seed)), range(4))) == [0] * 4
    assert used_bytes() <= 2e6 and epoch(range(40))["hit"] > 3


@pytest.mark.parametrize("name", ["pwritev", "pwrite", "ftruncate"])
@pytest.mark.parametrize("fault", ["kill", "ENOSPC", "EROFS", "EIO"])
def test_a_write_that_fails_or_is_killed_halfway(monkeypatch, name, fault):
    def failing(real, calls):
        def call(descriptor, content, *place):
            calls.append(None)
            if len(calls) < 5:
                return real(descriptor, content, *place)
            if place:
                half = bytes(content[0] if name == "pwritev" else content)[:21]
                real(descriptor, [half] if name == "pwritev" else half, *place)
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(getattr(errno, fault), fault)

        return call

    def work():
        monkeypatch.setattr(os, name, failing(getattr(os, name), []))
        return epoch() and epoch() and 0

    assert forked(work) == (KILLED if fault == "kill" else 0)
    assert 0 < epoch()["hit"] < 20
    assert epoch() == {"hit": 20}


def test_a_real_limit_on_files_and_a_folder_that_cannot_be_made(monkeypatch, tmp_path, caplog):
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        return epoch()[UNWRITABLE]

    assert 10 < forked(work) < 20
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTIMG_CACHE", str(tmp_path / "file" / "cache"))
    assert epoch() == {UNWRITABLE: 20}
    assert "can't be written (Not a directory)" in caplog.text


def test_a_read_only_cache_is_still_read(monkeypatch):
    epoch(), new_run()
    real = os.open

    def opening(path, flags, *rest):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *rest)

    monkeypatch.setattr(os, "open", opening)
    assert epoch(range(39, -1, -1)) == {UNWRITABLE: 20, "hit": 20}


def overwrite(path, step):
    content = np.fromfile(path, np.uint8)
    content[::step] ^= 1
    path.write_bytes(content.tobytes())


@pytest.mark.parametrize(
    "damage",
    [
        lambda: [path.unlink() for path in segments()],
        lambda: shutil.rmtree(files_folder()),
        lambda: [os.truncate(path, path.stat().st_size // 2) for path in segments()],
        lambda: os.truncate(Path(files_folder(), module.INDEX), 30_011),
        lambda: overwrite(Path(files_folder(), module.INDEX), 13),
    ],
)
@pytest.mark.parametrize("is_running", [True, False])
def test_pruned_or_cut_off_files(damage, is_running):
    epoch(), epoch(), damage()
    if not is_running:
        new_run()
    assert "added" in epoch(range(30, -1, -1))
    assert epoch() == {"hit": 20}


def test_pixels_that_a_power_cut_has_spoilt_are_noticed_by_the_next_run():
    epoch()
    overwrite(segments()[0], 200_003)
    new_run()
    assert 5 < epoch()["added"] < 10
    assert epoch() == {"hit": 20}


def test_the_command_lists_and_prunes_it(monkeypatch):
    monkeypatch.setattr(module, "_SEGMENT_BYTES", 300_000)
    epoch()

    def listed(*options):
        return json.loads(CliRunner().invoke(cli.main, ["cache", "--json", *options]).stdout)

    (whole,) = listed()
    assert (whole["kind"], len(segments())) == ("files", 5) and whole["bytes"] > 20 * 150 * 150 * 3
    assert 0 < listed("--max-size", "700KB")[0]["bytes"] <= 700_000
    assert listed("--older-than", "0s") == os.listdir(files_folder()) == []
    assert epoch() == {"added": 20}


def test_memory_does_not_grow_with_the_entries():
    """So many also fill the index's first tables."""
    cache, keys = file_cache(), [np.random.default_rng(0).bytes(16 * 5000)]
    keys = [keys[0][start : start + 16] for start in range(0, len(keys[0]), 16)]
    cache.put(keys[0], [], memoryview(keys[0]))
    tracemalloc.start()
    try:
        assert all(cache.put(key, [], memoryview(key)) for key in keys)
        assert all(cache.view(cache.get(key)).tobytes() == key for key in keys)
        assert tracemalloc.get_traced_memory()[0] < 20_000
    finally:
        tracemalloc.stop()
