"""The patches of other libraries pass their self-tests, change nothing else, and can be done without."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import pixels, python
from parity import Passing, counting_kernels, difference, fetched, from_seed
from PIL import Image, ImageEnhance, ImageOps
from sample_stores import labelled_store
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms as T
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from fastimg import FastImageDataset
from fastimg.hooks import generators, loaders, patching, pillow

ROWS = 6
STEPS = T.Compose([T.RandomResizedCrop(16), T.ToTensor(), T.Normalize([0.4], [0.3])])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The libraries are patched by then."""
    store = labelled_store(tmp_path_factory.mktemp("patches"), ROWS, (24, 30, 3))
    fetched(Passing(FastImageDataset(store, transform=STEPS)))
    return store


def test_the_self_tests_pass_with_the_installed_libraries(store):
    assert patching._can_replace_code() and loaders.fetches_as_expected()
    assert pillow._Patched.works and pillow._WRAPS_GREY
    assert generators._KNOWS_TORCH and any(generators._PYTHON_STATE)
    assert any(generators._numpy_state(np.random.get_bit_generator()))


def test_a_patched_function_is_the_same_object_with_the_same_signature(store):
    assert "_fastimg_normalize" in F.normalize.__code__.co_names
    assert pickle.loads(pickle.dumps(F.normalize)) is F.normalize
    assert list(inspect.signature(F.normalize).parameters) == ["tensor", "mean", "std", "inplace"]
    assert ImageOps.solarize.__name__ == "solarize" and "threshold" in ImageOps.solarize.__doc__
    assert F.normalize(std=[2], mean=[1], tensor=torch.full((1, 1, 1), 5.0)).item() == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        torch.jit.script,
        lambda steps: torch.compile(steps, backend="eager", fullgraph=True),
        lambda steps: pickle.loads(pickle.dumps(steps)),
        copy.deepcopy,
    ],
)
def test_patched_steps_can_be_scripted_compiled_and_copied(store, change):
    steps = torch.nn.Sequential(T.ConvertImageDtype(torch.float32), v2.Normalize([0.5], [0.25]))
    assert change(steps)(torch.full((1, 2, 2), 255, dtype=torch.uint8)).tolist() == [[[2.0] * 2] * 2]


def test_other_datasets_run_no_kernel(store):
    images = [Image.fromarray(pixels(row, (24, 30, 3))) for row in range(ROWS)]

    class Own(Passing):
        def __getitem__(self, index):
            return STEPS(ImageEnhance.Color(ImageOps.invert(images[index])).enhance(0.5))

    with counting_kernels() as counts:
        actual = from_seed(0, lambda: fetched(Own(images)))
    assert difference(actual[0], from_seed(0, lambda: [Own(images)[row] for row in range(ROWS)])[0]) == 0
    assert not counts


@pytest.mark.parametrize("shape", ["an iterable", "no batches"])
def test_loaders_without_batches_of_indices_are_fused(store, shape):
    dataset = FastImageDataset(store, transform=STEPS)

    class Stream(IterableDataset):
        def __iter__(self):
            return (dataset[row] for row in range(ROWS))

    source, size = (Stream(), 1) if shape == "an iterable" else (dataset, None)
    with counting_kernels() as counts:
        actual, states = from_seed(0, lambda: list(DataLoader(source, size, generator=torch.Generator())))
    expected, their_states = from_seed(0, lambda: [dataset[row][0] for row in range(ROWS)])
    assert difference([image.reshape(3, 16, 16) for image, _ in actual], expected) == 0
    assert states == their_states and sum(counts) >= ROWS


def test_a_fused_tensor_has_its_pixels_for_code_that_torch_never_hears_of(store):
    def through_dlpack(tensor):
        return torch.from_numpy(np.from_dlpack(tensor.as_subclass(torch.Tensor)).copy())

    steps = v2.Compose([v2.CenterCrop(9), v2.ToImage(), through_dlpack])
    dataset = FastImageDataset(store, transform=steps)
    assert difference(fetched(dataset), [dataset[row] for row in range(ROWS)]) == 0
    assert "fused       ToImage" in dataset.explain()


def test_the_patches_leave_a_maps_cache_valid(store):
    python(f"""
import torch, fastimg
from PIL import Image, ImageOps
from PIL.ImageOps import invert
from torchvision import transforms as T
from torchvision.transforms.functional import pad

store, crop = fastimg.open({str(store.path)!r}), T.CenterCrop(9)
change = lambda row: {{"image": pad(invert(crop(Image.fromarray(row["image"]))), 1)}}
before = store.map(change, progress=False).path
list(torch.utils.data.DataLoader(fastimg.FastImageDataset(store, transform=lambda image: 0)))
assert hasattr(invert, "__wrapped__") and store.map(change, progress=False).path == before
""")


WITHOUT = """
import sys, torch, timm.data
from torchvision import transforms as T
from torchvision.transforms import functional as F
from fastimg.hooks import patching

real = patching.passes
patching.passes = lambda test: sys._getframe(1).f_globals["__name__"] not in sys.argv[2:] and real(test)

import fastimg
from parity import Passing, difference, from_seed

steps = T.Compose([T.RandomResizedCrop(16, interpolation=0), T.RandomHorizontalFlip(), T.ToTensor()])
own = lambda image: F.normalize(steps(F.pad(image.rotate(9), 1)), [0.4], [0.3])
for transform in steps, own, T.Compose([timm.data.RandomResizedCropAndInterpolation(9), steps]):
    dataset = fastimg.FastImageDataset(sys.argv[1], transform=transform)
    theirs, states = from_seed(0, lambda: torch.stack([dataset[row][0] for row in range(len(dataset))]))
    for source in dataset, Passing(dataset):
        loader = torch.utils.data.DataLoader(source, 99, generator=torch.Generator())
        ours, our_states = from_seed(0, lambda: next(iter(loader))[0])
        print(difference(ours, theirs), our_states == states)
"""


@pytest.mark.parametrize(
    "failing", [["generators", "patching", "pillow"], ["loaders", "pickling"]], ids=" ".join
)
def test_where_self_tests_fail_the_batches_are_the_same(store, failing, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", inspect.getfile(Passing).removesuffix("parity.py"))
    command = [sys.executable, "-c", WITHOUT, store.path, *(f"fastimg.hooks.{name}" for name in failing)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.stdout.splitlines() == ["0.0 True"] * 6, run.stderr
