import copy
import multiprocessing
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import (
    CLASSES,
    assert_same,
    encode,
    hf_table,
    image_array,
    numbered_parquet,
    pixels,
    python,
    varied,
    write_parquet,
)
from idx_files import as_torchvision
from parity import assert_equal
from PIL import Image, ImageDraw
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    TensorDataset,
    default_collate,
    random_split,
)
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2
from user_code import WithIndex, no_collate, reversed_collate

import fastimg
from fastimg import FastImageDataset

ROWS = 50


@pytest.fixture
def store(tmp_path, converted):
    return converted(numbered_parquet(tmp_path / "a.parquet", ROWS))


@pytest.fixture
def mnist(tmp_path):
    images = np.stack([pixels(row) for row in range(ROWS)])
    return as_torchvision(images, np.arange(ROWS) % 3, tmp_path, transform=transforms.PILToTensor())


def batches(dataset, epochs=1, **options):
    loader = DataLoader(dataset, batch_size=16, generator=torch.Generator().manual_seed(0), **options)
    return [batch for _ in range(epochs) for batch in loader]


def one_batch(dataset, rows, **options):
    return next(iter(DataLoader(dataset, batch_sampler=[rows], **options)))


def test_items_are_torchvisions(store, mnist):
    dataset, mnist.transform = FastImageDataset(store.path, split="train"), None
    assert list(dataset) == list(mnist)
    assert dataset[-1] == dataset[np.int64(ROWS - 1)] == dataset[torch.tensor(ROWS - 1)] == mnist[-1]
    assert (dataset.classes, dataset.class_to_idx["cat"]) == (CLASSES, 2)
    assert_equal(dataset.targets, mnist.targets)
    assert_same(dataset.data, mnist.data)
    assert_equal(dataset.data.float().mean(), mnist.data.float().mean())
    assert_same(dataset.data[3].numpy(), pixels(3))
    for index in (ROWS, -ROWS - 1, 2**80, "image", [1]):
        with pytest.raises(IndexError):
            dataset[index]


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
@pytest.mark.parametrize("image_type", ["pil", "tensor", "numpy"])
@pytest.mark.parametrize("options", [{}, {"as_dict": True}, {"target": None}, {"target": "box"}])
def test_the_batch_shortcut_equals_collating_items(
    tmp_path, converted, any_shards, channels, image_type, options
):
    table = hf_table(
        [encode(pixels(row, (6, 5, *channels))) for row in range(40)],
        name=list(map(str, range(40))),
        weight=np.arange(40, dtype=np.float32),
        small=np.arange(40, dtype=np.uint8),
        box=pa.array([[row, 1] for row in range(40)], pa.list_(pa.int16(), 2)),
    )
    dataset = FastImageDataset(
        converted(write_parquet(tmp_path / "a.parquet", table)), image_type=image_type, **options
    )
    rows = [39, 0, -2, 17, 17]
    ours, theirs = (
        one_batch(dataset, rows),
        default_collate(copy.deepcopy([dataset[row] for row in rows])),
    )
    assert type(ours) is type(theirs)
    if options.get("as_dict"):
        assert ours.pop("name") == theirs.pop("name")
    assert_equal(ours, theirs)


def test_later_batches_are_checked_as_the_first_is(store, mnist):
    dataset, last = FastImageDataset(store), len(store) - 1
    for rows in ([0, last], [last, 0], [1, -1], [2, np.int8(3), torch.tensor(4)], (5, 6)):
        assert one_batch(dataset, rows)[1].tolist() == [mnist[row][1] for row in rows]
    for bad in (last + 1, -last - 2, 2**63, 2**64, 1.0, None):
        with pytest.raises(fastimg.Error):
            one_batch(dataset, [0, bad])
    dataset.target_transform = lambda target: target + 1
    assert one_batch(dataset, [0])[1].item() == mnist[0][1] + 1


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers(store, mnist, method):
    dataset = FastImageDataset(store)
    dataset.targets[3] = mnist.targets[3] = 77
    options = {"shuffle": True, "epochs": 2, "num_workers": 2, "persistent_workers": True}
    assert_equal(batches(dataset, multiprocessing_context=method, **options), batches(mnist, **options))
    dataset.targets[3] = 5
    assert dataset[3][1] == 5


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_pin_memory(store, mnist, monkeypatch):
    dataset = FastImageDataset(store, image_type="tensor")
    assert_equal(batches(dataset, pin_memory=True), batches(mnist))
    # With no accelerator torch skips pinning, so walk an uncollated batch as it would.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1)
    pinned = torch.utils.data._utils.pin_memory.pin_memory(one_batch(dataset, [4, 2], collate_fn=no_collate))
    assert_equal([row[0] for row in pinned], [mnist[4][0] + 1, mnist[2][0] + 1])


