"""Concatenations and subclasses stay fused, and give what they would give sample by sample."""

import random
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
from helpers import pixels
from parity import assert_equal, is_fused, largest_difference
from sample_stores import labelled_store
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate
from torchvision import transforms as T
from torchvision.transforms import v2
from user_code import WithIndex

from fastimg import FastImageDataset, Loader

ROWS = 24
FIXED = T.Compose([T.CenterCrop(6), T.ToTensor()])
RANDOM = T.Compose([T.RandomCrop(6), T.ToTensor()])
Pair = namedtuple("Pair", "image label")


@pytest.fixture
def store(tmp_path):
    return labelled_store(tmp_path, ROWS, (30, 30, 3))


def one_by_one(dataset, order, size):
    return [
        default_collate([dataset[row] for row in order[at : at + size]]) for at in range(0, len(order), size)
    ]


def random_member(rng, store, depth=0):
    transform = rng.choice(
        [FIXED, FIXED, T.Compose([T.Resize((6, 6)), T.ToTensor(), T.Normalize([0.5], [2])])]
    )
    kind = rng.choice(
        ["plain"] * 4 + ["offset", "user", "unfused", "foreign"] + ["subset", "sum"] * (depth < 2)
    )
    if kind == "subset":
        inner = random_member(rng, store, depth + 1)
        rows = rng.choices(range(-len(inner), len(inner)), k=9)
        return Subset(inner, rng.choice([list, np.array, torch.tensor])(rows))
    if kind == "sum":
        return ConcatDataset([random_member(rng, store, depth + 1) for _ in range(2)])
    if kind == "foreign":
        return [(torch.full((3, 6, 6), float(row)), row) for row in range(5)]
    options = {
        "plain": {"transform": transform},
        "offset": {"transform": transform, "target_transform": lambda label: label + 100},
        "user": {"transform": T.Compose([lambda image: image.rotate(90), transform])},
        "unfused": {"transform": transform, "fuse": False},
    }[kind]
    return FastImageDataset(store.select(rng.sample(range(ROWS), rng.randint(1, ROWS))), **options)


def test_any_concatenation_equals_its_samples(store):
    rng = random.Random(0)
    for _ in range(60):
        first, second, third = (
            FastImageDataset(store, transform=FIXED),
            *(random_member(rng, store) for _ in "ab"),
        )
        summed, size = first + second + third, rng.choice([1, 7, 50])
        order = rng.choices(range(-len(summed), len(summed)), k=30)
        expected = one_by_one(summed, order, size)
        assert_equal(list(DataLoader(summed, size, sampler=order)), expected)
        assert_equal(list(Loader(ConcatDataset([first, second, third]), size, sampler=order)), expected)


def test_members_may_differ_in_every_way(store, converted):
    named = converted({"image": [pixels(row, (8, 8, 3)) for row in range(4)], "label": list("abcd")})
    plain, large = FastImageDataset(store, transform=FIXED), FastImageDataset(store, transform=T.ToTensor())
    summed = plain + large + FastImageDataset(named, transform=FIXED, as_dict=True)
    order = [0, 30, 49, 1, 50]
    for ours in (
        *DataLoader(summed, 5, sampler=order, collate_fn=list),
        *Loader(summed, 5, sampler=order, collate_fn=list),
    ):
        assert repr(ours) == repr([summed[row] for row in order])
    with pytest.raises(RuntimeError, match="equal size"):
        list(DataLoader(plain + large, 48))
    with pytest.raises(IndexError):
        list(DataLoader(summed, sampler=[len(summed)]))
    untransformed = FastImageDataset(store) + FastImageDataset(store, image_type="tensor")
    assert_equal(
        next(iter(DataLoader(untransformed, 48)))[0][20:28], next(iter(Loader(untransformed, 48)))[0][20:28]
    )
    assert_equal(list(Loader(plain + TensorDataset(torch.ones(0)), 9)), list(Loader(plain, 9)))


