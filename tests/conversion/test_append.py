"""Appending gives what converting everything at once would, or is refused with nothing changed."""

import os
import pickle
import random
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    assert_every_kind,
    assert_rows,
    assert_same,
    cli,
    convert,
    encode,
    every_kind,
    numbered_parquet,
    pack,
    pixels,
    tree,
    varied,
)

import fastimg
from fastimg.format import layout
from fastimg.store.opening import connect
from fastimg.store.verify import find_damage


def data_files(path):
    return {name: content for name, content in tree(path).items() if name != "zarr.json"}


@pytest.mark.parametrize("seed", range(8))
def test_appends_equal_one_conversion(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    if seed:
        chunk = draw.choice([30, 64, 256])
        monkeypatch.setattr(layout, "SIZING", layout.Sizing(chunk, chunk * draw.choice([4, 9, 16])))
    cuts = [0, *sorted(draw.sample(range(4, 70), 3))]
    pieces = list(map(range, cuts, cuts[1:]))
    for rows in pieces:
        options = {} if rows[0] else {"keep_encoded": True}
        with pytest.warns(fastimg.DataWarning, match="no originals") if options else nullcontext():
            report = convert(every_kind(rows), tmp_path / "s", append=True, **options)
        assert report.splits == {"train": len(rows)}
        assert_every_kind(fastimg.open(tmp_path / "s"), range(rows.stop))
        assert not find_damage(*connect(tmp_path / "s"))
    with pytest.warns(fastimg.DataWarning, match="no originals"):
        convert(every_kind(range(cuts[-1])), tmp_path / "whole", keep_encoded=True)
    ours, theirs = (
        {
            name: content
            for name, content in data_files(tmp_path / own).items()
            if "text" not in name and "objects" not in name
        }
        for own in ("s", "whole")  # Arrow batches end where an append ends
    )
    assert ours == theirs
    assert fastimg.open(tmp_path / "s").encoded(-1, "photo") == every_kind([cuts[-1] - 1])["photo"][0]


def test_only_the_last_shards_are_written(tmp_path, small_shards):
    out = tmp_path / "s"
    convert({split: numbered_parquet(tmp_path / f"{split}.parquet", 500) for split in ("train", "test")}, out)
    (out / "LICENSE").write_text("kept")
    for path in list(out.rglob("c.*")):
        os.link(path, tmp_path / f"held-{path.stat().st_ino}")  # so that no number is used again
    before = {path: path.stat().st_ino for path in out.rglob("c.*")}
    assert (
        "train 503, test 500"
        in cli("convert", numbered_parquet(tmp_path / "b.parquet", 3, 500), out, "--append").stdout
    )
    written = [
        str(path.relative_to(out)) for path in out.rglob("c.*") if path.stat().st_ino != before.get(path)
    ]
    assert sorted(written) == ["train/image/c.15.0.0", "train/label/c.3"]
    assert_rows(fastimg.open(out, "train"), range(503))
    assert_rows(fastimg.open(out, "test"), range(500))
    assert (out / "LICENSE").read_text() == "kept"


def test_without_hard_links(tmp_path, small_shards, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    for first in (0, 100):
        convert(numbered_parquet(tmp_path / "a.parquet", 100, first), tmp_path / "s", append=True)
    assert_rows(fastimg.open(tmp_path / "s"), range(200))


def test_splits(tmp_path):
    out = tmp_path / "s"
    first, second, none = (
        numbered_parquet(tmp_path / f"{n}.parquet", n, first) for n, first in ((5, 0), (4, 5), (0, 0))
    )
    convert(first, out, split="val")
    convert(second, out, append=True)  # the only split
    convert({"extra": none}, out, append=True)
    convert({"image": [pixels(1)]}, out, append=True, split="Val")  # no labels, and a folder of its own
    with pytest.raises(fastimg.UsageError, match="Choose one with split="):
        convert(first, out, append=True)
    convert({"validation": none, "extra": first}, out, append=True)
    assert_rows(fastimg.open(out, "val"), range(9))
    assert_rows(fastimg.open(out, "extra"), range(5))
    assert fastimg.open(out, "Val").columns == ["image"]
    assert not find_damage(*connect(out))


def test_classes_are_matched_by_name_and_can_grow(tmp_path):
    out = tmp_path / "s"
    convert(
        pack(tmp_path / "a", {f"{s}/{c}/1.png": 1 for s in ("train", "test") for c in "bdf"}, "folder"), out
    )
    convert(pack(tmp_path / "b", {"d/2.png": 2, "f/3.png": 3}, "tar"), out, append=True)
    convert({"label": ["f"], "image": [pixels(0, (2, 3, 3))]}, out, append=True)
    more = pack(tmp_path / "c", {"a/4.png": 4, "b/5.png": 5}, "zip")
    with pytest.raises(fastimg.SourceError, match=r"and not 'a'.*classes="):
        convert(more, out, append=True)
    convert(more, out, append=True, classes=list("bdfa"))
    store = fastimg.open(out, "train")
    assert [store.classes[label] for label in store["label"]] == list("bdfdffab")
    assert fastimg.open(out, "test").classes == list("bdfa")


def test_new_images_are_treated_as_the_old(tmp_path):
    colour, grey = encode(varied(1)), encode(pixels(2))
    convert({"image": [colour]}, tmp_path / "s", resize=(4, 4), keep_encoded=True)
    convert({"image": [grey]}, tmp_path / "s", append=True)
    convert({"image": [colour, grey]}, tmp_path / "whole", resize=(4, 4), keep_encoded=True)
    assert data_files(tmp_path / "s") == data_files(tmp_path / "whole")
    for options, message in (({"resize": 9}, "resize"), ({}, "originals")):
        with pytest.raises(fastimg.Error, match=message):
            convert({"image": [varied(3)]}, tmp_path / "s", append=True, **options)


def test_a_store_that_resizes_keeps_its_filter(tmp_path):
    convert({"image": [varied(1)]}, tmp_path / "s", resize=(4, 4))
    for name, value in (("interpolation", "bicubic"), ("enlarge", False), ("keep_encoded", True)):
        with pytest.raises(fastimg.UsageError, match=f"rows with {name}="):
            convert({"image": [varied(2)]}, tmp_path / "s", append=True, **{name: value})
    convert({"image": [pixels(1, (4, 4, 3))]}, tmp_path / "plain")
    convert({"image": [varied(2)]}, tmp_path / "plain", append=True, resize=(4, 4), interpolation="bicubic")
    assert len(fastimg.open(tmp_path / "plain")) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"other": [1]}, "has the columns"),
        ({"vector": None}, "has the columns"),
        ({"image": [pixels(0, (5, 6))]}, "6×5.*row 0 there is one of 5×6.*resize"),
        ({"image": [pixels(0, (6, 5, 3))]}, "3 channels.*mode="),
        ({"image": ["a text"]}, "plain values"),
        ({"depth": [pixels(0, (4, 3))]}, "uint16.*images"),
        ({"label": [3]}, "3 is not among the store's classes"),
        ({"label": ["dog"]}, "'dog' is not among"),
        ({"label": [None]}, "nulls"),
        ({"text": [1]}, "holds string.*int64"),
        ({"objects": [{"id": 1.5, "boxes": [[0.5]]}]}, "holds struct"),
        ({"vector": [np.zeros(4, np.float32)]}, "one of 4"),
        ({"vector": [np.zeros(3)]}, "float64"),
        ({"ragged": [np.zeros((1, 1, 1, 1), np.int16)]}, "4 axes"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, change, message):
    convert(every_kind(range(9)), tmp_path / "s", classes=["ant", "bee", "cat"])
    before = tree(tmp_path)
    rows = {name: values for name, values in (every_kind([9]) | change).items() if values is not None}
    with pytest.raises(fastimg.SourceError, match=message):
        convert(rows, tmp_path / "s", append=True)
    assert (tree(tmp_path), os.listdir(tmp_path)) == (before, ["s"])