def test_random_split_concat_and_distributed_sampler(store, mnist):
    def run(dataset):
        part = random_split(dataset, [30, 20], torch.Generator().manual_seed(1))[0]
        sampler = DistributedSampler(dataset, num_replicas=3, rank=1)
        return [
            batches(part),
            batches(ConcatDataset([dataset, part]), shuffle=True),
            batches(dataset, sampler=sampler),
        ]

    assert_equal(run(FastImageDataset(store)), run(mnist))


def assigning(batch):
    batch[0] = (batch[0][0], 99)
    return default_collate(batch)


def editing(batch):
    batch[0][0].zero_()
    return default_collate(batch)


def sorting(batch):
    batch.sort(key=lambda sample: sample[1])
    return default_collate(batch)


@pytest.mark.parametrize("transform", [None, transforms.PILToTensor()])
@pytest.mark.parametrize(
    "collate_fn",
    [
        *(assigning, editing, sorting, reversed_collate, no_collate),
        lambda batch: tuple(zip(*batch, strict=True)),
        lambda batch: default_collate(batch[1:] + batch + [batch.pop()]),
        lambda batch: default_collate([sample for sample in batch if sample[1]]),
    ],
)
def test_custom_collate(store, mnist, collate_fn, transform):
    dataset = FastImageDataset(store, transform=transform, image_type="pil" if transform else "tensor")
    assert_equal(batches(dataset, collate_fn=collate_fn), batches(mnist, collate_fn=collate_fn))


def test_uncollated_batches_cross_processes(store, mnist):
    ours = batches(FastImageDataset(store, image_type="tensor"), collate_fn=no_collate, num_workers=1)
    assert_equal(ours, batches(mnist, collate_fn=no_collate))


def test_subclasses_and_wrappers_are_never_skipped(store, mnist):
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return (*self.inner[index], index)

    expected = batches(Wrapper(mnist))
    for dataset in (
        WithIndex(store),
        Wrapper(FastImageDataset(store)),
        torch.utils.data.Subset(WithIndex(store), range(ROWS)),
    ):
        assert_equal(batches(dataset), expected)
    assert_equal(batches(FastImageDataset(store, batched=False)), batches(mnist))


@pytest.mark.parametrize("channels", [(), (3,), (4,)])
def test_editing_a_sample_changes_nothing_else(tmp_path, converted, channels):
    store = converted(
        numbered_parquet(tmp_path / "a.parquet", 2, make=lambda row: pixels(row, (6, 5, *channels)))
    )
    image = FastImageDataset(store)[0][0]
    image.load()[0, 0] = 0
    image.frombytes(bytes(len(image.tobytes())))
    ImageDraw.Draw(image).line((0, 0, 4, 4))
    FastImageDataset(store, image_type="tensor")[0][0].add_(1)
    FastImageDataset(store, image_type="numpy", transform=lambda array: torch.from_numpy(array).add_(1))[0]
    for image_type in ("pil", "tensor", "numpy"):
        for tensor in batches(FastImageDataset(store, image_type=image_type))[0]:
            tensor.add_(1)
    FastImageDataset(store).targets.add_(1)
    for view in (FastImageDataset(store, image_type="numpy")[0][0], FastImageDataset(store).data):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1
    assert_same(store[0]["image"], pixels(0, (6, 5, *channels)))
    assert store[0]["label"] == 0


