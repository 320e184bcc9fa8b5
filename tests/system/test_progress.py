"""A bar's rate is the work that this run has done, over the time that it took. The clock is a stand-in."""

import re
import sys
from types import SimpleNamespace

import pytest
from helpers import pixels

import fastimg


@pytest.fixture(autouse=True)
def outside_a_notebook(monkeypatch):
    """Another test may have imported the kernel, and in a notebook a finished bar is wiped."""
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    for name in ("tqdm.std.time", "time.time"):
        monkeypatch.setattr(name, lambda: clock.now)
    return clock


def rates(text, label):
    """Each line's count and rate."""
    return [
        (int(a), float(b)) for a, b in re.findall(rf"{label}:.*?(\d+)/\d+ \[[^,]*, +([\d.]+) rows/s", text)
    ]


def test_the_first_part_counts_with_its_time_and_resumed_rows_do_not(converted, clock, capsys):
    store, fails = converted({"image": [pixels(row) for row in range(640)], "id": range(640)}), [True]

    def slow(rows):
        if rows["id"][0] >= 400 and fails:
            raise OSError("the power failed")
        clock.now += len(rows["id"]) / 4
        return {"twice": rows["id"] * 2}

    with pytest.raises(OSError, match="power"):
        store.map(slow, batched=True, batch_size=10, key="slow")
    first = rates(capsys.readouterr().err, "Mapping")
    fails.clear()
    store.map(slow, batched=True, batch_size=10, key="slow")
    second = rates(capsys.readouterr().err, "Mapping")
    assert (first[-1], second[-1]) == ((400, pytest.approx(4, 0.03)), (640, 4))
    assert max(rate for _, rate in first + second) <= 4.11  # the very first batch runs before the job


def test_a_bar_ends_at_its_total(converted, tmp_path, capsys):
    store = converted({"id": range(640)})
    store.map(lambda rows: {"id": rows["id"].repeat(3)}, batched=True, batch_size=10)
    assert re.search(r"Mapping: 100%.* 640/640 ", capsys.readouterr().err)
    for options, rows in (({"limit": 100}, 100), ({"split": "train[5:72]"}, 67)):
        fastimg.convert(store.path, tmp_path / str(rows), **options)
        assert re.search(rf"Decoding: 100%.* {rows}/{rows} ", capsys.readouterr().err)
