import errno
import gc
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_rows, encode, numbered_parquet, pack, pixels, png, python
from hub_server import numbered
from torch.utils.data import DataLoader

import fastimg
from fastimg.sources.python.image_list import ImageList

FILES = {"train/a/1.png": 1, "train/b/2.png": 2, "val/b/3.png": 3}


@pytest.fixture
def conversions(capsys):
    """How many conversions have been announced since the last call."""
    return lambda: capsys.readouterr().err.count("fastimg: converting")


@pytest.mark.parametrize("kind", ["folder", "tar", "tar.gz", "zip"])
def test_only_a_changed_source_or_option_converts_again(tmp_path, conversions, kind):
    source = pack(tmp_path / "data", FILES, kind)
    first = fastimg.load(source, "train")
    assert conversions() == 1
    assert fastimg.load(source, "val")[0]["label"] == 1
    os.utime(source / "val/b/3.png" if kind == "folder" else source)
    assert fastimg.load(str(source), "train", workers=1, max_pixels=99).path == first.path
    (tmp_path / "elsewhere").mkdir()
    moved = (shutil.copytree if kind == "folder" else shutil.copy)(
        source, tmp_path / "elsewhere" / source.name
    )
    assert fastimg.load(moved, "train").path == first.path
    assert conversions() == 0
    assert fastimg.load(source, "train", mode="L")[0]["image"].ndim == 2
    assert conversions() == 1
    assert (
        fastimg.load(pack(tmp_path / "data", {**FILES, "train/a/1.png": 9}, kind), "train")[0]["image"].max()
        == 9
    )
    assert conversions() == 1


def test_the_same_files_in_other_roles_are_another_source(tmp_path):
    one, two = (pack(tmp_path / str(number), {"x.png": number}, "folder") for number in (1, 2))
    for source, value in (({"train": one, "test": two}, 1), ({"test": one, "train": two}, 2)):
        assert fastimg.load(source, "train")[0]["image"].max() == value
    splits = {"train": pack(tmp_path / "3", {"a.png": 1, "b.png": 2}, "folder"), "test": two}
    assert len(fastimg.load(splits, "train")) == 2
    (splits["train"] / "b.png").rename(two / "b.png")
    assert len(fastimg.load(splits, "train")) == 1
    root = pack(tmp_path / "data", {"a/1.png": 1, "a/2.png": 2, "b/3.png": 3}, "folder")
    assert list(fastimg.load(root / "*/*.png")["label"]) == [0, 0, 1]
    (root / "a/2.png").rename(root / "b/2.png")
    assert list(fastimg.load(root / "*/*.png")["label"]) == [0, 1, 1]


