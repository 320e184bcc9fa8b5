"""Stores as each released version wrote them. Never change these files: add one for each new format.

Beside its store, each archive has `expected.json`: the values that went in, with images as Pillow decoded them.
"""

import json
import zipfile

import numpy as np
import pytest
import released_states
from helpers import CLASSES, REPO, convert

import fastimg
from fastimg.format.manifest import FORMAT_VERSION
from fastimg.store.opening import connect
from fastimg.store.verify import find_damage


def plain(value):
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": list(value.shape), "values": value.ravel().tolist()}
    return list(map(plain, value)) if isinstance(value, list) else value


@pytest.fixture(params=[*range(1, FORMAT_VERSION + 1), "2-original", "2-jpeg"])
def version(request):
    return request.param


@pytest.fixture
def path(tmp_path, version):
    with zipfile.ZipFile(REPO / "tests" / "data" / f"format-{version}.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path / "store"


def test_it_opens_whole_and_can_be_appended_to(tmp_path, path, version):
    expected = json.loads((tmp_path / "expected.json").read_text())
    for copies in (1, 2):
        assert find_damage(*connect(path)) == []
        for split, own in expected.items():
            store = fastimg.open(path, split)
            assert (store.columns, store.classes, store["mask"].spec.kind) == (
                list(own["columns"]),
                CLASSES,
                "mask",
            )
            for name, values in own["columns"].items():
                assert [plain(row[name]) for row in store] == values * copies
            assert [store.encoded(row, "photo").hex() for row in range(len(store))] == own["originals"][
                "photo"
            ] * copies
        if version == "2-jpeg":  # appended images would be encoded again
            break
        if copies == 1:
            convert(path, path, append=True)


def test_an_option_that_it_did_not_record_has_its_default(path):
    recorded = connect(path)[1].options
    assert not recorded.keys() & {"quality", "enlarge", "max_size", "interpolation"}
    form, rows = recorded.get("pixels", "raw"), len(fastimg.open(path, "train"))
    for options, message in (
        ({"pixels": "raw" if form == "jpeg" else "jpeg"}, f"has pixels='{form}'"),
        ({"quality": 50}, "has quality=95"),
    ):
        with pytest.raises(fastimg.UsageError, match=message):
            convert(path, path, append=True, **options)
    convert(path, path, append=True, pixels=form, quality=95, enlarge=True, interpolation="bilinear")
    assert find_damage(*connect(path)) == []
    assert len(fastimg.open(path, "train")) == 2 * rows


def test_saved_loader_states_go_on_with_the_same_rows(converted):
    saved = json.loads((REPO / "tests" / "data" / "loader-states.json").read_text())
    for name, loader in released_states.loaders(converted(released_states.source())).items():
        loader.load_state_dict(saved[name]["state"])
        assert released_states.digest([*loader, *loader]) == saved[name]["rest"], name
