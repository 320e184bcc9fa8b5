import datetime
import errno
import json
import os
import stat
import threading

import numpy as np
import pyarrow as pa
import pytest
from helpers import (
    assert_rows,
    assert_same,
    cli,
    convert,
    encode,
    hf_table,
    numbered_parquet,
    pixels,
    python,
    tree,
    varied,
    write_parquet,
)

import fastimg
from fastimg.format import publish


def test_every_kind_of_column_survives(tmp_path, converted, any_shards):
    columns = {
        "text": ["a", None, "é" * 3000],
        "tokens": [[1, 2], [], None],
        "objects": [{"box": [[1.5, 2.0]], "id": [7]}, {"box": [], "id": []}, None],
        "when": [datetime.datetime(2020, 1, day) for day in (1, 2, 3)],
        "maybe": [1, None, -100],
        "big": pa.array([2**64 - 1, 0, 1], pa.uint64()),
        "flag": [True, False, True],
        "half": np.array([0.5, 1, 2], np.float16),
        "blob": [b"\0", b"", b"xyz"],
        "audio": [{"bytes": b"RIFF....WAVE", "path": "a.wav"}] * 3,
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "nothing": [None] * 3,
    }
    table = hf_table([encode(pixels(row)) for row in range(3)], **columns)
    store = converted(write_parquet(tmp_path / "a.parquet", table, row_group_size=2))
    assert store.columns == table.column_names
    for name in columns:
        assert [row[name] for row in store] == table[name].to_pylist()


@pytest.mark.parametrize("row_group_size", [7, 100_000])
def test_the_store_is_the_same_for_any_number_of_workers(tmp_path, row_group_size):
    files = [encode(pixels(row)) for row in range(50)]
    table = hf_table(files * 200, name=[str(row) for row in range(10_000)])
    source = write_parquet(tmp_path / "a.parquet", table, row_group_size=row_group_size)
    for workers in (1, 5):
        convert(source, tmp_path / str(workers), workers=workers, keep_encoded=True)
    assert tree(tmp_path / "1") == tree(tmp_path / "5")
    store = fastimg.open(tmp_path / "5")
    assert_same(store["image"], np.stack([pixels(row) for row in range(50)] * 200))
    assert store["name"][:] == table["name"].to_pylist()


def test_originals_are_kept_byte_for_byte(tmp_path, converted, any_shards):
    files = [encode(varied(row), "JPEG" if row % 2 else "PNG") for row in range(30)]
    source = write_parquet(tmp_path / "a.parquet", hf_table(files))
    store = converted(source, keep_encoded=True)
    assert [store.encoded(row) for row in range(30)] == files
    assert store.select([5, 9]).encoded(-1, column="image") == files[9]
    with pytest.raises(fastimg.Error, match="keep_encoded"):
        converted(source).encoded(0)


@pytest.mark.parametrize("make", [pixels, varied])
def test_shuffle_keeps_each_row_together(tmp_path, converted, any_shards, make):
    files = [encode(make(row)) for row in range(60)]
    frames = [files[row : row + row % 3] for row in range(60)]
    table = hf_table(files, row=range(60), name=list(map(str, range(60))), frames=frames)
    store = converted(write_parquet(tmp_path / "a.parquet", table), shuffle=0, keep_encoded=True)
    order = list(store["row"])
    assert sorted(order) == list(range(60)) != order
    assert_rows(store, order, make)
    assert store["name"][:] == list(map(str, order))
    assert [store.encoded(place, "frames") for place in range(60)] == [frames[row] for row in order]


def test_empty_split_and_chosen_columns(tmp_path, converted):
    source = {
        "train": numbered_parquet(tmp_path / "a.parquet"),
        "test": numbered_parquet(tmp_path / "b.parquet", 0),
    }
    empty = fastimg.open(converted(source).path, "test")
    assert (len(empty), empty.columns, list(empty)) == (0, ["image", "label"], [])
    assert converted(source, columns=["label"]).columns == ["label"]
    with pytest.raises(KeyError, match="no column 'lable'"):
        converted(source, columns=["lable"])
    with pytest.raises(fastimg.Error, match="'train', 'test'"):
        fastimg.open(empty.path)


@pytest.mark.parametrize(
    "broken", [b"", None, b"junk", encode(pixels(1))[:60], encode(pixels(1, (64, 64, 3)), "JPEG")[:900]]
)
def test_a_broken_image_names_its_row_or_is_skipped_whole(tmp_path, converted, broken):
    files = [broken if row == 13 else encode(pixels(row)) for row in range(20)]
    source = write_parquet(tmp_path / "in" / "a.parquet", hf_table(files), row_group_size=5)
    before = tree(tmp_path)
    with pytest.raises(fastimg.SourceError, match=r"a\.parquet, row 13, column 'image'.*on_error"):
        convert(source, tmp_path / "out")
    assert tree(tmp_path) == before
    assert os.listdir(tmp_path) == ["in"]
    with pytest.warns(fastimg.DataWarning, match="skipped 1 row"):
        store = converted(source, on_error="skip")
    assert_rows(store, [row for row in range(20) if row != 13])
    assert "row 13" in str(converted.report)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\x01\x02\x03 something", "no format"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>404", "HTML"),
        (b"PAR1 and no more", "cut-off download"),
    ],
)
def test_a_file_that_is_no_dataset(tmp_path, content, message):
    (tmp_path / "a.parquet").write_bytes(content)
    for source in (tmp_path / "a.parquet", tmp_path):
        with pytest.raises(fastimg.SourceError, match=rf"a\.parquet.*{message}"):
            convert(source, tmp_path / "out")