def test_targets_can_be_edited_and_copies_are_independent(store):
    dataset = FastImageDataset(store)
    assert len(pickle.dumps(dataset)) < 2000
    dataset[0]
    dataset.targets[dataset.targets == 2] = -1
    subset, other = dataset.select(dataset.targets < 0), dataset.with_transform(np.asarray)
    dataset.targets = list(range(100, 100 + ROWS))
    assert [label for _, label in subset] == [-1] * 16
    assert_same(subset[0][0], pixels(2))
    assert (other[2][1], type(other[2][0]), type(dataset[2][0])) == (-1, np.ndarray, Image.Image)
    assert batches(pickle.loads(pickle.dumps(dataset)))[0][1].tolist() == list(range(100, 116))
    for name in ("data", "targets"):
        with pytest.raises(fastimg.Error, match="select"):
            setattr(dataset, name, getattr(dataset, name)[:5])


def test_transforms_assigned_later_take_effect(store, mnist):
    dataset = FastImageDataset(store)
    batches(dataset)
    for data in (dataset, mnist):
        data.transform, data.target_transform = transforms.ToTensor(), lambda label: label + 1
    assert_equal(batches(dataset), batches(mnist))


def test_batch_transform(store):
    def prepare(batch):
        return {"pixel_values": [np.array(image) for image in batch["image"]], "labels": batch["label"]}

    dataset = FastImageDataset(store, batch_transform=prepare)
    assert list(dataset[4]) == ["pixel_values", "labels"]
    assert_same(batches(dataset)[0]["pixel_values"], store[:16]["image"])


def test_a_mask_is_the_target(tmp_path, converted):
    table = pa.table(
        {"img": image_array([encode(pixels(0, (6, 5, 3)))]), "mask": image_array([encode(pixels(1))])}
    )
    store = converted(write_parquet(tmp_path / "a.parquet", table))
    image, mask = FastImageDataset(store, transform=transforms.ToTensor())[0]
    assert (image.shape, mask) == ((3, 6, 5), Image.fromarray(pixels(1)))
    image, mask = FastImageDataset(store, transforms=v2.RandomHorizontalFlip(1))[0]
    assert isinstance(mask, tv_tensors.Mask)
    assert_same(mask[0], pixels(1)[:, ::-1])


@pytest.mark.parametrize("name", ["labels", "fine_label", "cls"])
@pytest.mark.parametrize("values", [[-1, -100], ["a", "b"], [None, 1]])
def test_columns_are_found_and_labels_kept(tmp_path, converted, name, values):
    table = pa.table({"id": [5, 6], "observation.image": image_array([encode(pixels(0))] * 2), name: values})
    dataset = FastImageDataset(converted(write_parquet(tmp_path / "a.parquet", table)))
    assert [label for _, label in dataset] == list(dataset.targets) == values


def test_errors_say_what_to_do(tmp_path, converted):
    images = image_array([encode(varied(row)) for row in range(2)])
    source = write_parquet(
        tmp_path / "a.parquet", pa.table({"left": images, "right": images, "cls": [0, 1], "y": [0, 1]})
    )
    with pytest.raises(fastimg.Error, match="no image column; its columns are 'cls'"):
        FastImageDataset(converted(source, columns=["cls"]))
    with pytest.raises(fastimg.Error, match=r"'left', 'right'.*image="):
        FastImageDataset(converted(source))
    with pytest.raises(fastimg.Error, match=r"'cls', 'y'.*target="):
        FastImageDataset(converted(source), image="left")
    with pytest.raises(fastimg.Error, match=r"row 0 has .*3.*4.*row 1 has .*4.*5.*Resize"):
        batches(FastImageDataset(converted(source), image="left", target="y"))


@pytest.mark.parametrize(
    ("arguments", "options", "advice"),
    [
        (
            (),
            {"train": True, "download": True},
            'split="train" in place of train=True; and leave out download=',
        ),
        ((), {"train": False}, 'split="test"'),
        ((False,), {}, 'split="test"'),
        ((transforms.ToTensor(),), {}, "pass a transform as transform="),
    ],
)
def test_arguments_left_over_from_torchvision_get_advice(arguments, options, advice):
    source = np.zeros((4, 8, 8), np.uint8), [0, 1, 0, 1]  # it has no splits, so any name would be taken
    with pytest.raises(fastimg.UsageError, match=advice):
        FastImageDataset(source, *arguments, **options)


