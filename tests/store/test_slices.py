"""`split="train[:10%]"`, for every way in which a source gives its rows."""

import random

import pytest
from helpers import numbered_parquet, pack, pixels

import fastimg

SLICES = {
    "train[:10%]": lambda rows: rows[:6],
    "train[17:43]": lambda rows: rows[17:43],
    "train[-5:] + train[:2]": lambda rows: rows[-5:] + rows[:2],
}


def images(store):
    return [image.tolist() for image in store["image"]]


@pytest.fixture(params=["parquet", "folder", "tar.gz", "arrays", "two archives"])
def source(request, tmp_path, monkeypatch):
    for module in ("trees.parts", "tables.parquet"):
        monkeypatch.setattr(f"fastimg.sources.{module}.PART_ROWS", 8)
    files = {f"{'abc'[row % 3]}/{row}.png": row for row in random.Random(0).sample(range(60), 60)}
    if request.param == "parquet":
        return numbered_parquet(tmp_path / "a.parquet", 60, row_group_size=7)
    if request.param == "arrays":
        return {"image": list(map(pixels, range(60)))}
    if request.param == "two archives":
        return [pack(tmp_path / f"p{n}", dict(list(files.items())[n::2]), "tar.gz") for n in range(2)]
    return pack(tmp_path / "a", files, request.param)


@pytest.mark.parametrize("split", SLICES)
def test_a_slice_is_those_rows_of_the_whole(source, split, converted):
    whole = converted(source)
    expected = SLICES[split](images(whole))
    assert images(fastimg.open(whole.path, split)) == images(fastimg.load(whole, split)) == expected
    assert images(converted(source, split=split)) == expected
    assert images(fastimg.load(source, split, progress=False)) == expected
    assert sorted(images(fastimg.load(source, split, shuffle=1, progress=False))) == sorted(expected)
    sample = images(converted(source, split=split, limit=3))
    assert len(sample) == 3 and all(image in expected for image in sample)


def test_sums_of_splits(tmp_path, converted):
    folder = pack(
        tmp_path / "a", {"train/a/1.png": 1, "train/b/2.png": 2, "val/b/3.png": 3, "val/c/4.png": 4}, "folder"
    )
    for source in (folder, path := converted(folder).path):
        dataset = fastimg.FastImageDataset(source, "validation[1:]+train", progress=False)
        assert (dataset.targets.tolist(), dataset.classes) == ([2, 0, 1], ["a", "b", "c"])
    for split, message in [
        ("train+val", "one split"),
        ("train[a:b]", "neither a name nor a slice"),
        ("train[:101%]", "beyond"),
    ]:
        with pytest.raises(fastimg.UsageError, match=message):
            fastimg.open(path, split)