def test_numbers_keep_the_stored_type(tmp_path):
    convert({"n": np.array([1], np.uint8)}, tmp_path / "s")
    convert({"n": [255]}, tmp_path / "s", append=True)
    for value in (256, 0.5):
        with pytest.raises(fastimg.SourceError, match="uint8"):
            convert({"n": [value]}, tmp_path / "s", append=True)
    assert_same(fastimg.open(tmp_path / "s")["n"], np.array([1, 255], np.uint8))


def test_repeating_an_append_adds_nothing(tmp_path):
    source = numbered_parquet(tmp_path / "a.parquet", 3)
    convert(source, tmp_path / "s")
    convert(source, tmp_path / "s", append=True)
    with pytest.warns(fastimg.DataWarning, match="not added again"):
        assert convert(source, tmp_path / "s", append=True).rows == 0
    assert_rows(fastimg.open(tmp_path / "s"), [0, 1, 2] * 2)


def test_damage_is_not_given_new_checksums(tmp_path):
    convert(numbered_parquet(tmp_path / "a.parquet"), tmp_path / "s")
    shard = Path(tmp_path, "s/train/image/c.0.0.0")
    shard.write_bytes(b"?" + shard.read_bytes()[1:])
    with pytest.raises(fastimg.StoreError, match=r"c\.0\.0\.0 is damaged"):
        convert(tmp_path / "a.parquet", tmp_path / "s", append=True)


def test_an_open_reader_keeps_its_rows_or_is_told(tmp_path, small_shards):
    convert(numbered_parquet(tmp_path / "a.parquet", 100), tmp_path / "s")
    mapped, unmapped = fastimg.open(tmp_path / "s"), fastimg.open(tmp_path / "s")
    list(mapped)
    convert(numbered_parquet(tmp_path / "b.parquet", 100, 100), tmp_path / "s", append=True)
    assert_rows(mapped, range(100))
    for reader in (unmapped, pickle.loads(pickle.dumps(mapped))):
        with pytest.raises(fastimg.StoreError, match="appended to"):
            reader[99]