def test_a_subset_by_nonzero(store, mnist):
    """ImageFolder takes such indices, since a list does."""
    dataset, rows = FastImageDataset(store), (mnist.targets == 1).nonzero()
    subset, expected = Subset(dataset, rows), batches(Subset(mnist, rows[:, 0]))
    assert subset[2] == dataset[7]
    assert_equal(batches(subset), expected)
    assert_equal(list(fastimg.Loader(subset, 16)), expected)
    assert sorted(fastimg.ChunkShuffleSampler(subset)) == list(range(len(rows)))
    with pytest.raises(IndexError):
        batches(Subset(dataset, rows + ROWS))


def test_data_has_the_tensor_methods_whose_names_numpy_uses_too(store, mnist):
    data = FastImageDataset(store).data
    for use in (
        lambda data: data.view(data.size(0), -1),
        lambda data: data[0].view((-1,)),
        lambda data: data.flatten(1),
        lambda data: data.flatten(start_dim=1),
    ):
        assert_equal(use(data), use(mnist.data))
    assert data.size() == mnist.data.size()
    assert len(TensorDataset(data, mnist.targets)) == ROWS

    data.view(-1).zero_()  # a copy
    assert_same(data.flatten(), mnist.data.numpy().flatten())
    assert_same(data.view(np.int8), mnist.data.numpy().view(np.int8))
    assert data.size == pickle.loads(pickle.dumps(data.size)) == mnist.data.numel()


def test_kernels_are_loaded_before_workers_fork(store):
    python(f"""
import fastimg, torch
from torchvision import transforms as T
from fastimg.augment.kernels import jit
flip = T.RandomVerticalFlip()
steps = T.Compose([T.RandomCrop(4), lambda image: flip(image), T.ToTensor()])

class Applying(torch.utils.data.ConcatDataset):
    def __getitem__(self, index):
        return steps(super().__getitem__(index)[0])

def loaded_after(workers, **options):
    dataset = Applying([fastimg.FastImageDataset({store.path!r}, **options)])
    list(torch.utils.data.DataLoader(dataset, 8, num_workers=workers))
    return jit.address_of.cache_info().currsize

assert loaded_after(1, fuse=False) == 0
assert 0 < loaded_after(1) == loaded_after(0)
""")


def test_an_assigned_store_is_served_with_its_own_labels(store, converted):
    dataset = FastImageDataset(store)
    dataset[0], batches(dataset), dataset.targets
    dataset.store = store.select([4, 8])
    assert (dataset[0][1], dataset.targets.tolist(), batches(dataset)[0][1].tolist()) == (1, [1, 2], [1, 2])
    dataset.store = converted({"image": [pixels(0)], "label": ["yak"]}, classes=["ox", "yak"])
    assert (dataset.classes, dataset[0][1]) == (["ox", "yak"], 1)
    dataset.targets[0] = 0
    with pytest.raises(fastimg.UsageError, match=r"edited.*select"):
        dataset.store = store


@pytest.mark.parametrize(
    "edit", [lambda n: n * 2, lambda n: f"class {n}", lambda n: [n, 0.5], lambda n: [n] * n]
)
def test_edited_targets_follow_a_selection(store, edit):
    dataset = FastImageDataset(store, transform=transforms.PILToTensor())
    dataset.targets = [edit(row) for row in range(ROWS)]
    rows, chosen = [7, 3, 40], dataset.select([7, 3, 40])
    for samples in (list(chosen), one_batch(chosen, [0, 1, 2], collate_fn=list)):
        for (image, target), row in zip(samples, rows, strict=True):
            assert_same(image[0], pixels(row))
            assert np.asarray(target).tolist() == edit(row)


def test_a_mask_follows_the_image_beside_a_label(converted):
    store = converted({"image": [pixels(1)], "label": [2], "mask": [pixels(1) % 4]})
    (sample,) = FastImageDataset(store, transforms=v2.RandomHorizontalFlip(1), target="label", as_dict=True)
    assert sample["label"] == 2
    assert_same(sample["image"], pixels(1)[:, ::-1])
    assert_same(sample["mask"][0], pixels(1)[:, ::-1] % 4)