@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwrite_replaces_only_a_store_and_only_when_done(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(publish, "_exchange", lambda *_: False)
    first, second = (
        numbered_parquet(tmp_path / "a.parquet"),
        numbered_parquet(tmp_path / "b.parquet", 5, first=20),
    )
    broken, out = write_parquet(tmp_path / "c.parquet", hf_table([b"x"])), tmp_path / "out" / "store"
    convert(first, out)
    with pytest.raises(fastimg.Error, match=r"already exists.*overwrite"):
        convert(second, out)
    with pytest.raises(fastimg.SourceError):
        convert(broken, out, overwrite=True)
    with pytest.raises(fastimg.Error, match="inside the destination"):
        convert(numbered_parquet(out / "inner.parquet"), out, overwrite=True)
    assert_rows(fastimg.open(out), range(20))
    convert(second, out, overwrite=True)
    assert_rows(fastimg.open(out), range(20, 25))
    assert os.listdir(out.parent) == ["store"]
    before = tree(tmp_path)
    for other in (second, out.parent):
        with pytest.raises(fastimg.Error, match="not a fastimg store"):
            convert(first, other, overwrite=True)
    assert tree(tmp_path) == before


def test_a_second_writer_is_refused(tmp_path):
    with publish.Build(str(tmp_path / "out")).locked(wait=False):
        done = cli("convert", numbered_parquet(tmp_path / "a.parquet"), tmp_path / "out")
    assert "another process is writing" in done.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"mode": "CMYK"},
        {"on_error": "ignore"},
        {"resise": 3},
        {"split": False},
        {"columns": []},
    ],
)
def test_bad_options(tmp_path, options):
    with pytest.raises(fastimg.UsageError, match=next(iter(options))):
        convert(numbered_parquet(tmp_path / "a.parquet"), tmp_path / "out", **options)


def test_too_large_for_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 100}))
    with pytest.raises(fastimg.Error, match=r"would take about .*resize"):
        convert(numbered_parquet(tmp_path / "a.parquet"), tmp_path / "out")
    assert os.listdir(tmp_path) == ["a.parquet"]


def test_conversion_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    fastimg.convert(numbered_parquet(tmp_path / "a.parquet"), tmp_path / "out")
    assert set(threading.enumerate()) <= before


def test_command_line(tmp_path):
    source, out = numbered_parquet(tmp_path / "a.parquet"), tmp_path / "out"
    done = cli("convert", source, out, "--keep-encoded")
    assert "Decoding" in done.stderr
    assert all(part in done.stdout for part in ("20 (train 20)", "before", "stored", "time"))
    assert "image uint8 6×5, originals kept" in cli("info", out).stdout
    assert json.loads(cli("info", out, "--json").stdout)["splits"]["train"]["columns"]["image"]["shape"] == [
        6,
        5,
    ]
    mistakes = {
        "does not exist": ("convert", "nothing.parquet", tmp_path / "x"),
        "already exists": ("convert", source, out),
        "can't write": ("convert", source, source / "below"),
        "not a fastimg store": ("info", source),
    }
    for message, arguments in mistakes.items():
        done = cli(*arguments)
        assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_demo_needs_neither_torch_nor_datasets():
    printed = python(
        "from fastimg.cli import main; main(['demo'])", without=["torch", "datasets", "huggingface_hub"]
    )
    assert "All 2,000 images read back equal" in printed
    assert printed.count("as fast") == 2 and "fastimg.Loader" in printed


def test_a_missing_extra_names_its_install_command():
    code = "import fastimg\ntry: {}\nexcept fastimg.Error as error: print(error)"
    assert 'pip install "torch>=' in python(code.format("fastimg.FastImageDataset"), without=["torch"])
    assert 'pip install "huggingface' in python(
        code.format("fastimg.convert('a/b', 'c')"), without=["huggingface_hub"]
    )


def test_a_folder_that_cannot_be_synced_is_no_failure_but_an_io_error_is(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    source, number = numbered_parquet(tmp_path / "a.parquet"), errno.EINVAL
    monkeypatch.setattr(os, "fsync", fsync)
    assert convert(source, tmp_path / "out").rows == 20
    number = errno.EIO
    with pytest.raises(fastimg.StoreError, match=os.strerror(number)):
        convert(source, tmp_path / "other")
