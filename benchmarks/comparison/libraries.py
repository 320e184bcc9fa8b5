"""Each library: how it converts a corpus, and the ways in which it can serve an epoch. The fastest way counts."""

import itertools
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import torch
import torchvision
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import fastimg
from benchmarks import disk, peers, photo_data
from benchmarks.comparison.corpora import PADDING, decoded
from fastimg.format.folder import start_writing_back
from fastimg.system.machine import usable_cores

CORES = usable_cores()


class Library:
    name: str
    package: str
    converts = True
    is_limit = False
    uses_files_of = None

    def __init__(self, corpus, folder):
        self.corpus, self.folder = corpus, folder

    def files(self):
        return self.folder

    def prepare(self):
        """What is done once on a machine, and so is not timed."""

    def convert(self):
        """From the corpus's source into `folder`."""

    def items(self):
        """A function from a row to its decoded image and label, or None."""

    def setups(self, augmented):
        """By name, functions that make an iterable of shuffled batches."""
        return {f"{n} workers": partial(self.loader, augmented, n) for n in (0, CORES)}

    def cold_setups(self):
        return self.setups(False)


class Fastimg(Library):
    name, package = "fastimg, Loader", "fastimg"
    make = fastimg.Loader

    def prepare(self):
        """Compiles the kernels."""
        self.convert(limit=self.corpus.batch_size)
        for augmented in (False, True):
            peers.drain(self.setups(augmented)["default"]())

    def convert(self, limit=None):
        resize = photo_data.SHORTER_SIDE if self.corpus.is_photos else None
        fastimg.convert(self.corpus.source, self.folder / "store", resize=resize, limit=limit, progress=False)

    def items(self):
        return fastimg.open(self.folder / "store").__getitem__

    def dataset(self, augmented):
        transform = self.corpus.transform(True) if augmented else None
        return fastimg.FastImageDataset(self.folder / "store", transform=transform)

    def setups(self, augmented):
        return {"default": lambda: self.make(self.dataset(augmented), self.corpus.batch_size, shuffle=True)}

    def cold_setups(self):
        return {
            "chunks": lambda: fastimg.Loader(self.dataset(False), self.corpus.batch_size, "chunks", chunks=64)
        }


class FastimgInDataLoader(Fastimg):
    name, uses_files_of = "fastimg, DataLoader", Fastimg
    make = DataLoader

    def items(self):
        return self.dataset(False).__getitem__

    def cold_setups(self):
        dataset = self.dataset(False)
        sampler = fastimg.ChunkShuffleSampler(dataset, 64)
        return {"chunks": lambda: DataLoader(dataset, self.corpus.batch_size, sampler=sampler)}


class Torchvision(Library):
    name = package = "torchvision"
    converts = False

    def files(self):
        return self.corpus.source if self.corpus.is_photos else self.folder

    def convert(self):
        if not self.corpus.is_photos:  # its MNIST and CIFAR downloads unpack to raw arrays
            np.savez(self.folder / "arrays.npz", *self.corpus.arrays)

    def dataset(self, transform=None):
        if self.corpus.is_photos:
            return torchvision.datasets.ImageFolder(self.corpus.source, transform)
        images, labels = np.load(self.folder / "arrays.npz").values()
        is_grey = images.shape[3] == 1
        # The classes themselves, without their check that the files are the official ones.
        dataset = object.__new__(torchvision.datasets.MNIST if is_grey else torchvision.datasets.CIFAR10)
        torchvision.datasets.VisionDataset.__init__(dataset, transform=transform)
        dataset.data = torch.from_numpy(images[..., 0]) if is_grey else images
        dataset.targets = torch.from_numpy(labels) if is_grey else labels.tolist()
        return dataset

    def items(self):
        return self.dataset().__getitem__

    def loader(self, augmented, workers):
        dataset = self.dataset(self.corpus.transform(augmented))
        return DataLoader(dataset, self.corpus.batch_size, shuffle=True, num_workers=workers)


