"""Other programs read a store with no help from fastimg."""

import json
import re

import numpy as np
import pyarrow as pa
import pytest
from helpers import REPO, assert_same, encode, hf_table, image_array, pixels, python, varied, write_parquet

import fastimg
from fastimg.format.layout import DTYPES

ROWS = 75


@pytest.fixture
def store(tmp_path, converted, any_shards, request):
    black = np.zeros((6, 5), np.uint8)  # Zarr writers skip all-zero chunks, and this one must not
    table = hf_table(
        [encode(black if 8 <= row < 40 else pixels(row)) for row in range(ROWS)],
        photo=image_array(
            [encode(varied(row) if row != 9 else pixels(9, (30, 40, 3))) for row in range(ROWS)]
        ),
        frames=[[{"bytes": encode(pixels(row + n))} for n in range(row % 3)] for row in range(ROWS)],
        text=[None if row == 3 else "é" * row for row in range(ROWS)],
        box=pa.array([[row, 0.5] for row in range(ROWS)], pa.list_(pa.float32(), 2)),
        **{dtype: np.arange(ROWS).astype(dtype) for dtype in DTYPES if "complex" not in dtype},
    )
    return converted(
        write_parquet(tmp_path / "a.parquet", table),
        keep_encoded=True,
        pixels=getattr(request, "param", None),
    )


def test_zarr_and_tensorstore_read_every_array(store, tmp_path):
    python(
        f"""
import warnings; warnings.simplefilter("error")
import numpy, tensorstore, zarr
arrays = {{}}
for name, node in zarr.open_group({store.path!r}, mode="r").members(max_depth=None):
    if isinstance(node, zarr.Array):
        spec = {{"driver": "zarr3", "kvstore": {{"driver": "file", "path": {store.path!r} + "/" + name}}}}
        arrays[name] = node[:]
        numpy.testing.assert_array_equal(tensorstore.open(spec).result().read().result(), node[:], strict=True)
numpy.savez({str(tmp_path / "read.npz")!r}, **arrays)
""",
        without=["fastimg"],
    )
    with np.load(tmp_path / "read.npz") as arrays:
        for name in set(store.columns) - {"photo", "frames", "text"}:
            assert_same(arrays[f"train/{name}"], store[name])
        for row, (offset, *shape) in enumerate(arrays["train/photo/index"]):
            assert_same(
                arrays["train/photo/data"][offset:][: np.prod(shape)].reshape(shape), store[row]["photo"]
            )


@pytest.mark.parametrize("store", ["raw", "original", "jpeg"], indirect=True)
def test_the_reader_in_the_format_doc_reads_every_column(store):
    code = re.search(
        r"## A complete reader.*?```python\n(.*?)```", (REPO / "docs/reference/format.md").read_text(), re.S
    )[1]
    assert "import fastimg" not in code
    reader = {}
    exec(code, reader)
    for row in range(ROWS):
        np.testing.assert_equal(reader["read_row"](store.path, "train", row), store[row])


def test_options_are_recorded_even_at_their_defaults(converted):
    with open(f"{converted({'image': [pixels(0)]}).path}/zarr.json") as root:
        assert json.load(root)["attributes"]["fastimg"]["options"] == {
            "pixels": "raw",
            "quality": 95,
            "keep_encoded": False,
            "mode": None,
            "masks": [],
            "exif": True,
            "on_error": "raise",
            "shuffle": None,
            "resize": None,
            "enlarge": True,
            "max_size": None,
            "interpolation": "bilinear",
        }


def test_unsafe_names_stay_inside_the_store(tmp_path):
    names = ["../x", "zarr.json", "/abs", "..", "", "A", "a", "__z", "nul", "a b", "a_b", "é" * 300]
    source = write_parquet(tmp_path / "a.parquet", pa.table({name: [n] for n, name in enumerate(names)}))
    fastimg.convert({"../up": source, "zarr.json": source}, tmp_path / "out" / "s", progress=False)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["s"]
    for split in ("../up", "zarr.json"):
        assert fastimg.open(tmp_path / "out" / "s", split)[0] == {name: n for n, name in enumerate(names)}
