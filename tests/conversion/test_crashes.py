"""Whatever fails and whenever, no store opens wrong, and running again ends with the same bytes.

A seeded sample runs by default. FASTIMG_ALL_FAULTS=1 fails every operation in turn, and kills 300 times.
"""

import os
import random
import shutil
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import faults
import numpy as np
import pytest
from helpers import (
    assert_rows,
    convert,
    encode,
    hf_table,
    numbered_parquet,
    pixels,
    tree,
    varied,
    write_parquet,
)

import fastimg
from fastimg.conversion import decode as decode_task
from fastimg.conversion import shards
from fastimg.format import layout, publish

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
IS_FULL = bool(os.environ.get("FASTIMG_ALL_FAULTS"))
KINDS = ["convert", "overwrite", "overwrite by two renames", "append", "map"]


def source_files(folder, first, files=2, rows=12):
    for start in range(first, first + files * rows, rows):
        own = range(start, start + rows)
        table = hf_table([encode(varied(row)) for row in own], first=start, name=list(map(str, own)))
        write_parquet(folder / f"{start}.parquet", table)
    return folder


def inverted(row):
    return {"image": 255 - row["image"], "name": row["name"] * 2}


class Scenario:
    def __init__(self, kind, folder, monkeypatch, **size):
        monkeypatch.setattr(layout, "SIZING", layout.Sizing(256, 1024))
        if "two renames" in kind:
            monkeypatch.setattr(publish, "_exchange", lambda *_: False)
        self.kind, self.place, self.start = kind, folder / "place", folder / "start"
        self.start.mkdir()
        self.source = source_files(folder / "new", 1000, **size)
        if kind != "convert":
            convert(source_files(folder / "old", 0, **size), self.start / "store")
        self.path = self.place / "store"
        monkeypatch.setenv("FASTIMG_CACHE", str(self.place / "cache"))
        self.reset()
        self.before = {} if kind == "map" else tree(self.path)
        self.path = Path(self.work().path)
        self.after = tree(self.path)
        assert self.before != self.after

    def reset(self):
        shutil.rmtree(self.place, ignore_errors=True)
        shutil.copytree(self.start, self.place)

    def work(self):
        if self.kind == "map":
            return fastimg.open(self.place / "store").map(inverted, batched=False, progress=False)
        options = {} if self.kind == "convert" else {self.kind.split()[0]: True}
        return convert(self.source, self.path, workers=2, **options)

    def check(self, status, case):
        found = tree(self.path)
        allowed = (
            [self.after] if status == faults.DONE else [self.before, self.after, *[{}] * ("two" in self.kind)]
        )
        assert status in (faults.DONE, faults.REFUSED, faults.KILLED, faults.UNTOUCHED), case
        assert found in allowed, case
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not added again")
            with suppress(*[fastimg.UsageError] * (found == self.after)):  # it already exists
                self.work()
        assert tree(self.path) == self.after, case
        assert self.kind == "map" or os.listdir(self.place) == ["store"], case


