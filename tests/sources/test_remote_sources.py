"""Sources behind real HTTP and S3 servers on loopback: what they cost, and what goes wrong on the way."""

import io
import random
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from http.server import SimpleHTTPRequestHandler
from multiprocessing import get_context
from urllib.parse import urlparse

import pyarrow as pa
import pytest
from file_server import Files
from helpers import (
    assert_rows,
    cli,
    convert,
    encode,
    hf_table,
    numbered_parquet,
    pack,
    pixels,
    rows_of,
    serving,
    tree,
    write_parquet,
)

import fastimg
from fastimg.errors import unsigned

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


@pytest.fixture
def web(tmp_path):
    """`web.answer(request)` may give a status and headers in place of the file."""
    numbered_parquet(tmp_path / "www" / "a.parquet")

    class Server(Files):
        folder, sent, asked, has_ranges = str(tmp_path / "www"), [], [], True
        answer = staticmethod(lambda _: None)

        def do_GET(self):
            self.asked.append(self.path)
            if not self.has_ranges:
                del self.headers["Range"]
            if (answer := self.answer(self)) is None:
                self.path = urlparse(self.path).path
                return super().do_GET()
            self.send_response(answer[0])
            for name, value in {**answer[1], "Content-Length": "0"}.items():
                self.send_header(name, value)
            return self.end_headers()

        do_HEAD = do_GET

        def send(self, path, start, stop):
            self.sent.append(stop - start)
            super().send(path, start, stop)

    with serving(Server) as Server.url:
        yield Server


@pytest.fixture
def clock(monkeypatch):
    """Pauses take no time, and are listed."""
    pauses = []

    class Time:
        monotonic, sleep = staticmethod(lambda: time.monotonic() + sum(pauses)), pauses.append

    monkeypatch.setattr("tenacity.time", Time)
    monkeypatch.setattr("tenacity.nap.time", Time)
    monkeypatch.setattr("fastimg.network.retries._FIRST_PAUSE_SECONDS", 0.1)
    monkeypatch.delenv("FASTIMG_RETRY_SECONDS")
    return pauses