def test_user_code_in_members_runs_in_the_batchs_order(store):
    seen = []
    first, second = (
        FastImageDataset(
            store, transform=FIXED, target_transform=lambda label, name=name: seen.append(name) or label
        )
        for name in "ab"
    )
    list(DataLoader(first + second, 4, sampler=[0, 30, 1, 31]))
    assert seen == list("abab")


def test_subclasses_of_wrappers_are_never_skipped(store):
    class Negated(ConcatDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)[1]

    class Forwarding:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return -self.inner[index][1]

    class Batched(FastImageDataset):
        def __getitems__(self, indices):
            return [-self[index][1] for index in indices]

    dataset = FastImageDataset(store, transform=FIXED)
    for wrapped in (Negated([dataset]), Forwarding(dataset + dataset), Batched(store)):
        for kind in (DataLoader, Loader):
            assert next(iter(kind(wrapped, 3))).tolist() == [0, -1, -2]


def subclass(body):
    class Own(FastImageDataset):
        def __getitem__(self, index):
            self.calls = getattr(self, "calls", 0) + 1
            return body(super().__getitem__, index, self)

    return Own


def doubling(get, index, _):
    image, label = get(index)
    return image.mul_(2), image, label


def reshaping(get, index, _):
    return get(index)[0].unsqueeze_(0), index


def relabelling(get, index, dataset):
    dataset.targets[index] = 100 + index
    return get(index)


def toggling(get, index, dataset):
    dataset.transform = T.PILToTensor()
    whole = get(index)[0]
    dataset.transform = FIXED
    return whole, get(index)[0]


def resizing(get, index, dataset):
    dataset.transform = dataset.own = getattr(dataset, "own", None) or T.Compose(
        [T.CenterCrop(6), T.ToTensor()]
    )
    dataset.own.transforms[0].size = (index % 3 + 2,) * 2
    return get(index)[0].sum(), get(index)[0].shape[-1]


BODIES = {
    "adds the index": lambda get, index, _: (*get(index), index, f"name {index}"),
    "makes a dict": lambda get, index, _: dict(zip(("x", "y"), get(index), strict=True)),
    "a named tuple": lambda get, index, _: Pair(*get(index)),
    "the image alone": lambda get, index, _: get(index)[0],
    "twice": lambda get, index, _: ([get(index)[0], get(index)[0]], index),
    "sometimes many": lambda get, index, _: [get(index) for _ in range(1 + index % 5)][-1],
    "other rows": lambda get, index, _: (*get(index * 7 % ROWS), *get(-1), *get(np.int64(index))),
    "never": lambda get, index, _: index,
    "new values": lambda get, index, _: (get(index)[0] + index, index),
    "edits in place": doubling,
    "reshapes in place": reshaping,
}


@pytest.mark.parametrize(
    "body",
    [*BODIES.values(), relabelling, toggling, resizing],
    ids=[*BODIES, "relabelling", "toggling", "resizing"],
)
def test_a_subclass_gives_its_own_samples(store, body):
    order = random.Random(0).choices(range(ROWS), k=20)
    for make in (DataLoader, Loader, lambda own, *rest, **how: Loader(ConcatDataset([own]), *rest, **how)):
        dataset = subclass(body)(store, transform=FIXED)
        with torch._tensor_str.printoptions(profile="full"):
            expected = repr(one_by_one(subclass(body)(store, transform=FIXED), order, 8))
            assert repr(list(make(dataset, 8, sampler=order))) == expected
        assert dataset.calls == len(order)
        assert body is BODIES["never"] or is_fused(dataset)