def test_an_edit_that_keeps_size_and_time_is_seen(tmp_path):
    source = pack(tmp_path / "data", {"a.bmp": encode(pixels(0), "BMP")}, "folder")
    fastimg.load(source)
    before = os.stat(source / "a.bmp")
    (source / "a.bmp").write_bytes(encode(pixels(1), "BMP"))
    os.utime(source / "a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (fastimg.load(source)[0]["image"] == pixels(1)).all()


def test_files_that_a_source_depends_on_are_watched(tmp_path):
    source = pack(tmp_path / "data", {"a.png": 1}, "tar")
    assert fastimg.load(source).columns == ["image"]
    for label in (5, 6):
        (tmp_path / "metadata.csv").write_text(f"file_name,label\na.png,{label}\n")
        assert fastimg.load(source)[0]["label"] == label
    for value in (1, 2):
        (tmp_path / "a.png").write_bytes(png(value))
        assert fastimg.load(tmp_path / "metadata.csv")[0]["file_name"].max() == value
        assert fastimg.load({"image": [str(tmp_path / "a.png")]})[0]["image"].max() == value


def test_a_second_start_does_not_read_the_source(tmp_path, monkeypatch, capsys, own_cache):
    source = pack(tmp_path / "data", FILES, "tar.gz")
    fastimg.load(source, "val")
    first_line = capsys.readouterr().err.splitlines()[0]
    assert str(own_cache) in first_line
    assert re.search(r"about \d", first_line)
    monkeypatch.setattr("fastimg.access.load.open_source", None)
    assert len(fastimg.load(source, "train")) == 2


def test_objects_are_known_by_content(conversions):
    def columns(last):
        return {"text": ["a", last], "image": np.stack([pixels(0), pixels(1)])}

    assert (
        fastimg.load(columns("b")).path
        == fastimg.load(columns("b"), "test").path
        != fastimg.load(columns("c")).path
    )
    assert conversions() == 2
    streams = [fastimg.load({"n": n} for n in range(count)) for count in (2, 2, 3)]
    assert streams[0].path == streams[1].path != streams[2].path
    assert list(streams[2]["n"]) == [0, 1, 2]


def test_a_store_is_opened_unless_options_ask_for_more(tmp_path, converted, conversions):
    store = converted(numbered_parquet(tmp_path / "a.parquet"))
    assert fastimg.load(store) is store
    assert fastimg.load(store.path).path == store.path
    assert conversions() == 0
    assert fastimg.load(store.path, resize=(2, 2))["image"].shape == (20, 2, 2)


def test_a_damaged_entry_is_converted_again(tmp_path):
    source = numbered_parquet(tmp_path / "a.parquet")
    os.unlink(f"{fastimg.load(source).path}/train/image/c.0.0.0")
    assert_rows(fastimg.load(source), range(20))


def test_hub_datasets_load_once_and_then_offline(hub, conversions, monkeypatch):
    for _ in range(2):
        assert_rows(fastimg.load("owner/data", "test"), [6, 7])
    assert conversions() == 1
    hub.commit("owner/data", {"train.parquet": numbered(3, 30)}, "v1")
    assert_rows(fastimg.load("owner/data", revision="v1"), range(30, 33))
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    assert_rows(fastimg.load("owner/data", "test"), [6, 7])


def test_eight_processes_convert_once(tmp_path):
    source = pack(tmp_path / "data", {f"{row}.png": row for row in range(250)}, "tar.gz")
    code = f"""
import os, time, fastimg, fastimg.access.load
open(f"{tmp_path}/ready-{{os.getpid()}}", "w").close()
while sum(name.startswith("ready") for name in os.listdir({str(tmp_path)!r})) < 8:
    time.sleep(0.01)
sys.stderr = sys.stdout
assert list(fastimg.load({str(source)!r})["image"][:][:, 0, 0, 0]) == sorted(range(250), key=str)
"""
    with ThreadPoolExecutor(8) as pool:
        assert "".join(pool.map(python, [code] * 8)).count("fastimg: converting") == 1


def test_a_tar_as_a_dataset_over_workers_and_epochs(tmp_path):
    dataset = fastimg.FastImageDataset(pack(tmp_path / "data", FILES, "tar.gz"), "train", resize=(4, 4))
    loader = DataLoader(dataset, batch_size=1, num_workers=2)
    for _ in range(2):
        images, labels = map(torch.cat, zip(*loader, strict=True))
        assert (images.shape, images[:, 0, 0, 0].tolist(), labels.tolist()) == ((2, 3, 4, 4), [1, 2], [0, 1])


@pytest.mark.parametrize("kind", ["folder", "zip"])
def test_lists_of_one_name_in_two_folders(tmp_path, kind):
    lists = {f"fold{fold}/train.csv": f"file_name,label\na.png,{fold}\n" for fold in (0, 1)}
    source, outside = (
        pack(tmp_path / "in", {"a.png": 1, **lists}, kind),
        pack(tmp_path / "out", lists, "folder"),
    )
    for fold, name in enumerate(lists):
        assert [fastimg.load(source, metadata=path)[0]["label"] for path in (name, outside / name)] == [
            fold
        ] * 2


def test_new_rules_convert_again(tmp_path, monkeypatch):
    source = pack(tmp_path / "data", {"a.png": 1}, "folder")
    before = fastimg.load(source).path
    for module in ("access.load", "cache.shortcuts"):
        monkeypatch.setattr(f"fastimg.{module}.RULES_VERSION", -1)
    assert fastimg.load(source).path != before


def _doubled(row):
    return {"twice": 2 * row["label"]}


def test_the_store_of_a_changed_source_goes_once_nobody_has_it_open(tmp_path):
    source = numbered_parquet(tmp_path / "a.parquet", 3)
    old = fastimg.load(source, progress=False)
    paths = [old.path, old.map(_doubled, progress=False).path]
    numbered_parquet(source, 4)
    assert len(fastimg.load(source, progress=False)) == 4
    assert_rows(old, range(3))
    assert all(map(os.path.isdir, paths))
    del old
    gc.collect()
    assert len(fastimg.load(source, progress=False)) == 4
    assert not any(map(os.path.isdir, paths))


def test_a_store_that_a_copy_of_the_source_still_gives_is_kept(tmp_path):
    first, second = (numbered_parquet(tmp_path / name / "a.parquet", 3) for name in "xy")
    path = fastimg.load(first, progress=False).path
    assert fastimg.load(second, progress=False).path == path
    gc.collect()
    assert fastimg.load(numbered_parquet(first, 4), progress=False).path != path
    assert os.path.isdir(path)


@pytest.mark.parametrize("is_large", [False, True])
def test_swapped_folders_are_seen_but_new_inodes_convert_nothing(
    tmp_path, monkeypatch, conversions, is_large
):
    def stat(path, **options):
        """All files were made in one tick of the clock."""
        real = os.stat(path, **options)
        return SimpleNamespace(st_size=real.st_size, st_mtime_ns=1, st_ctime_ns=1, st_ino=real.st_ino + mount)

    mount = 0
    files = {
        f"{name}/{number}.bmp": encode(np.full((4, 4), value, np.uint8), "BMP")
        for value, name in enumerate("ab")
        for number in range(2)
    }
    source = pack(tmp_path / "data", files, "folder")
    monkeypatch.setattr("fastimg.sources.files.os", SimpleNamespace(**vars(os) | {"stat": stat}))
    if is_large:
        monkeypatch.setattr("fastimg.sources.identity._MAX_HASHED_BYTES", 3 * len(files["a/0.bmp"]))
    for mount in (0, 1):  # noqa: B007
        assert fastimg.load(source)[0]["image"].max() == 0
    assert conversions() == 1
    for old, new in ("ac", "ba", "cb"):
        (source / old).rename(source / new)
    assert fastimg.load(source)[0]["image"].max() == 1


def test_a_read_only_cache_serves_a_touched_source(tmp_path, monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", path)

    source = pack(tmp_path / "data", FILES, "folder")
    path = fastimg.load(source, "val").path
    os.utime(source / "val/b/3.png", (1, 1))
    for name in ("mkdir", "replace", "unlink"):
        monkeypatch.setattr(os, name, refuse)
    assert fastimg.load(source, "val").path == path
    with pytest.raises(fastimg.StoreError, match="Read-only"):
        fastimg.load(source, "val", mode="L")


def listed(root, pattern="*", **options):
    paths = sorted(map(str, root.glob(f"*/{pattern}.png")))
    return fastimg.load(ImageList(str(root), paths), **options)


@pytest.mark.parametrize("change", ["edit", "add", "remove", "rename"])
def test_a_list_replaces_its_own_store_and_no_other(tmp_path, conversions, change):
    root = pack(tmp_path / "data", {"a/t1.png": 1, "a/t2.png": 2, "a/v1.png": 3, "a/.t3.png": 4}, "folder")
    old = listed(root, "t*")
    others = [listed(root, pattern).path for pattern in ("v*", "*", "[tv]*")] + [
        listed(root, "t*", mode="L").path
    ]
    assert all(map(os.path.isdir, [path := old.path, *others]))
    {
        "edit": lambda: (root / "a/t1.png").write_bytes(png(9) + b"\0"),
        "add": lambda: (root / "a/t4.png").write_bytes(png(9)),
        "remove": (root / "a/t1.png").unlink,
        "rename": lambda: (root / "a").rename(root / "b"),
    }[change]()
    assert listed(root, "t*").path != path
    assert os.path.isdir(path)
    del old
    gc.collect()
    conversions()
    listed(root, "t*")
    assert not conversions()
    assert not os.path.isdir(path)
    assert all(map(os.path.isdir, others[-1:] if change == "rename" else others))


def test_a_second_start_of_a_list_opens_no_file(tmp_path, monkeypatch):
    root = pack(tmp_path / "data", {"a/1.png": 1}, "folder")
    path = listed(root).path
    monkeypatch.setattr("fastimg.access.load.open_source", None)
    assert listed(root).path == path
