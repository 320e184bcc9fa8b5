"""A disk that is too small, and a store that is far larger than its source."""

import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import encode, pack

import fastimg
from fastimg.conversion import disk_space, sizes
from fastimg.sources.python.image_list import ImageList

ROW = 100 * 100 * 3
PHOTO, THUMBNAIL = (encode(np.zeros((side, side, 3), np.uint8), "JPEG") for side in (100, 2))


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch):
    monkeypatch.setattr(disk_space, "_CHECK_BYTES", ROW // 4)
    monkeypatch.setattr(disk_space, "_SAMPLE_BYTES", 2 * ROW)
    monkeypatch.setattr(sizes, "_LARGE_BYTES", 30 * ROW)


@pytest.fixture
def disk(tmp_path, own_cache, monkeypatch):
    """Has room for 50 photos, and notes the most that was on it."""
    disk = SimpleNamespace(size=50 * ROW, peak=0, store=tmp_path / "disk" / "store")

    def usage(_=None):
        used = 0
        for folder, _, names in (*os.walk(disk.store.parent), *os.walk(own_cache)):
            for name in names:
                with suppress(FileNotFoundError):
                    used += os.path.getsize(os.path.join(folder, name))
        disk.peak = max(disk.peak, used)
        return SimpleNamespace(free=disk.size - used)

    class Unbuffered:
        def __init__(self, path, mode, **_):
            self.file = open(path, mode, buffering=0)  # noqa: SIM115

        def __enter__(self):
            return self.file

        def __exit__(self, *_):
            usage()
            self.file.close()

    monkeypatch.setattr("fastimg.format.folder.open", Unbuffered, raising=False)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    return disk


def photos(tmp_path, count):
    return pack(tmp_path / "data", {f"a/{number}.jpg": PHOTO for number in range(count)}, "folder")


@pytest.mark.parametrize("how", ["convert", "load", "processes"])
def test_a_refusal_needs_only_a_few_rows_of_the_first_part(tmp_path, disk, how):
    source = photos(tmp_path, 200)
    with (
        ProcessPoolExecutor(1, get_context("fork")) as pool,
        pytest.raises(
            fastimg.StoreError, match=r'about 5\.7 MiB.*room for 1\.4 MiB.*fit with pixels="original"'
        ),
    ):
        if how == "load":
            fastimg.load(source)
        else:
            fastimg.convert(source, disk.store, executor=pool if how == "processes" else None)
    assert disk.peak < 10 * ROW


def test_many_workers_write_no_more_before_a_refusal(tmp_path, disk, monkeypatch):
    monkeypatch.setattr("fastimg.sources.trees.parts.PART_ROWS", 20)
    # If the first part's thread starts late, the others' writes are refused before there is an estimate.
    with pytest.raises(fastimg.StoreError, match=r"would take (about|more than) .* room for"):
        fastimg.convert(photos(tmp_path, 200), disk.store, workers=8)
    assert disk.peak < 30 * ROW


@pytest.mark.parametrize("is_sized", [False, True])
def test_what_the_start_does_not_show_stops_before_the_disk_is_full(disk, monkeypatch, is_sized):
    monkeypatch.setattr("fastimg.sources.python.reader.PART_ROWS", 20)
    rows = [{"image": file} for file in [THUMBNAIL] * 20 * is_sized + [PHOTO] * 100]
    with pytest.raises(fastimg.StoreError, match=r"store would take more than .* room for 1\.4 MiB"):
        fastimg.convert(rows if is_sized else iter(rows), disk.store, workers=1)
    assert 10 * ROW < disk.peak < disk.size
    assert not os.listdir(disk.store.parent)


def test_rows_that_packing_would_widen_are_counted(disk):
    grey = encode(np.zeros((100, 100), np.uint8), "JPEG")
    with pytest.raises(fastimg.StoreError, match=r"would take about 1\.7 MiB"):
        fastimg.convert({"image": [grey] * 59 + [PHOTO]}, disk.store)


def test_a_few_large_rows_at_the_start_cause_no_refusal(disk):
    assert fastimg.convert({"image": [PHOTO] * 3 + [THUMBNAIL] * 200}, disk.store).rows == 203


def test_a_store_of_many_times_its_source_says_so_once(tmp_path, capsys):
    source, said = photos(tmp_path, 40), "times as much as its image files"
    paths = sorted(map(str, source.rglob("*.jpg")))
    for run in (
        lambda: fastimg.convert(source, tmp_path / "out"),
        lambda: fastimg.load(source),
        lambda: fastimg.load(ImageList(str(source), paths)),
    ):
        run()
        before, after = capsys.readouterr().err.split(said)
        assert "about 1.1 MiB" in before and "Decoding" not in before
        assert "resize=" in after and "pixels=" in after
    fastimg.load({"image": PHOTO} for _ in range(40))
    assert capsys.readouterr().err.count(said) == 1
    for options in ({"resize": 100}, {"pixels": "raw"}, {"limit": 20}, {"progress": False}):
        fastimg.convert(source, tmp_path / "out", overwrite=True, **options)
        assert said not in capsys.readouterr().err, options
    fastimg.load(source, pixels="raw", exif=False)
    fastimg.load({"image": [encode(np.zeros((100, 100, 3), np.uint8), "BMP")] * 40})
    assert said not in capsys.readouterr().err