class HuggingFace(Library):
    name, package = "Hugging Face", "datasets"

    def convert(self):
        """Into its Arrow files, which keep the images encoded."""
        import datasets

        datasets.disable_progress_bars()
        if self.corpus.is_photos:
            columns = dict(
                zip(("image", "label"), map(list, zip(*self.corpus.files(), strict=True)), strict=True)
            )
            table = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
        else:
            table = datasets.Dataset(pa.parquet.read_table(self.corpus.source))
        table.save_to_disk(self.folder)

    def dataset(self):
        import datasets

        return datasets.load_from_disk(self.folder)

    def items(self):
        return self.dataset().__getitem__

    def loader(self, augmented, workers):
        steps = self.corpus.transform(augmented)
        dataset = self.dataset().with_transform(
            lambda rows: {**rows, "image": list(map(steps, rows["image"]))}
        )
        return DataLoader(dataset, self.corpus.batch_size, shuffle=True, num_workers=workers)


class _Decoding:
    def __init__(self, corpus):
        self._files = corpus.files()

    def __len__(self):
        return len(self._files)

    def __getitem__(self, row):
        return decoded(self._files[row][0]), self._files[row][1]


def _decoded_blocks(corpus):
    """Arrays of images and labels, decoded on every core."""
    files, step = corpus.files(), 4 * corpus.batch_size
    with multiprocessing.Pool(CORES) as pool:
        images = pool.imap(decoded, [file for file, _ in files], corpus.batch_size // 4)
        for start in range(0, len(files), step):
            labels = np.array([label for _, label in files[start : start + step]])
            yield slice(start, start + step), np.stack([next(images) for _ in labels]), labels


class Ffcv(Library):
    name, package = "FFCV", "ffcv"

    def convert(self):
        from ffcv.fields import IntField, NDArrayField

        if self.corpus.is_photos:
            peers.ffcv_write_photos(self.folder / "data.beton", self.corpus.source)
        else:
            fields = {"image": NDArrayField(np.dtype("uint8"), self.corpus.shape), "label": IntField()}
            peers.ffcv_write(self.folder / "data.beton", _Decoding(self.corpus), fields)

    def setups(self, augmented):
        counts = (
            {CORES} if augmented or self.corpus.is_photos else {1, CORES}
        )  # small copies may not gain from more
        return {f"{n} threads": partial(self.loader, augmented, n) for n in sorted(counts)}

    def loader(self, augmented, threads):
        from ffcv import transforms as F
        from ffcv.fields.decoders import NDArrayDecoder, SimpleRGBImageDecoder

        corpus, path = self.corpus, self.folder / "data.beton"
        if corpus.is_photos and augmented:
            return peers.ffcv_photos(path, corpus.batch_size, threads)
        steps = [SimpleRGBImageDecoder() if corpus.is_photos else NDArrayDecoder(), F.ToTensor()]
        if augmented:
            normalize = F.NormalizeImage(*(255 * np.array(own) for own in corpus.statistics), np.float32)
            shift = F.RandomTranslate(PADDING, (0,) * corpus.shape[2])
            steps = [steps[0], shift, F.RandomHorizontalFlip(), normalize, F.ToTensor(), F.ToTorchImage()]
            if corpus.shape[2] == 1:  # its own step takes only RGB, so this follows its CIFAR example
                scaled = (255 * np.array(own) for own in corpus.statistics)
                steps.remove(normalize)
                steps += [F.Convert(torch.float32), torchvision.transforms.Normalize(*scaled, inplace=True)]
        return peers.ffcv_loader(path, corpus.batch_size, steps, threads)


class _RawArrays(Library):
    """Reads a batch of raw rows at a time, and leaves augmenting to torch."""

    worker_context = None

    def __getitem__(self, rows):
        images, labels = map(torch.as_tensor, self.read(rows))
        return self.corpus.augment_batch(images) if self.augmented else images, labels

    def items(self):
        return lambda row: self.read([row])

    def loader(self, augmented, workers):
        batches = type(self)(self.corpus, self.folder)
        batches.augmented = augmented
        rows = BatchSampler(RandomSampler(range(self.corpus.count)), self.corpus.batch_size, drop_last=False)
        spawned = {"multiprocessing_context": self.worker_context, "persistent_workers": True}
        options = spawned if workers and self.worker_context else {}
        return DataLoader(batches, None, sampler=rows, num_workers=workers, **options)

    _opened = None

    @property
    def data(self):
        if self._opened is None:
            self._opened = self.open()
        return self._opened


class TurboLoader(Library):
    name, package = "TurboLoader", "turboloader"

    def convert(self):
        """Arrays for plain epochs. Its own format for photos is written, untimed, when it is first needed."""
        shape = (self.corpus.count, *self.corpus.shape)
        images = np.lib.format.open_memmap(self.folder / "images.npy", "w+", np.uint8, shape)
        labels = np.empty(self.corpus.count, np.int64)
        for rows, images[rows], labels[rows] in _decoded_blocks(self.corpus):  # noqa: B007
            pass
        np.save(self.folder / "labels.npy", labels)

    def setups(self, augmented):
        import turboloader

        corpus = self.corpus
        if augmented and corpus.is_photos:
            tar, table = (self.folder.with_name(name) for name in ("turbo.tar", "turbo.tbl"))
            if not tar.exists():
                photo_data.make_tar(corpus.source, tar)
            return {"its own format": partial(peers.turboloader_photos, table, tar, corpus.batch_size)}
        arrays = [np.load(self.folder / f"{name}.npy", "r") for name in ("images", "labels")]
        batches = turboloader.ArrayDataLoader(*arrays, batch_size=corpus.batch_size, shuffle=True)
        if augmented:  # it has no padded crop
            return {
                "torch augments": lambda: _Mapped(
                    batches, lambda pixels: corpus.augment_batch(torch.as_tensor(pixels))
                )
            }
        return {"arrays": lambda: batches}


class _Mapped:
    def __init__(self, batches, function):
        self._batches, self._function = batches, function

    def __iter__(self):
        return ((self._function(images), labels) for images, labels in self._batches)


class Tensordict(_RawArrays):
    name = package = "tensordict"

    def convert(self):
        from tensordict import MemoryMappedTensor, TensorDict

        count, empty = self.corpus.count, MemoryMappedTensor.empty
        columns = {
            "image": empty((count, *self.corpus.shape), dtype=torch.uint8),
            "label": empty((count,), dtype=torch.int64),
        }
        data = TensorDict(columns, [count]).memmap_like(str(self.folder))
        for rows, images, labels in _decoded_blocks(self.corpus):
            data["image"][rows], data["label"][rows] = torch.from_numpy(images), torch.from_numpy(labels)

    def open(self):
        from tensordict import TensorDict

        return TensorDict.load_memmap(str(self.folder))

    def items(self):
        return self.data.__getitem__

    def read(self, rows):
        batch = self.data[torch.as_tensor(rows)]
        return batch["image"], batch["label"]


class Lance(_RawArrays):
    name, package = "Lance", "pylance"
    worker_context = "spawn"  # it is not safe to fork

    def convert(self):
        import lance

        kind = pa.binary(int(np.prod(self.corpus.shape)))
        schema = pa.schema([("image", kind), ("label", pa.int64())])
        batches = (
            pa.record_batch(
                [pa.Array.from_buffers(kind, len(labels), [None, pa.py_buffer(images)]), labels],
                schema=schema,
            )
            for _, images, labels in _decoded_blocks(self.corpus)
        )
        first = next(batches)  # forks the decoders before Lance starts its threads
        lance.write_dataset(
            pa.RecordBatchReader.from_batches(schema, itertools.chain([first], batches)),
            self.folder / "data.lance",
        )

    def open(self):
        import lance

        return lance.dataset(self.folder / "data.lance")

    def read(self, rows):
        table = self.data.take(sorted(rows))
        images = (
            table["image"].chunk(0) if table["image"].num_chunks == 1 else table["image"].combine_chunks()
        )
        size = images.type.byte_width
        pixels = np.frombuffer(images.buffers()[1], np.uint8, len(rows) * size, images.offset * size)
        return pixels.reshape(-1, *self.corpus.shape), table["label"].to_numpy()


class Zarr(_RawArrays):
    name, package = "plain zarr", "zarr"

    def convert(self):
        import zarr

        corpus, blocks = self.corpus, _decoded_blocks(self.corpus)
        first, group = next(blocks), zarr.create_group(self.folder)
        rows = (
            1 if corpus.is_photos else 4 * corpus.batch_size
        )  # about the megabyte that its guide advises, or an image
        shape, chunks = (corpus.count, *corpus.shape), (rows, *corpus.shape)
        images = group.create_array("image", shape=shape, dtype="uint8", chunks=chunks, compressors=None)
        labels = group.create_array(
            "label", shape=shape[:1], dtype="int64", chunks=shape[:1], compressors=None
        )
        for place, images[place], labels[place] in itertools.chain([first], blocks):  # noqa: B007
            pass

    def open(self):
        import zarr

        group = zarr.open_group(self.folder, mode="r")
        return group["image"], group["label"][:]

    def items(self):
        return lambda row: (self.data[0][row], self.data[1][row])

    def read(self, rows):
        return self.data[0].oindex[sorted(rows)], self.data[1][sorted(rows)]


def _litdata_row(row):
    import litdata

    image = decoded(row[0])
    is_photo = isinstance(row[0], str)  # its guide advises JPEG for those
    return litdata.Image(array=image, quality=95, format="jpeg") if is_photo else image, row[1]


class LitData(Library):
    name, package = "LitData", "litdata"

    def convert(self):
        import litdata

        options = {"chunk_bytes": "64MB", "num_workers": CORES, "start_method": "fork", "verbose": False}
        os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = (
            f"{self.folder}-work"
        )
        litdata.optimize(_litdata_row, self.corpus.files(), str(self.folder), **options)

    def dataset(self, **options):
        import litdata

        return litdata.StreamingDataset(str(self.folder), **options)

    def items(self):
        return self.dataset().__getitem__

    def loader(self, augmented, workers):
        import litdata

        def collate(rows):
            images, labels = zip(*rows, strict=True)
            images = (
                torch.stack(images).permute(0, 2, 3, 1)
                if self.corpus.is_photos
                else torch.from_numpy(np.stack(images))
            )
            return self.corpus.augment_batch(images) if augmented else images, torch.tensor(labels)

        options = {"batch_size": self.corpus.batch_size, "num_workers": workers, "collate_fn": collate}
        return litdata.StreamingDataLoader(self.dataset(shuffle=True, drop_last=False), **options)


class Limit(Library):
    """What the machine needs just to move the bytes: no shuffle, no decoding, no augmenting."""

    name, package = "the machine's limit", "numpy"
    is_limit = True

    def convert(self):
        """Writing that many bytes."""
        block = np.random.default_rng(0).integers(
            0, 256, (self.corpus.batch_size, *self.corpus.shape), np.uint8
        )
        with open(self.folder / "pixels", "wb") as file:
            for start in range(0, self.corpus.count, len(block)):
                file.write(block[: self.corpus.count - start])
                start_writing_back(file)

    def pixels(self):
        return np.fromfile(self.folder / "pixels", np.uint8).reshape(-1, *self.corpus.shape)

    def items(self):
        return self.pixels().__getitem__

    def setups(self, augmented):
        return {
            f"{n} threads": partial(_Copying, self.pixels(), self.corpus, augmented, n)
            for n in sorted({1, CORES})
        }

    def cold_setups(self):
        return {"direct reads": lambda: _OneStep(partial(disk.read_at_once, self.folder), self.corpus.count)}


class _OneStep:
    def __init__(self, work, count):
        self._work, self._count = work, count

    def __iter__(self):
        self._work()
        yield range(self._count), None


class _Copying(_OneStep):
    """memcpy into a batch that is used again, or for augmented epochs, widening a batch's worth to float32."""

    def __init__(self, pixels, corpus, augmented, threads):
        def copy(thread):
            for start in range(thread * corpus.batch_size, len(pixels), threads * corpus.batch_size):
                rows = pixels[start : start + corpus.batch_size].reshape(-1)[: len(batches[thread])]
                batches[thread][: len(rows)] = rows

        size = corpus.batch_size * int(np.prod(corpus.augmented_shape if augmented else corpus.shape))
        batches = [np.zeros(size, np.float32 if augmented else np.uint8) for _ in range(threads)]
        pool = ThreadPoolExecutor(threads)
        super().__init__(lambda: list(pool.map(copy, range(threads))), len(pixels))


LIBRARIES = [
    Fastimg,
    FastimgInDataLoader,
    Torchvision,
    HuggingFace,
    Ffcv,
    TurboLoader,
    Tensordict,
    LitData,
    Lance,
    Zarr,
    Limit,
]
