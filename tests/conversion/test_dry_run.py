"""`dry_run` and `limit`, and what is printed of a source."""

import shutil

import numpy as np
import pytest
from helpers import cli, encode, hf_table, pack, pixels, png, rows_of, tree, write_parquet

import fastimg
from fastimg.decoding.decoder import Decoder

FILES = {f"{split}/{name}/{n:03}.png": n for split in ("train", "val") for name in "ab" for n in range(50)}


def test_a_dry_run_says_what_a_real_one_does(tmp_path):
    files = {name: encode(pixels(n, (20, 30, 3))) for name, n in FILES.items()} | {"notes.md": "hi"}
    source = pack(tmp_path / "data", files, "tar.gz")
    before = tree(tmp_path)
    dry = fastimg.convert(source, tmp_path / "out", dry_run=True, resize=10)
    assert tree(tmp_path) == before
    real = fastimg.convert(source, tmp_path / "out", resize=10, progress=False)
    assert (dry.splits, dry.notes) == (real.splits, real.notes)
    assert dry.store_bytes == pytest.approx(real.store_bytes, rel=0.05)
    for part in (
        "Would write",
        "image uint8 10×15×3",
        "2 classes: 'a', 'b'",
        "image=val/b/04",
        "label=1 ('b')",
        "notes.md",
    ):
        assert part in str(dry)
    with pytest.raises(fastimg.UsageError, match="already exists"):
        fastimg.convert(source, tmp_path / "out", dry_run=True)


@pytest.mark.parametrize("options", [{}, {"resize": 12}, {"pixels": "original"}])
def test_a_dry_run_decodes_few_of_its_large_images(tmp_path, monkeypatch, options):
    monkeypatch.setattr("fastimg.conversion.sizes._SAMPLE_PIXELS", 5000)
    shapes = [(40, 50, 3)] * 18 + [(20, 20, 3), (90, 120, 3)]
    source = pack(
        tmp_path / "data", {f"{n}.png": encode(pixels(n, own)) for n, own in enumerate(shapes)}, "zip"
    )
    real = fastimg.convert(source, tmp_path / "out", progress=False, **options)
    decoded, decode = set(), Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda *given: decoded.add(given[1]) or decode(*given))
    dry = fastimg.convert(source, dry_run=True, **options)
    assert (len(decoded), dry.rows) == (2, 20)
    assert dry.store_bytes == pytest.approx(real.store_bytes, rel=0.1)
    assert dry.form_bytes["original"] == pytest.approx(real.source_bytes, rel=0.02)


def test_the_flags(tmp_path):
    source = pack(tmp_path / "data", {f"{folder}/{n}.png": n for folder in "xy" for n in range(9)}, "folder")
    flags = "--layout", "x/{id}.png", "--layout", "mask=y/{id}.png", "--limit", "4"
    printed = cli("convert", source, "--dry-run", *flags).stdout
    assert "4 (train 4)" in printed
    assert "image=x/1.png, mask=y/1.png, id='1'" in printed
    assert "took 4 of the 9 rows" in cli("convert", source, tmp_path / "out", *flags).stdout


class Indexable:
    def __len__(self):
        return 100

    def __getitem__(self, row):
        return np.full((2, 3, 3), row, np.uint8), row


@pytest.mark.parametrize("kind", ["folder", "tar.gz", "parquet", "arrays", "indexable", "store"])
def test_a_limit_is_spread_over_the_rows(tmp_path, converted, kind):
    arrays = tuple(map(np.array, zip(*(Indexable()[row] for row in range(100)), strict=True)))
    source = {
        "parquet": lambda: write_parquet(tmp_path / "a.parquet", hf_table(list(map(png, range(100))))),
        "arrays": lambda: arrays,
        "indexable": Indexable,
        "store": lambda: converted(arrays),
    }.get(kind, lambda: pack(tmp_path / "data", {f"{n // 10}/{n:02}.png": n for n in range(100)}, kind))()
    whole = rows_of(converted(source))["train"]
    sample = rows_of(converted(source, limit=10))["train"]
    assert [row[0] // 10 for row in sample] == list(range(10))
    assert sample == [whole[row[0]] for row in sample]


def test_a_table_of_paths_is_refused_before_it_fills_the_disk(tmp_path, converted, monkeypatch):
    image = encode(pixels(0, (1024, 1024)), "BMP")
    root = pack(tmp_path / "data", {"a.bmp": image, "t.csv": "image\n" + "a.bmp\n" * 500}, "folder")
    usage, written = shutil.disk_usage(tmp_path)._replace(free=100 << 20), []

    def disk_usage(_):
        written.append(sum(own.stat().st_size for own in tmp_path.rglob("*.pixels")))
        return usage

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with pytest.raises(fastimg.StoreError, match=r"would take about 500\.0 MiB"):
        converted(root / "t.csv", workers=1)
    assert written[0] < 50 << 20


def test_control_characters_are_never_printed(tmp_path):
    odd = "\x1b]0;x\x07\r\u202e"
    table = f'file_name,split,"n{odd}n"\na.png,"s{odd}s",1\n'
    source = pack(tmp_path / f"data{odd}", {"a.png": 1, f"b{odd}.png": b"", "metadata.csv": table}, "zip")
    store = tmp_path / "out"
    results = [
        cli("convert", source, "--dry-run"),
        cli("convert", source, store),
        cli("info", store),
        cli("export", store, tmp_path / "parquet"),
        cli("convert", pack(tmp_path / "broken", {f"b{odd}.png": b""}, "zip"), tmp_path / "other"),
    ]
    with pytest.warns(fastimg.DataWarning):
        loaded = fastimg.load(source, progress=False)
    for text in (*(own.stdout + own.stderr for own in results), cli("cache").stdout, repr(loaded)):
        assert r"\x1b" in text
        assert set(text).isdisjoint("\x1b\x07\u202e")
