"""Stores behind real HTTP and S3 servers on loopback."""

import errno
import itertools
import os
import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from file_server import Files
from helpers import assert_rows, assert_same, pixels, python, served_rows, serving, varied
from torch.utils.data import DataLoader

import fastimg
from fastimg import augment
from fastimg.cache.pruning import prune

ROWS = 120


def columns(make=pixels, first=0):
    rows = range(first, first + ROWS)
    return {"image": list(map(make, rows)), "label": [row % 3 for row in rows], "name": list(map(str, rows))}


@pytest.fixture(autouse=True)
def sizes(monkeypatch, small_shards):
    monkeypatch.setattr("fastimg.format.layout.SIZING", fastimg.format.layout.Sizing(256, 2048))


@pytest.fixture
def web(tmp_path):
    """A store on a server. `web.fault(request_number)` says how to misbehave, and `web.log` has the requests."""
    fastimg.convert(columns(), tmp_path / "www" / "s", progress=False)

    class Server(Files):
        folder, log, counter, fault = (
            str(tmp_path / "www"),
            [],
            itertools.count(),
            staticmethod(lambda _: None),
        )

        def do_GET(self):
            self.now = self.fault(next(self.counter))
            self.log.append((self.path, self.headers.get("Range")))
            if self.now == "no ranges":
                del self.headers["Range"]
            if self.now == "silence":
                time.sleep(1)
            if self.now in ("hang up", "silence"):
                self.close_connection = True
            elif self.now == 503:
                self.reply(503, 0)
            else:
                super().do_GET()

        def send(self, path, start, stop):
            if self.now == "garble" and not path.endswith(".json"):
                self.wfile.write(bytes(stop - start))
            else:
                self.close_connection = self.now == "cut"
                super().send(path, start, (start + stop) // 2 if self.now == "cut" else stop)

    with serving(Server) as address:
        Server.url, Server.path_on_disk = f"{address}/s", tmp_path / "www" / "s"
        yield Server


def epoch(store, **options):
    batches = list(fastimg.Loader(store, 16, "chunks", chunks=3, **options))
    rows = [int(name) for batch in batches for name in batch["name"]]
    assert sorted(rows) == list(range(ROWS))
    assert_same([image for batch in batches for image in batch["image"]], list(map(pixels, rows)))


def cached_bytes(cache):
    return sum(path.stat().st_size for path in Path(cache, "remote", "chunks").iterdir())


def test_chunks_are_fetched_on_demand_and_once(web):
    store = fastimg.open(web.url)
    assert_same(store["image"][100], pixels(100))
    assert len(web.log) == 3  # the root, the checksums and one chunk
    epoch(store)
    assert len(web.log) == len(set(web.log))
    web.log.clear()
    epoch(pickle.loads(pickle.dumps(store)))
    assert_rows(fastimg.load(web.url), range(ROWS))
    assert {path for path, _ in web.log} == {"/s/zarr.json"}


def test_many_sizes_in_order_and_fused(web):
    fastimg.convert(columns(varied), web.path_on_disk, overwrite=True, progress=False)
    steps = [augment.Resize((4, 4))]
    ours, theirs = (
        list(fastimg.Loader(fastimg.open(path), 50, transform=steps)) for path in (web.url, web.path_on_disk)
    )
    assert_same([batch["image"] for batch in ours[:2]], [batch["image"] for batch in theirs[:2]])
    assert_rows(fastimg.open(web.url), range(ROWS), varied)


@pytest.mark.parametrize("fault", [503, "hang up", "cut", "garble"])
def test_passing_faults_are_retried_and_lasting_ones_are_errors(web, fault, monkeypatch, tmp_path):
    web.fault = staticmethod(
        lambda _: (
            fault if web.log.count(web.log[-1] if web.log else None) < 2 and len(web.log) % 3 == 0 else None
        )
    )
    store = fastimg.open(web.url)
    assert_rows(store, range(ROWS))
    assert len(web.log) > len(set(web.log))
    monkeypatch.setenv("FASTIMG_CACHE", str(tmp_path / "empty"))
    store = pickle.loads(pickle.dumps(store))
    web.fault = staticmethod(lambda _: fault)
    with pytest.raises(fastimg.StoreError, match=r"can't fetch .*after \d+ attempts"):
        epoch(store)


def test_a_server_that_ignores_ranges(web):
    web.fault = staticmethod(lambda _: "no ranges")
    assert_rows(fastimg.open(web.url), range(ROWS))
    assert len(web.log) == len({path for path, _ in web.log})


def test_a_store_replaced_under_a_reader(web):
    store = fastimg.open(web.url)
    assert_same(store["image"][0], pixels(0))
    fastimg.convert(columns(first=1), web.path_on_disk, overwrite=True, progress=False)
    assert_same(store["image"][1], pixels(1))
    for column in store.columns:
        with pytest.raises(fastimg.StoreError, match="replaced"):
            store[column][100]
    assert_rows(fastimg.open(web.url), range(1, ROWS + 1))


def test_missing_silent_and_unreachable(web, monkeypatch):
    with pytest.raises(fastimg.StoreError, match="no store at"):
        fastimg.open(f"{web.url}x")
    os.unlink(web.path_on_disk / "train/image/c.1.0.0")
    with pytest.raises(fastimg.StoreError, match=r"c\.1\.0\.0 is missing"):
        epoch(fastimg.open(web.url))
    monkeypatch.setattr("fastimg.network.filesystems.TIMEOUT_SECONDS", 0.05)
    web.fault = staticmethod(lambda _: "silence")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url in (web.url, f"http://127.0.0.1:{closed.getsockname()[1]}/s"):
            with pytest.raises(fastimg.StoreError, match="can't fetch"):
                fastimg.open(url)


def test_the_cache_mends_itself_and_reports_a_full_disk(web, own_cache, monkeypatch):
    epoch(fastimg.open(web.url))
    for number, path in enumerate(Path(own_cache, "remote", "chunks").iterdir()):
        path.write_bytes(bytes(path.stat().st_size * (number % 2)))
    epoch(fastimg.open(web.url))
    with pytest.raises(fastimg.UsageError, match="cache_limit"):
        epoch(fastimg.open(web.url, cache_limit=500))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("FASTIMG_CACHE", str(own_cache / "other"))
    monkeypatch.setattr("os.replace", full)
    with pytest.raises(fastimg.StoreError, match=r"No space left.*FASTIMG_CACHE"):
        epoch(fastimg.open(web.url))


@pytest.mark.parametrize("limit", [2000, 10**6])
def test_processes_share_one_cache(web, own_cache, limit):
    store = f"fastimg.open({web.url!r}, cache_limit={limit})"
    code = f"import fastimg, helpers; helpers.assert_rows({store}, range({ROWS}))"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(python, [code] * 4))
    assert 0 < cached_bytes(own_cache) <= limit
    chunks = [request for request in web.log if not request[0].endswith(".json")]
    assert limit == 2000 or len(chunks) == len(set(chunks))


