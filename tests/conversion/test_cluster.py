"""Conversions on a real Dask cluster, on other executors, and into an S3 server, give the bytes of a local one."""

import builtins
import multiprocessing
import os
import socket
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import datasets
import pyarrow as pa
import pytest
from dask_cluster import cluster
from helpers import (
    assert_rows,
    cli,
    convert,
    encode,
    every_kind,
    hf_table,
    numbered_parquet,
    pack,
    pixels,
    python,
    tree,
    varied,
    write_parquet,
)
from PIL import Image

import fastimg
from fastimg.conversion import job, object_store, shards, workers
from fastimg.format import layout

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
NO_CLOUD = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@pytest.fixture(scope="module")
def dask():
    with cluster(2, **NO_CLOUD) as own:
        yield own


def many_parquet(folder, files=6, rows=20):
    return [numbered_parquet(folder / f"{n}.parquet", rows, n * rows, varied) for n in range(files)]


def long_table():
    files = [encode(pixels(row)) for row in range(9)] * 1000
    return hf_table(files, name=[None if row % 11 == 0 else str(row) for row in range(9000)])


def arrow_file(path):
    with pa.ipc.new_stream(path, (table := long_table()).schema) as stream:
        stream.write_table(table, max_chunksize=700)
    return path


FILES = {f"{split}/{'abc'[n % 3]}/{n}.png": n for n in range(60) for split in ("train", "val")}
SOURCES = {
    "parquet": many_parquet,
    "arrow": lambda folder: arrow_file(folder / "a.arrow"),
    "folder": lambda folder: pack(folder / "a", FILES, "folder"),
    "tar": lambda folder: pack(folder / "a", FILES, "tar"),
    "zip": lambda folder: pack(folder / "a", FILES, "zip"),
    "store": lambda folder: fastimg.open(convert(every_kind(range(30)), folder / "a").path).select([5, 1, 9]),
    "spooled tar.gz": lambda folder: pack(folder / "a", FILES, "tar.gz"),
    "spooled row group": lambda folder: write_parquet(folder / "a.parquet", long_table()),
    "spooled dict": lambda _: every_kind(range(30)),
    "spooled PIL": lambda _: [
        (Image.fromarray(pixels(row, (6, 5, 4))).quantize(), row % 3) for row in range(9)
    ],
    "spooled Dataset": lambda _: datasets.Dataset(long_table()).shuffle(seed=0),
}


def test_every_source_gives_the_same_bytes(tmp_path, dask, monkeypatch):
    """One test, so that one cluster serves all."""
    monkeypatch.setattr(layout, "SIZING", layout.Sizing(1024, 16384))
    spooled, send = [], job.sendable
    monkeypatch.setattr(
        job, "sendable", lambda *given: spooled.append((part := send(*given)).in_memory) or part
    )
    for number, (name, make) in enumerate(SOURCES.items()):
        (folder := tmp_path / name).mkdir()
        source, options = (
            make(folder),
            {"shuffle": number % 2 or None, "classes": ["cat", "bee", "ant"] if name == "arrow" else None},
        )
        spooled.clear()
        for executor, place in ((None, "here"), (dask.client, "afar")):
            convert(source, folder / place, executor=executor, **options)
            convert(source, folder / place, executor=executor, append=True, **options)
        assert tree(folder / "here") == tree(folder / "afar"), name
        assert set(spooled) == {name.startswith("spooled")}, name


def test_the_driver_touches_no_pixels(tmp_path, dask, small_shards, monkeypatch):
    source, opened, plain_open = many_parquet(tmp_path), [], open
    monkeypatch.setattr(
        builtins,
        "open",
        lambda path, *more, **named: opened.append(str(path)) or plain_open(path, *more, **named),
    )
    convert(source, tmp_path / "s", executor=dask.client)
    assert any("passing" in path for path in opened)
    assert not any("/parts/" in path or "/data/c." in path for path in opened)
    assert_rows(fastimg.open(tmp_path / "s"), range(120), varied)


def test_the_command_with_a_worker_killed_mid_run(tmp_path, dask):
    source = many_parquet(tmp_path / "in", 40, 150)
    convert(source, tmp_path / "here")
    seen = []

    def kill():
        while not seen and not (tmp_path / "afar").exists():
            if 4 < len(list(tmp_path.glob(".afar.building/*/scratch/parts/0/*.summary"))) < 36:
                dask.workers[-1].kill()
                seen.append(dask.workers.pop())

    (killer := threading.Thread(target=kill, daemon=True)).start()
    done = cli("convert", *source, tmp_path / "afar", "--scheduler", dask.address)
    assert done.returncode == 0, done.stderr
    killer.join()
    dask.add_worker()
    assert seen
    assert tree(tmp_path / "here") == tree(tmp_path / "afar")