def test_a_subclass_with_unfused_steps_masks_and_indices_of_its_own(store, converted):
    user = T.Compose([T.CenterCrop(9), lambda image: image.rotate(90), FIXED])
    masks = converted({"image": store["image"][:], "mask": store["image"][:][..., 0] % 4})
    joint = v2.Compose([v2.Resize(9), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    for dataset in (
        WithIndex(store, transform=user, target_transform=float),
        WithIndex(masks, transforms=joint),
    ):
        assert_equal(list(DataLoader(dataset, 7)), one_by_one(dataset, range(ROWS), 7))

    scaled = subclass(lambda get, index, _: get(index[0])[0] * index[1])(store, transform=FIXED)
    batches = [[(3, 0.5), (4, 2.0)], [(0, 1.0)]]
    for kind in (DataLoader, Loader):
        assert_equal(list(kind(scaled, batch_sampler=batches)), one_by_one(scaled, sum(batches, []), 2))  # noqa: RUF017


def test_every_call_draws_anew_and_an_item_keeps_torchvisions_draws(store):
    views = subclass(lambda get, index, _: [get(index)[0], get(index)[0], get(0)[0]])
    dataset = views(store.select([0] * 8), transform=RANDOM)
    for loader in (DataLoader(dataset, 4), Loader(dataset, 4, seed=0)):
        images = [image for _ in range(2) for batch in loader for view in batch for image in view]
        assert max(Counter(image.numpy().tobytes() for image in images).values()) <= 3
        assert len({image.numpy().tobytes() for image in images}) > 40
    torch.manual_seed(0)
    item = dataset[1]
    torch.manual_seed(0)
    assert_equal(item, [RANDOM(T.ToPILImage()(store["image"][0].copy())) for _ in range(3)])


def test_a_sample_that_the_subclass_keeps_is_not_part_of_the_batch(store):
    kept = {}
    for keep in (lambda image: image, lambda image: image[1].numpy()):

        def caching(get, index, _, keep=keep):
            image, label = get(index)
            kept[index] = keep(image)
            return image, label

        for images, _ in DataLoader(subclass(caching)(store, transform=FIXED), 4):
            assert images.any()
            images.zero_()
        assert all(kept[index].any() for index in range(ROWS))


def test_after_the_first_batch_samples_are_written_where_the_batch_needs_them(store):
    addresses = []

    def noting(get, index, _):
        views = [get(index)[0], T.Normalize([1], [2])(get(index)[0])]
        addresses.append([view.data_ptr() for view in views])
        return {"views": views, "label": index}

    for kind in (DataLoader, Loader):
        for number, batch in enumerate(kind(subclass(noting)(store, transform=RANDOM), 5)):
            places = [[view.data_ptr() for view in views] for views in zip(*batch["views"], strict=True)]
            assert places == addresses or not number
            addresses.clear()


def test_a_subclass_may_skip_rows_that_fail(converted):
    store = converted(
        {"image": [pixels(row, (4 if row == 2 else 9, 9)) for row in range(6)], "label": range(6)}
    )

    def skipping(get, index, _):
        try:
            return get(index)
        except ValueError:
            return get(index + 1)

    for kind in (DataLoader, Loader):
        assert next(iter(kind(subclass(skipping)(store, transform=RANDOM), 6)))[1].tolist() == [
            0,
            1,
            3,
            3,
            4,
            5,
        ]
        with pytest.raises(IndexError):
            list(kind(WithIndex(store, transform=RANDOM), sampler=[6]))


def test_a_transform_may_be_a_property(store):
    class Switching(FastImageDataset):
        is_training = True
        transform = property(lambda self: FIXED if self.is_training else None, lambda self, _: None)

    dataset = Switching(store)
    for dataset.is_training, side in ((True, 6), (False, 30), (True, 6)):
        assert (
            default_collate([dataset[0]])[0].shape[-1] == next(iter(DataLoader(dataset)))[0].shape[-1] == side
        )


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_subsets_of_subsets(store, kind):
    dataset = FastImageDataset(store, transform=FIXED)
    subset = Subset(Subset(dataset, kind([9, -1, 4, 4, 0])), kind([-2, 1, 0]))
    assert_equal(list(DataLoader(subset, 2)), one_by_one(dataset, [4, ROWS - 1, 9], 2))
    assert is_fused(dataset)


def test_a_sequential_within_a_choice(store):
    inner = torch.nn.Sequential(T.RandomVerticalFlip(), T.RandomInvert())
    steps = T.Compose([T.RandomCrop(6), T.PILToTensor(), T.RandomApply([inner])])
    assert largest_difference(FastImageDataset(store, transform=steps)) == 0