@pytest.mark.parametrize("fault", faults.FAULTS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_operation_fails_in_turn(tmp_path, monkeypatch, kind, fault):
    scenario = Scenario(kind, tmp_path, monkeypatch)
    scenario.reset()
    count, draw = faults.count_operations(scenario.work, scenario.place), random.Random(kind + fault)
    assert count > 100
    statuses = []
    for number in range(count) if IS_FULL else draw.sample(range(count), 12):
        scenario.reset()
        statuses.append(faults.with_fault(scenario.work, scenario.place, number, fault))
        scenario.check(statuses[-1], f"operation {number} of {count}")
    assert faults.UNTOUCHED not in statuses
    assert (faults.KILLED if fault == "kill" else faults.REFUSED) in statuses
    print(f"\n{kind}, {fault}: {len(statuses)} of {count} operations")


@pytest.mark.parametrize("kind", KINDS[:4])
def test_a_kill_at_each_step_of_publishing(tmp_path, monkeypatch, kind):
    scenario = Scenario(kind, tmp_path, monkeypatch)

    def until(step):
        steps = []

        def audit(event, arguments):
            if event in ("os.rename", "shutil.rmtree") and "passing" not in str(arguments[0]):
                steps.append(event)
                if len(steps) > step:
                    os._exit(faults.REFUSED)

        sys.addaudithook(audit)
        scenario.work()
        return faults.DONE

    for step in range(10):
        scenario.reset()
        scenario.check(status := faults.forked(lambda step=step: until(step)), f"step {step}")
        if status == faults.DONE:
            break
    assert 2 < step < 9


@pytest.mark.parametrize("kind", KINDS)
def test_kills_at_random_moments(tmp_path, monkeypatch, kind):
    scenario, draw = Scenario(kind, tmp_path, monkeypatch, files=8, rows=30), random.Random(kind)
    scenario.reset()
    started = time.perf_counter()
    assert faults.forked(lambda: scenario.work() and faults.DONE) == faults.DONE
    seconds, kills = time.perf_counter() - started, 0
    while kills < (60 if IS_FULL else 3):
        scenario.reset()
        for _ in range(draw.choice([1, 1, 3])):  # a resume may be killed too
            status = faults.forked(lambda: scenario.work() and faults.DONE, draw.uniform(0, seconds))
            kills += status == faults.KILLED
            if tree(scenario.path) == scenario.after:
                break
        scenario.check(status, f"kill {kills}")
    print(f"\n{kind}: {kills} kills")


@pytest.mark.parametrize("kind", KINDS)
def test_all_is_synced_before_it_is_published(tmp_path, monkeypatch, kind):
    scenario, events = Scenario(kind, tmp_path, monkeypatch), []
    scenario.reset()
    inherited = {path.stat().st_ino for path in scenario.path.rglob("c.*") if kind == "append"}
    sync = os.fsync
    is_in_place = lambda: tree(scenario.path) == scenario.after  # noqa: E731
    monkeypatch.setattr(
        os, "fsync", lambda file: (sync(file), events.append((os.fstat(file).st_ino, is_in_place())))
    )
    scenario.work()
    needed = {(path.stat().st_ino, False) for path in (scenario.path, *scenario.path.rglob("*"))}
    assert {inode for inode, _ in needed - set(events)} <= inherited
    assert (scenario.path.parent.stat().st_ino, True) in events


class Interrupter:
    """Counts the parts decoded and shards written, and stops the work after `shards` of them."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(layout, "SIZING", layout.Sizing(256, 1024))
        self.reset()
        decode, write = decode_task.RowDecoder.run, shards.ShardTask.__call__

        def decoding(decoder):
            self.decoded += len(decoder.rows)
            decode(decoder)

        def writing(task):
            if self.written == self.shards:
                raise KeyboardInterrupt
            self.written += 1
            return write(task)

        monkeypatch.setattr(decode_task.RowDecoder, "run", decoding)
        monkeypatch.setattr(shards.ShardTask, "__call__", writing)

    def reset(self, shards=None):
        self.decoded, self.written, self.shards = 0, 0, shards

    def stop(self, source, path, shards=5, **options):
        self.reset(shards)
        with pytest.raises(KeyboardInterrupt) as error:
            convert(source, path, workers=1, **options)
        assert "again to resume" in error.value.__notes__[0]
        self.reset()


@pytest.fixture
def work(monkeypatch):
    return Interrupter(monkeypatch)


def sources(tmp_path, kind):
    """A function that gives the source: 256 rows, which fill 8 shards."""
    if kind == "parquet":
        return [numbered_parquet(tmp_path / f"{n}.parquet", 64, n) for n in range(0, 256, 64)].copy
    rows = [{"image": pixels(row), "label": row % 3} for row in range(256)]
    return rows.copy if kind == "list" else lambda: iter(rows)


@pytest.mark.parametrize("kind", ["parquet", "list", "stream"])
def test_a_resume_does_only_what_is_left(tmp_path, work, kind):
    source = sources(tmp_path, kind)
    work.stop(source(), tmp_path / "s")
    assert "256 decoded rows and 5 finished shards" in str(convert(source(), tmp_path / "s"))
    assert (work.decoded, work.written) == (0, 3)
    convert(source(), tmp_path / "whole")
    assert tree(tmp_path / "s") == tree(tmp_path / "whole")


@pytest.mark.parametrize("change", ["file", "option", "rows in memory", "linked file"])
def test_a_change_is_never_resumed_over(tmp_path, work, change):
    source, options = sources(tmp_path, "parquet" if change in ("file", "option") else "list")(), {}
    if change == "linked file":
        for row in range(256):
            (tmp_path / f"{row}.png").write_bytes(encode(pixels(row)))
        source = {"image": [tmp_path / f"{row}.png" for row in range(256)]}
    work.stop(source, tmp_path / "s")
    if change == "file":
        numbered_parquet(source[0], 64, 300)
    elif change == "linked file":
        (tmp_path / "0.png").write_bytes(encode(pixels(300)))
    elif change == "option":
        options = {"shuffle": 0}
    else:
        source = [{"image": pixels(300), "label": 0}, *source[1:40]]
    for name in ("s", "whole"):
        convert(source, tmp_path / name, **options)
    assert tree(tmp_path / "s") == tree(tmp_path / "whole")


@pytest.mark.parametrize("pattern", ["*.pixels", "*.values", "*.summary", "receipts/*", "c.0.0.0"])
def test_what_a_power_cut_loses_is_done_again(tmp_path, work, pattern):
    source = sources(tmp_path, "parquet")()
    work.stop(source, tmp_path / "s")
    lost = list((tmp_path / ".s.building").rglob(pattern))
    for path in lost:
        path.unlink() if pattern.startswith("c.") else path.write_bytes(bytes(path.stat().st_size))
    convert(source, tmp_path / "s")
    assert lost
    assert work.decoded
    assert_rows(fastimg.open(tmp_path / "s"), range(256))


@pytest.mark.parametrize("ending", ["pixels", "values"])
def test_scratch_that_the_disk_spoils_is_noticed(tmp_path, monkeypatch, ending):
    def spoiling(scratch, summary):
        path = Path(scratch.path(next(name for name in summary.checksums if name.endswith(ending))))
        path.write_bytes(path.read_bytes()[:-1] + b"?")

    monkeypatch.setattr(decode_task, "save_summary", spoiling)
    with pytest.raises(fastimg.StoreError, match="doesn't read back"):
        convert(numbered_parquet(tmp_path / "a.parquet"), tmp_path / "s")
    assert os.listdir(tmp_path) == ["a.parquet"]


def test_a_late_bad_image_does_not_cost_the_work_before_it(tmp_path, work):
    source = [*sources(tmp_path, "parquet")(), write_parquet(tmp_path / "z.parquet", hf_table([b"junk"]))]
    with pytest.raises(fastimg.SourceError):
        convert(source, tmp_path / "s")
    work.reset()
    with pytest.warns(fastimg.DataWarning, match="skipped 1 row"):
        convert(source, tmp_path / "s", on_error="skip")
    assert work.decoded == 1
    assert_rows(fastimg.open(tmp_path / "s"), range(256))


def test_a_worker_left_from_an_old_run_is_shut_out(tmp_path):
    build = publish.Build(str(tmp_path / "s"))
    with build.locked(wait=False):
        build.begin("key")
        old = build.store
        with pytest.raises(FileNotFoundError), old.create("shard") as file:
            assert build.begin("key")
            file.write(b"stale")
        with pytest.raises(FileNotFoundError):
            old.write("shard", b"stale")
        assert build.store.sizes() == {}


def test_racing_writers_and_a_reader_never_mix(tmp_path, small_shards):
    def write(value):
        for _ in range(15):
            with suppress(fastimg.StoreError):  # another process is writing
                convert(
                    (np.full((200, 6, 5), value, np.uint8), [value] * 200), tmp_path / "s", overwrite=True
                )
        return faults.DONE

    write(0)
    children = []
    for value in (1, 2, 3):
        if not (child := os.fork()):
            os._exit(faults.forked(lambda value=value: write(value)))
        children.append(child)
    seen = set()
    while children:
        try:
            rows = fastimg.open(tmp_path / "s")[:]
        except fastimg.StoreError as error:
            assert "replaced" in str(error)
        else:
            (value,) = {*np.unique(rows["image"]), *rows["label"]}
            seen.add(value)
        if (ended := os.waitpid(children[-1], os.WNOHANG))[0]:
            assert ended == (children.pop(), 0)
    assert seen
    assert fastimg.open(tmp_path / "s")[0]["label"] > 0