def test_what_goes_wrong_on_workers_is_said(tmp_path, dask, monkeypatch):
    source = write_parquet(tmp_path / "a.parquet", hf_table([encode(pixels(0)), b"junk"]))
    with pytest.raises(fastimg.SourceError, match=r"a\.parquet, row 1"):
        convert(source, tmp_path / "s", executor=dask.file)
    monkeypatch.setattr(job.Job, "_shared_folder", lambda _: str(tmp_path / "on the driver's disk"))
    with pytest.raises(fastimg.StoreError, match="a worker can't see"):
        convert(source, tmp_path / "s", executor=dask.client)
    monkeypatch.setattr("fastimg.version.VERSION", "0.0")
    with pytest.raises(fastimg.UsageError, match=r"a worker has fastimg .*, not 0\.0"):
        convert(source, tmp_path / "s", executor=dask.client)


def test_no_scheduler_and_no_dask(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(fastimg.UsageError, match="can't reach a Dask scheduler"):
            convert({"n": [1]}, tmp_path / "s", executor=f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(fastimg.UsageError, match="executor must be"):
        convert({"n": [1]}, tmp_path / "s", executor=3)
    code = f"""import fastimg
fastimg.convert({{"n": [1]}}, {str(tmp_path / "s")!r})
try: fastimg.convert({{"n": [1]}}, {str(tmp_path / "t")!r}, executor="tcp://127.0.0.1:1")
except fastimg.Error as error: print(error)"""
    assert 'pip install "distributed>=' in python(code, without=["distributed", "dask"])


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_other_executors(tmp_path, small_shards, kind):
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(3) if kind == "threads" else ProcessPoolExecutor(2, spawn) as executor:
        convert(every_kind(range(30)), tmp_path / "afar", executor=executor)
    convert(every_kind(range(30)), tmp_path / "here")
    assert tree(tmp_path / "here") == tree(tmp_path / "afar")


def objects(options, prefix):
    import s3fs

    bucket = s3fs.S3FileSystem(**options, use_listings_cache=False)
    return {
        key.removeprefix(f"data/{prefix}/"): bucket.cat_file(key) for key in bucket.find(f"data/{prefix}/")
    }


def test_workers_write_to_an_object_store(tmp_path, dask, s3, small_shards):
    source = many_parquet(tmp_path, 3, 10)
    convert(source, tmp_path / "here", shuffle=1, keep_encoded=True)
    convert(source, "s3://data/s", storage_options=s3, executor=dask.client, shuffle=1, keep_encoded=True)
    assert objects(s3, "s") == tree(tmp_path / "here")
    for options in ({}, {"overwrite": True}, {"append": True}):
        with pytest.raises(fastimg.UsageError, match="fresh prefix"):
            convert(source, "s3://data/s", storage_options=s3, **options)
    with pytest.raises(fastimg.UsageError, match="not empty"):
        convert(source, "s3://data/s/train/image/data", storage_options=s3)
    assert objects(s3, "s") == tree(tmp_path / "here")


def test_an_object_store_resumes_and_takes_one_source(tmp_path, s3, small_shards, monkeypatch):
    source, write, written = many_parquet(tmp_path, 4), shards.ShardTask.__call__, []
    convert(source, tmp_path / "here")

    def failing(task):
        if task.first_shard >= 2:
            raise OSError("the network is down")
        return write(task)

    with monkeypatch.context() as patch:
        patch.setattr(shards.ShardTask, "__call__", failing)
        for data, prefix in ((source, "s"), (every_kind(range(40)), "memory")):
            with pytest.raises(fastimg.StoreError, match="network is down"):
                convert(data, f"s3://data/{prefix}", storage_options=s3)
    assert objects(s3, "memory") == {}
    with pytest.raises(fastimg.StoreError, match="no store at"):
        fastimg.open("s3://data/s", storage_options=s3)
    with pytest.raises(fastimg.StoreError, match="another source"):
        convert(source[1:], "s3://data/s", storage_options=s3)
    create = object_store.Prefix.create
    monkeypatch.setattr(
        object_store.Prefix, "create", lambda own, name: written.append(name) or create(own, name)
    )
    assert "80 decoded rows and 2 finished shards" in str(convert(source, "s3://data/s", storage_options=s3))
    assert written[-1] == "zarr.json"
    assert objects(s3, "s") == tree(tmp_path / "here")


def test_of_two_claims_at_once_one_wins(s3):
    first, second = (object_store.PrefixBuild("s3://data/s", s3) for _ in range(2))
    sizes = object_store.Prefix.sizes

    def overtaken(prefix):
        monkeypatch.undo()
        first.begin("first")
        return sizes(prefix)

    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(object_store.Prefix, "sizes", overtaken)
    with pytest.raises(fastimg.StoreError, match="another source"):
        second.begin("second")