def source_of(kind, side, folder):
    """Its rows lie in another order than the store's, and make many parts."""
    rows = random.Random(0).sample(range(count := 24_000 // side), count)
    files = {f"{'abc'[row % 3]}/{row}.png": encode(pixels(row, (side, side))) for row in rows}
    if kind == "parquet":
        return write_parquet(folder / "b.parquet", hf_table(list(files.values())), row_group_size=50)
    if kind == "arrow":
        with pa.ipc.new_stream(
            folder / "b.arrow", (table := hf_table(list(files.values()))).schema
        ) as stream:
            stream.write_table(table, max_chunksize=50)
        return folder / "b.arrow"
    return pack(folder / "b", files, kind)


@pytest.mark.parametrize("side", [40, 150])
@pytest.mark.parametrize(
    ("kind", "most"), [("tar", 2.1), ("tar.gz", 2.1), ("arrow", 2.1), ("zip", 1.2), ("parquet", 1.2)]
)
def test_what_a_source_costs(web, tmp_path, monkeypatch, kind, most, side):
    for module in ("trees.parts", "tables.parquet"):
        monkeypatch.setattr(f"fastimg.sources.{module}.PART_BYTES", 100_000)
    path = source_of(kind, side, tmp_path / "www")
    convert(path, tmp_path / "near")
    convert(f"{web.url}/{path.name}", tmp_path / "far")
    assert tree(tmp_path / "far") == tree(tmp_path / "near")
    assert len(web.sent) > 2 and 0.5 < sum(web.sent) / path.stat().st_size <= most


def test_a_server_that_ignores_ranges_sends_its_file_once(web, tmp_path, converted):
    web.has_ranges = False
    assert_rows(converted(f"{web.url}/a.parquet"), range(20))
    assert len(web.sent) == 2  # the first is cut short, as it only asks for the size


@pytest.mark.parametrize("what", ["source", "store"])
def test_a_minute_of_503_is_outlasted(web, tmp_path, converted, clock, what):
    convert(tmp_path / "www/a.parquet", tmp_path / "www/s")
    web.answer = staticmethod(lambda _: (503, {}) if len(web.asked) > 1 and sum(clock) < 60 else None)
    assert_rows(
        converted(f"{web.url}/a.parquet") if what == "source" else fastimg.open(f"{web.url}/s"), range(20)
    )
    assert 60 <= sum(clock) < 75


def test_retry_after_and_giving_up(web, converted, clock, monkeypatch):
    web.answer = staticmethod(lambda _: None if clock else (429, {"Retry-After": "33"}))
    assert_rows(converted(f"{web.url}/a.parquet"), range(20))
    assert clock == [33]
    web.answer = staticmethod(lambda _: (503, {}))
    monkeypatch.setenv("FASTIMG_RETRY_SECONDS", "20")
    with pytest.raises(fastimg.SourceError, match=r"a\.parquet: .*503.*after \d+ attempts"):
        converted(f"{web.url}/a.parquet")
    assert 20 <= sum(clock[1:]) < 31


@pytest.mark.parametrize(
    ("status", "message"),
    [(403, r"refused \(HTTP 403\).*storage_options="), (404, "does not exist|no store at")],
)
def test_a_refusal_comes_at_once(web, converted, clock, status, message):
    web.answer = staticmethod(lambda _: (status, {}))
    for attempt in (converted, fastimg.open):
        with pytest.raises(fastimg.Error, match=message):
            attempt(f"{web.url}/a.parquet")
    assert not clock


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_outage_is_no_reason_to_skip_rows(web, tmp_path, converted, monkeypatch, kind):
    path, decode = source_of(kind, 150, tmp_path / "www"), fastimg.conversion.job.Job._decode

    def decode_in_outage(*arguments):
        web.answer = staticmethod(lambda _: (503, {}))
        return decode(*arguments)

    monkeypatch.setattr("fastimg.conversion.job.Job._decode", decode_in_outage)
    with pytest.raises(fastimg.SourceError, match=r"^can't read .*503"):
        converted(f"{web.url}/{path.name}", on_error="skip")


def test_a_proxy_from_the_environment(web, tmp_path, converted, monkeypatch):
    convert(tmp_path / "www/a.parquet", tmp_path / "www/s")
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", web.url)
    assert_rows(converted("http://127.0.0.1:1/a.parquet"), range(20))
    assert_rows(fastimg.open("http://127.0.0.1:1/s"), range(20))
    assert all(path.startswith("http://127.0.0.1:1/") for path in web.asked)


def test_signed_urls(web, tmp_path, own_cache):
    queries = [f"?X-Amz-Credential=a%2Fb&X-Amz-Date={day}&X-Amz-Signature=s3cr%3At" for day in (1, 2)]
    web.answer = staticmethod(
        lambda own: None if own.command == "GET" and own.path.endswith(queries[0]) else (403, {})
    )
    convert(tmp_path / "www/a.parquet", tmp_path / "www/s")
    pack(tmp_path / "www/b", {"a/1.png": 1, "b/2.png": 2}, "tar")
    assert_rows(fastimg.load(f"{web.url}/s{queries[0]}"), range(20))
    assert len(fastimg.load(f"{web.url}/b.tar{queries[0]}", progress=False)) == 2
    first = fastimg.load(f"{web.url}/a.parquet{queries[0]}", progress=False)
    assert_rows(first, range(20))
    expired = queries.pop(0)
    assert fastimg.load(f"{web.url}/a.parquet{queries[0]}").path == first.path
    assert not any(b"s3cr" in content for content in tree(own_cache).values())
    with pytest.raises(fastimg.SourceError, match=r"a\.parquet: access was refused") as refusal:
        fastimg.load(f"{web.url}/a.parquet{expired}")
    assert "s3cr" not in str(refusal.value)
    assert (
        unsigned("http://h/get?id=3&se=9&sig=x, http://h/get?sp=3") == "http://h/get?id=3, http://h/get?sp=3"
    )


def test_storage_options_reach_a_source_on_s3(s3, tmp_path, converted):
    import json

    import s3fs

    files = {f"{'abc'[row % 3]}/{row}.png": row for row in range(9)}
    for kind in ("folder", "tar"):
        path = pack(tmp_path / "b", files, kind)
        s3fs.S3FileSystem(**s3).put(str(path), f"data/{path.name}", recursive=True)
        convert(path, near := tmp_path / f"near-{kind}")
        url = f"s3://data/{path.name}"
        assert tree(converted(url, storage_options=s3).path) == tree(near)
        assert tree(fastimg.load(url, storage_options=s3, progress=False).path) == tree(near)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        convert(url, "s3://data/out", storage_options=s3, source_storage_options=s3, executor=pool)
    assert tree(converted("s3://data/out", storage_options=s3).path) == tree(near)
    assert len(fastimg.FastImageDataset("s3://data/out", storage_options=s3)) == 9
    done = cli("convert", url, tmp_path / "by-cli", "--storage-options", json.dumps(s3))
    assert tree(tmp_path / "by-cli") == tree(near), done.stderr


@pytest.fixture
def pages(tmp_path):
    """Folders as a web server lists them. It drops the connection `pages.drops[path]` times."""
    pack(
        tmp_path / "www",
        {f"{name}/{name}%.png": n for n, name in enumerate(("hot dog", "r&b #1", "éclair"))},
        "folder",
    )

    class Pages(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path / "www")

        def log_message(self, *_):
            pass

        def do_GET(self):
            self.drops[self.path] -= 1
            if self.drops[self.path] < 0:
                super().do_GET()

        def list_directory(self, path):
            page = super().list_directory(path).read()
            return io.BytesIO(
                page.replace(b"<!DOCTYPE HTML>", b'<a href="?C=N">').replace(
                    b'<html lang="en">', b'<a href="../x/">'
                )
            )

    Pages.drops = Counter()
    with serving(Pages) as Pages.url:
        yield Pages


@pytest.mark.parametrize("pattern", ["", "*/*.png", "**/*.png"])
def test_a_listing_is_complete_or_an_error(pattern, pages, tmp_path, converted, clock):
    pages.drops["/hot%20dog/"] = 4
    assert rows_of(converted(f"{pages.url}/{pattern}")) == rows_of(converted(tmp_path / "www"))
    assert clock
    pages.drops["/hot%20dog/"] = 10**6
    with pytest.raises(fastimg.SourceError, match=r"can't read .*hot%20dog"):
        converted(f"{pages.url}/{pattern}", on_error="skip")
