import os
import tempfile

import pytest

# Before any Hugging Face import: tests use no real cache, login or Hub, but to fetch one public tokenizer.
os.environ.setdefault("CALLERS_HF_ENDPOINT", os.environ.get("HF_ENDPOINT", "https://huggingface.co"))
_home = tempfile.TemporaryDirectory(prefix="fastimg-tests-")
os.environ.update(HF_HOME=_home.name, HF_ENDPOINT="http://127.0.0.1:1", HF_HUB_DISABLE_TELEMETRY="1")
for _name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_DATASETS_CACHE"):
    os.environ.pop(_name, None)

# Each test has its own cache, and the kernels should still be compiled only once.
os.environ.setdefault(
    "NUMBA_CACHE_DIR", os.path.join(os.path.dirname(os.path.dirname(__file__)), "build", "numba")
)

import fastimg  # noqa: E402
from fastimg.format import layout  # noqa: E402


def pytest_unconfigure():
    _home.cleanup()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FASTIMG_CACHE", str(folder))
    return folder


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(layout, "SIZING", layout.Sizing(chunk_bytes=256, shard_bytes=1024))


@pytest.fixture(params=["one shard", "many shards"])
def any_shards(request):
    if request.param == "many shards":
        request.getfixturevalue("small_shards")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """An S3 server with the bucket `data`. Gives the options that reach it."""
    import s3fs
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "a", "secret": "b"}
    bucket = s3fs.S3FileSystem(**options)
    bucket.mkdir("data")
    yield options
    bucket.rm("data", recursive=True)  # all servers of one process share their buckets
    server.stop()


@pytest.fixture
def converted(tmp_path):
    """Converts a source to a new path, and opens it. The last report is `converted.report`."""

    def run(source, **options):
        path = tempfile.mkdtemp(dir=tmp_path) + "/store.zarr"
        run.report = fastimg.convert(source, path, progress=False, **options)
        return fastimg.open(path, next(iter(run.report.splits)))

    return run
