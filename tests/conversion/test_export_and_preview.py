import datasets
import numpy as np
import pytest
from helpers import CLASSES, assert_same, cli, encode, pixels, varied
from PIL import Image

import fastimg


@pytest.mark.parametrize("keep_encoded", [False, True])
def test_export_loads_in_datasets(tmp_path, converted, keep_encoded):
    columns = {
        "image": [encode(varied(row), "JPEG") for row in range(5)],
        "frames": [[encode(pixels(row))] * (row % 3) for row in range(5)],
        "depth": [encode(pixels(row, dtype=np.uint16)) for row in range(5)],
        "label": [0, 1, 2, -1, 0],
        "text": [None, *"abcd"],
        "grid": np.ones((5, 2, 3), np.float32),
        "boxes": [np.full((row, 2), row) for row in range(5)],
    }
    test = {name: values[:2] for name, values in columns.items()}
    store = converted({"train": columns, "test": test}, classes=CLASSES, keep_encoded=keep_encoded)
    assert "train 5, test 2" in cli("export", store.path, tmp_path / "out").stdout
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "hf")
    assert (loaded.num_rows, loaded["test"].features["label"].names) == ({"train": 5, "test": 2}, CLASSES)
    for ours, theirs in zip(store, loaded["train"], strict=True):
        assert list(ours) == list(theirs)
        for name in ours:
            assert np.asarray(ours[name]).tolist() == np.asarray(theirs[name]).tolist()
    files = [cell["bytes"] for cell in loaded["train"].data["image"].to_pylist()]
    assert (files == columns["image"]) == keep_encoded
    assert_same(converted(tmp_path / "out")["depth"], store["depth"])
    assert "already exists" in cli("export", store.path, tmp_path / "out").stderr


@pytest.mark.parametrize("name", ["label", "species"])
def test_preview_shows_the_images_and_their_labels(tmp_path, converted, name):
    colours = [(255, 0, 0), (0, 200, 0), (0, 0, 255)]
    sheets = []
    for labels in (["x", "y", "z"], ["x", "y", "a very long name\nin two lines, é 猫" * 3]):
        store = converted({"image": [Image.new("RGB", (9, 9), colour) for colour in colours], name: labels})
        assert cli("preview", store.path, "-o", tmp_path / "sheet.png").returncode == 0
        sheets.append(Image.open(tmp_path / "sheet.png").copy())
    assert [sheets[0].getpixel((60 + 120 * place, 60)) for place in range(3)] == colours
    assert sheets[0] != sheets[1]
    assert "no image column" in cli("preview", converted({"n": [1]}).path).stderr


def test_text_in_a_notebook_stays_text(converted):
    evil = '"><script>alert(1)</script>'
    store = converted(
        {"image": [pixels(0, dtype=np.uint16)], evil: [1], "label": [evil]}, split=evil, classes=[evil]
    )
    page = store._repr_html_()
    assert ("<script" in page, "&lt;script" in page, "data:image/png" in page) == (False, True, True)
    assert "<img" not in fastimg.load({"n": [1]})._repr_html_()
