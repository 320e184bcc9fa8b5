"""Unfused steps and other code of the user's: run once for each sample, in torchvision's order, with its generators."""

import random
import threading

import numpy as np
import pytest
import torch
from helpers import pixels
from parity import is_fused
from torch import get_rng_state, manual_seed
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.transforms import v2

from fastimg import FastImageDataset, Loader

ROWS = 32


@pytest.fixture
def store(converted):
    """Each mask equals its image."""
    images = [pixels(row, (12, 12)) for row in range(ROWS)]
    return converted({"image": images, "mask": images})


def from_both_loaders(dataset):
    """Each batch twice, as the first batch may teach the dataset something."""
    return [batch for kind in (DataLoader, Loader) for batch in kind(dataset, ROWS // 2)]


def test_calls_come_in_torchvisions_order(store):
    def run(fuse):
        calls = []

        def noting(name):
            return lambda image: calls.append((name, int(np.asarray(image).sum()))) or image

        steps = [
            T.CenterCrop(9),
            noting("first"),
            T.Pad(1),
            T.PILToTensor(),
            noting("second"),
            T.CenterCrop(4),
        ]
        options = {"transform": T.Compose(steps), "target_transform": noting("target"), "fuse": fuse}
        return from_both_loaders(FastImageDataset(store, **options)), calls

    (ours, our_calls), (theirs, their_calls) = run(True), run(False)
    assert our_calls == their_calls
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_shared_draw_keeps_image_and_mask_together(store):
    class Paired:
        def image(self, picture):
            self.flips = random.random() < 0.5
            return self.mask(picture)

        def mask(self, picture):
            return T.functional.hflip(picture) if self.flips else picture

    paired = Paired()
    steps = {"transform": T.Compose([T.CenterCrop(8), paired.image, T.PILToTensor()])}
    steps["target_transform"] = T.Compose([T.CenterCrop(8), paired.mask, T.PILToTensor()])
    assert all(torch.equal(*batch) for batch in from_both_loaders(FastImageDataset(store, **steps)))


def test_unfused_random_steps_keep_torchvisions_draws(store):
    steps = T.Compose([T.CenterCrop(9), T.RandomPerspective(), T.ToTensor(), T.Normalize([0.5], [0.5])])
    results = []
    for fuse in (True, False):
        torch.manual_seed(0)
        results.append(
            list(DataLoader(FastImageDataset(store, transform=steps, target=None, fuse=fuse), 8, True))
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_step_may_fill_one_buffer_again_and_again(store, kind):
    buffer = kind(np.zeros((1, 12, 12) if kind is torch.tensor else (12, 12), np.uint8))

    def fill(image):
        buffer[:] = kind(np.array(image))
        return buffer

    dataset = FastImageDataset(store, transform=v2.Compose([fill, v2.ToImage(), v2.ToDtype(torch.float32)]))
    assert all(torch.equal(images, masks.float()) for images, masks in from_both_loaders(dataset))


def test_a_step_may_return_another_kind_of_image_each_time(store):
    def varying(image):
        return [image, T.PILToTensor()(image), image.convert("RGB")][image.getpixel((0, 0)) % 3]

    steps = v2.Compose([varying, v2.Grayscale(), v2.ToImage(), v2.CenterCrop(5)])
    ours, theirs = (
        from_both_loaders(FastImageDataset(store, transform=steps, target=None, fuse=fuse))
        for fuse in (True, False)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def replays():
    """Ways to note the state of torch's generator, each of which returns a way to restore it."""

    def by_seed(seeding):
        seed = random.randrange(2**31)
        seeding(seed)
        return lambda: seeding(seed)

    def by_state(getting):
        state = getting()
        return lambda: torch.set_rng_state(state)

    return [
        lambda: by_seed(torch.manual_seed),
        lambda: by_seed(manual_seed),
        lambda: by_seed(torch.default_generator.manual_seed),
        lambda: by_state(torch.get_rng_state),
        lambda: by_state(get_rng_state),
        lambda: by_state(torch.default_generator.get_state),
    ]


@pytest.mark.parametrize("note", replays())
def test_replaying_the_generator_gives_a_mask_its_images_crop(store, note):
    crop, restore = T.Compose([T.RandomCrop(5), T.RandomHorizontalFlip(), T.PILToTensor()]), []

    class Replaying(FastImageDataset):
        def __getitem__(self, index):
            again = note()
            image, mask = super().__getitem__(index)
            again()
            return image, crop(mask)

    in_steps = FastImageDataset(
        store,
        transform=T.Compose([lambda image: restore.append(note()) or image, crop]),
        target_transform=lambda mask: (restore.pop()(), crop(mask))[1],
    )
    for dataset in (Replaying(store, transform=crop), in_steps):
        assert all(torch.equal(*batch) for batch in from_both_loaders(dataset))
        assert is_fused(dataset)


def test_a_loader_on_another_thread_never_rewinds_the_main_threads_generators(store):
    inside, drawn = threading.Semaphore(0), threading.Semaphore(0)

    def waiting(image):
        inside.release()
        assert drawn.acquire(timeout=60)
        return image

    def draw():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def reseed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    loader = Loader(FastImageDataset(store.select([0, 1, 2]), transform=waiting), seed=0)
    reseed()
    expected = [draw() for _ in range(4)]
    reseed()
    thread, draws = threading.Thread(target=list, args=(loader,)), []
    thread.start()
    for _ in range(3):
        assert inside.acquire(timeout=60)
        draws.append(draw())
        drawn.release()
    thread.join()
    assert [*draws, draw()] == expected


def test_a_collate_fn_gets_a_real_list(store):
    def checking(samples):
        assert type(samples) is list
        return torch.stack(samples) if isinstance(samples[0], torch.Tensor) else len(samples)

    paired, lone = (FastImageDataset(store, transform=T.ToTensor(), target=name) for name in ("mask", None))
    assert list(DataLoader(paired + paired, 64, collate_fn=checking)) == [64]
    torch.testing.assert_close(list(DataLoader(lone, 9, collate_fn=checking)), list(DataLoader(lone, 9)))


@pytest.mark.parametrize(
    "edit",
    [
        lambda samples: samples.reverse(),
        lambda samples: samples.pop(),
        lambda samples: samples[1].zero_(),
        lambda samples: [sample.unsqueeze_(0) for sample in samples],
        lambda samples: [sample.transpose_(1, 2) for sample in samples],
    ],
)
def test_a_collate_fn_may_edit_lone_images_before_default_collate(store, edit):
    def editing(samples):
        edit(samples)
        return torch.utils.data.default_collate(samples)

    ours, theirs = (
        list(
            DataLoader(
                FastImageDataset(store, None, T.ToTensor(), target=None, fuse=fuse), 8, collate_fn=editing
            )
        )
        for fuse in (True, False)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"target": None}, {"as_dict": True, "channels_last": True}])
def test_editing_a_collated_batch_leaves_the_samples_alone(converted, options):
    def twice(samples):
        first = torch.utils.data.default_collate(samples)
        kept = [tensor.clone() for tensor in tree_leaves(first)]
        for tensor in tree_leaves(first):
            tensor += 1
        return kept, tree_leaves(torch.utils.data.default_collate(samples)), samples[0]

    store = converted({"image": [pixels(row, (5, 5, 3)) for row in range(8)], "label": range(8)})
    dataset = FastImageDataset(store, transform=T.ToTensor(), **options)
    for kind in (DataLoader, Loader):
        first, second, sample = next(iter(kind(dataset, 4, collate_fn=twice)))
        torch.testing.assert_close((second, sample), (first, dataset[0]), rtol=0, atol=0)