def test_forked_workers_with_the_sampler(web):
    dataset = fastimg.FastImageDataset(web.url, as_dict=True)
    loader = DataLoader(
        dataset, 16, sampler=fastimg.ChunkShuffleSampler(dataset, 3), num_workers=2, timeout=60
    )
    for _ in range(2):
        batches = list(loader)
        rows = [int(name) for batch in batches for name in batch["name"]]
        assert sorted(rows) == list(range(ROWS))
        assert_same(torch.cat([batch["image"] for batch in batches])[:, 0], list(map(pixels, rows)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_s3(tmp_path, monkeypatch, s3):
    import s3fs

    def upload(first):
        fastimg.convert(columns(first=first), tmp_path / "s", overwrite=True, progress=False)
        s3fs.S3FileSystem(**s3).put(f"{tmp_path}/s/", "data/s/", recursive=True)

    upload(0)
    epoch(fastimg.open("s3://data/s", storage_options=s3))
    monkeypatch.setenv("FASTIMG_CACHE", str(tmp_path / "empty"))
    store = fastimg.open("s3://data/s", storage_options=s3)
    assert_same(store["image"][0], pixels(0))
    upload(1)
    with pytest.raises(fastimg.StoreError, match="replaced"):
        store["image"][100]
    with pytest.raises(fastimg.StoreError, match="no store at"):
        fastimg.open("s3://data/other", storage_options=s3)


@pytest.mark.parametrize(("window", "limit"), [(1, 20_000), (2, 30_000), (None, 20_000), (None, 45_000)])
@pytest.mark.filterwarnings("ignore:a window of")
def test_an_epoch_of_mixed_sizes_downloads_each_chunk_about_once(web, window, limit):
    rows = range(1200)
    columns = {"image": list(map(varied, rows)), "row": list(rows)}
    size = fastimg.convert(columns, web.path_on_disk, overwrite=True, progress=False).store_bytes
    loader = fastimg.Loader(
        fastimg.open(web.url, cache_limit=limit), 8, "chunks", chunks=window, collate_fn=list, threads=1
    )
    web.log.clear()
    samples = [sample for batch in loader for sample in batch]
    assert sorted(sample["row"] for sample in samples) == list(rows)
    assert all((sample["image"] == varied(sample["row"])).all() for sample in samples)
    spans = [list(map(int, span[6:].split("-"))) for _, span in web.log if span]
    assert 0.9 * size < sum(last + 1 - first for first, last in spans) <= 1.3 * size


def test_map(web):
    assert list(fastimg.open(web.url).map(lambda row: {"top": row["image"][0, 0]})["top"]) == [
        pixels(row)[0, 0] for row in range(120)
    ]


@pytest.mark.filterwarnings("ignore:a window of")
def test_a_state_from_the_local_copy_goes_on_remotely(web):
    columns = {"image": list(map(varied, range(1200))), "row": range(1200)}
    fastimg.convert(columns, web.path_on_disk, overwrite=True, progress=False)
    local, remote = (
        fastimg.Loader(fastimg.open(path), 8, "chunks", chunks=4, seed=0)
        for path in (web.path_on_disk, web.url)
    )
    assert remote._window.chunks.joined > 1
    next(batches := iter(local))
    remote.load_state_dict(local.state_dict())
    assert served_rows(remote) == served_rows(batches)


def test_pruning_removes_the_downloads(web, own_cache):
    epoch(fastimg.open(web.url))
    assert cached_bytes(own_cache) > 0
    assert [item.origin for item in prune(older_than=0)] == ["chunks of remote stores"]
    assert cached_bytes(own_cache) == 0
    epoch(fastimg.open(web.url))
