import builtins
import gc
import os
import re
import signal
import tempfile
import time
from importlib.util import find_spec

import pytest

# Before any Hugging Face import: tests use no real cache, login or Hub, but to fetch one public tokenizer.
os.environ.setdefault("CALLERS_HF_ENDPOINT", os.environ.get("HF_ENDPOINT", "https://huggingface.co"))
_home = tempfile.TemporaryDirectory(prefix="fastimg-tests-")
os.environ.update(HF_HOME=_home.name, HF_ENDPOINT="http://127.0.0.1:1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
for _name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_DATASETS_CACHE"):
    os.environ.pop(_name, None)

# Each test has its own cache, and the kernels should still be compiled only once.
os.environ.setdefault(
    "NUMBA_CACHE_DIR", os.path.join(os.path.dirname(os.path.dirname(__file__)), "build", "numba")
)

pytest.register_assert_rewrite("helpers", "parity")

import sample_stores  # noqa: E402

import fastimg  # noqa: E402
from fastimg.format import layout  # noqa: E402
from fastimg.system import this_run  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the few slow variants")
    parser.addoption(
        "--skip-absent",
        action="store_true",
        help="skip the tests that need an optional package that is not installed; by default they fail",
    )


# Each takes ten seconds or more, mostly to import a library, and a case that always runs takes the same path.
SLOW = (
    "test_between_processes[The tokenizer's vocabulary changes]",
    "test_between_processes[A tokenizer setting changes]",
    "test_batches_are_not_copied_and_kept_ones_never_change[False-spawn]",
    "test_batches_are_not_copied_and_kept_ones_never_change[False-forkserver]",
    "test_batches_are_not_copied_and_kept_ones_never_change[True-forkserver]",
    "test_it_is_small_and_runs_to_as_many_pictures_as_it_shows[2-where-the-time-goes]",
    "test_lightning_ddp",
    "test_real_processes[lightning()-16]",
    *(
        f"test_launchers_and_trainers[{name}]"
        for name in ("forkserver", "torchrun", "Accelerate", "Trainer", "Lightning")
    ),
)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.name in SLOW and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: make test ARGS=--slow runs it"))


def pytest_collection_finish():
    gc.freeze()  # else every full collection walks all of torch and the other libraries


def pytest_configure(config):
    if config.getoption("--skip-absent"):
        config.pluginmanager.register(SkipAbsent())


class StandIn:
    """Takes the place of whatever a test module imports from an absent package, and skips where it is used."""

    def __init__(self, package):
        self._package = package

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *_, **__):
        pytest.skip(f"needs {self._package}", allow_module_level=True)

    __mro_entries__ = __getitem__ = __call__


class SkipAbsent:
    """Skips single tests rather than whole files, as most files use torch or datasets in only a few."""

    OPTIONAL = """accelerate aiohttp albumentations cv2 dask datasets distributed h5py hatchling huggingface_hub
        lightning matplotlib moto nbclient nbformat pandas psutil pycocotools s3fs tensorstore timm torch torchdata
        torchvision transformers webdataset zarr"""

    def __init__(self):
        self.absent = {name for name in self.OPTIONAL.split() if find_spec(name) is None}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        real_import = builtins.__import__

        def importing(name, globals=None, *rest, **options):
            try:
                return real_import(name, globals, *rest, **options)
            except ImportError as error:
                # Only test modules get stand-ins: fastimg must see that the package is missing.
                package = getattr(error.__cause__ or error, "name", None)
                if package not in self.absent or not (globals or {}).get("__name__", "").startswith("test_"):
                    raise
                return StandIn(package)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(builtins, "__import__", importing)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.failed and call.excinfo:  # by its text, as the import may have failed in a subprocess
            error = call.excinfo.value
            named = re.findall(r"No module named \W+(\w+)", f"{error} {error.__cause__}")
            missing = self.absent.intersection(named)
            if (
                "pandas" not in item.function.__code__.co_names
            ):  # pyarrow imports it, and fastimg must do without
                missing -= {"pandas"}
            if missing:
                report.outcome = "skipped"
                report.longrepr = str(item.path), item.location[1] + 1, f"Skipped: needs {min(missing)}"
        return report


def pytest_unconfigure():
    _home.cleanup()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FASTIMG_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def own_run(monkeypatch):
    """Undoes `fastimg.accelerate()`, whose patches then hand every call on."""
    fresh = {"is_accelerated": False, "is_checked": False, "started": time.time(), "notices": {}}
    for name, value in fresh.items():
        monkeypatch.setattr(this_run, name, value)
    for name in ("FASTIMG_RUN", "PYTHONPATH"):
        monkeypatch.setenv(name, before := os.environ.get(name, ""))
        if not before:
            monkeypatch.delenv(name)
    this_run.images.clear()


@pytest.fixture
def accelerated():
    return fastimg.accelerate()


@pytest.fixture(params=["by content", "by stamp"])
def any_key(request, monkeypatch):
    """A file that has just been written is known only by its content."""
    if request.param == "by stamp":
        monkeypatch.setattr("fastimg.cache.image_files._SETTLING_SECONDS", 0)


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    """Waiting for the disk is most of a small conversion. The tests of crashes count the calls all the same."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("fastimg.network.retries._FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("FASTIMG_RETRY_SECONDS", "0.5")


@pytest.fixture
def ctrl_c():
    """A shell ignores SIGINT for the jobs that it runs in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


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


@pytest.fixture(scope="session")
def noise_stores(tmp_path_factory):
    """Images of many sizes, by their number of channels."""
    return {
        channels: sample_stores.noise_store(
            tmp_path_factory.mktemp("noise"), channels, sample_stores.NOISE_SIZES
        )
        for channels in (1, 2, 3, 4)
    }


@pytest.fixture(scope="session")
def rgb_store(tmp_path_factory):
    return sample_stores.noise_store(tmp_path_factory.mktemp("rgb"), 3, [(20, 24)] * 32)


@pytest.fixture(scope="session")
def picture_stores(tmp_path_factory):
    """Images of many sizes and contrasts, by their number of channels."""
    return {
        channels: sample_stores.picture_store(tmp_path_factory.mktemp("pictures"), channels)
        for channels in (1, 3)
    }


@pytest.fixture(scope="session")
def one_picture(tmp_path_factory):
    image = sample_stores.picture(1, (18, 21), 3)
    return sample_stores.store_of(tmp_path_factory.mktemp("picture"), {"image": [image]})


@pytest.fixture(scope="session")
def coco_folder(tmp_path_factory):
    sample_stores.write_coco(folder := tmp_path_factory.mktemp("coco"))
    return folder


@pytest.fixture(scope="session")
def coco_store(coco_folder):
    return sample_stores.store_of(coco_folder, coco_folder / "images", annotations=coco_folder / "coco.json")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub on loopback, with the dataset `owner/data`."""
    from helpers import serving
    from hub_server import DATA, Hub

    hub = Hub()
    hub.commit("owner/data", DATA)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with serving(hub.handler()) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        yield hub
