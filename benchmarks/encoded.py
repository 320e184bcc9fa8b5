"""Stores of originals and of JPEGs: speed against loaders that serve JPEGs, size, downloads and predictions."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import fastimg
from benchmarks import jpeg_process, mnist_data, photo_data, tables
from benchmarks.large import served
from benchmarks.peers import drain
from benchmarks.recipe_steps import TO_TENSOR
from benchmarks.timing import Measured, fastest, interleaved, print_machine, print_target, ratio
from fastimg.system.machine import usable_cores

TRAINING = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *TO_TENSOR])
SIDE = photo_data.SHORTER_SIDE
ORIGINAL, JPEG, RAW = '`pixels="original"`', f'`pixels="jpeg", resize={SIDE}`', f"`resize={SIDE}`, raw"
# Each with its options, and what it is for.
FORMS = {
    RAW: ({"resize": SIDE}, "The fastest, where it fits the disk or memory"),
    JPEG: ({"pixels": "jpeg", "resize": SIDE}, "A small disk, or a remote store"),
    ORIGINAL: ({"pixels": "original"}, "The source's exact pixels, at its size"),
    "No option: raw": ({}, "Exact pixels, for small images"),
}
MODEL = "hf_hub:timm/resnet18.a1_in1k"
LINK_BYTES = 100e6
_TABLES = ("peers", "small", "remote", "forms")


def epochs(dataset, batch_size, worker_counts):
    """An epoch for each worker count, with the workers started."""
    loaders = {
        workers: DataLoader(dataset, batch_size, True, num_workers=workers, persistent_workers=workers > 0)
        for workers in worker_counts
    }
    for loader in loaders.values():
        next(iter(loader)) if loader.num_workers else drain(loader)
    return {workers: partial(drain, loader) for workers, loader in loaders.items()}


def epoch_of(process, count):
    started = time.perf_counter()
    print(file=process.stdin, flush=True)
    images = int(process.stdout.readline())
    return Measured((time.perf_counter() - started) * count / images)


def with_image_folder(corpus, stores):
    """The set-ups of each store, and of `ImageFolder`."""
    cores, size = usable_cores(), jpeg_process.BATCH
    sides = {
        form: epochs(fastimg.FastImageDataset(path, transform=TRAINING), size, (0, cores))
        for form, path in stores.items()
    }
    sides["`ImageFolder`"] = epochs(ImageFolder(corpus, TRAINING), size, (cores, 2 * cores))
    return sides


def form_speeds(corpus, stores, rounds):
    times = fastest(with_image_folder(corpus, stores), rounds)[0]
    return {form: tables.factor(ratio(times, "`ImageFolder`", form)[0]) for form in stores}


def against_peers(corpus, store, work, arguments):
    cores, sides = usable_cores(), with_image_folder(corpus, {ORIGINAL: store})
    photo_data.make_tar(corpus, work / "photos.tar")
    with ExitStack() as stack:
        for name in jpeg_process.LIBRARIES:
            python = arguments.python if name == "DALI" else sys.executable
            for threads in (cores,) if name == "FFCV" else (cores, 2 * cores):  # it allows no more
                command = [python, jpeg_process.__file__, name, corpus, work, str(threads)]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                process = stack.enter_context(
                    subprocess.Popen(command, env=os.environ | {"PYTHONPATH": "."}, **pipes)
                )
                stack.callback(process.kill)
                if "ready\n" in process.stdout:
                    sides.setdefault(name, {})[threads] = partial(epoch_of, process, arguments.count)
        times = fastest(sides, arguments.rounds)[0]
    rows = [
        [
            name,
            tables.rate(times[name], arguments.count),
            tables.speed(times, name, ORIGINAL) * (name != ORIGINAL),
        ]
        for name in times
    ]
    tables.show("encoded", ["500×375 JPEGs", "img/s", "fastimg's speed"], rows)
    print_target("originals against ImageFolder", ratio(times, "`ImageFolder`", ORIGINAL)[0], least=3.5)
    if gains := [ratio(times, name, ORIGINAL)[0] for name in jpeg_process.LIBRARIES if name in times]:
        print_target("originals against the fastest loader", min(gains), least=1.5)


def small_pngs(work, arguments):
    images, labels = mnist_data.read_idx_folder(mnist_data.find_data(arguments.idx)[0])
    theirs = mnist_data.as_hugging_face(images[:20_000], labels[:20_000])
    fastimg.convert(theirs, work / "small", pixels="original", progress=False)
    to_tensor, cores = T.ToTensor(), usable_cores()
    theirs.set_transform(lambda rows: rows | {"image": list(map(to_tensor, rows["image"]))})
    sides = {
        ORIGINAL: epochs(fastimg.FastImageDataset(work / "small", transform=to_tensor), 256, (0, cores)),
        "Hugging Face": epochs(theirs, 256, (0, cores)),
    }
    times = fastest(sides, arguments.rounds)[0]
    rows = [
        [
            name,
            tables.rate(times[name], len(theirs)),
            tables.speed(times, name, ORIGINAL) * (name != ORIGINAL),
        ]
        for name in times
    ]
    tables.show("encoded-small", ["28×28 PNGs, `ToTensor`", "img/s", "fastimg's speed"], rows)


def first_epochs(stores, work, arguments):
    def epoch(url, memory):
        with tempfile.TemporaryDirectory(dir=work) as cache, mock.patch.dict(os.environ, FASTIMG_CACHE=cache):
            started = time.perf_counter()
            dataset = fastimg.FastImageDataset(url, transform=TRAINING)
            drain(fastimg.Loader(dataset, jpeg_process.BATCH, "chunks", memory=memory))
            return Measured(time.perf_counter() - started)

    warnings.filterwarnings("ignore", ".*grouped by")  # the corpus is sorted by class
    rows = []
    next(iter(fastimg.Loader(fastimg.FastImageDataset(stores[RAW], transform=TRAINING))))  # loads the kernels
    with served(work, 0, LINK_BYTES) as top:
        for title, share in ("A tenth of the store", 10), ("The whole store", 1):
            cases = {}
            for form in (RAW, JPEG):
                memory = fastimg.open(stores[form])["image"].spec.data.stored_bytes // share
                cases[form] = partial(epoch, f"{top}/{stores[form].name}", memory)
            times = interleaved(cases, arguments.rounds if share > 1 else 1)
            rates = [tables.rate(own, arguments.count) for own in times.values()]
            rows.append([title, *rates, tables.speed(times, RAW, JPEG)])
            print_target(
                f"a first epoch from JPEG; the window: {title.lower()}",
                ratio(times, RAW, JPEG)[0],
                least=4,
            )
    tables.show("encoded-remote", ["Window", "Raw, img/s", '`"jpeg"`, img/s', "Speed"], rows)


@torch.inference_mode()
def predictions(corpus, stores, count):
    """For each form: the share of photos that keep `ImageFolder`'s top class, and the mean KL divergence."""
    import timm

    model = timm.create_model(MODEL, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))

    def inputs(dataset):
        return next(
            iter(DataLoader(Subset(dataset, range(0, len(dataset), len(dataset) // count)), 2 * count))
        )[0]

    def predicted(images):
        return torch.cat([model(batch) for batch in images.split(32)]).log_softmax(1)

    expected, results = predicted(theirs := inputs(ImageFolder(corpus, transform))), {}
    for form, path in stores.items():
        ours = inputs(fastimg.FastImageDataset(path, transform=transform))
        found = expected if torch.equal(ours, theirs) else predicted(ours)
        same = (found.argmax(1) == expected.argmax(1)).float().mean()
        results[form] = [
            f"{same:.0%}",
            tables.rounded(float((expected.exp() * (expected - found)).sum(1).mean()), 2),
        ]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--python", default=sys.executable, help="one with DALI")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=_TABLES, default=_TABLES)
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "pillow", "simplejpeg")
    corpus = photo_data.corpus(arguments.photos, arguments.count)
    with tempfile.TemporaryDirectory() as temporary:
        work, stores, sizes = Path(temporary), {}, {}
        for number, (form, (options, _)) in enumerate(FORMS.items()):
            if "forms" not in arguments.only and not options:  # the largest, which only that table needs
                continue
            stores[form] = work / f"{number}.zarr"
            sizes[form] = fastimg.convert(corpus, stores[form], progress=False, **options).store_bytes
        source = sum(path.stat().st_size for path in corpus.glob("*/*"))
        print_target("originals against their source", sizes[ORIGINAL] / source, most=1.05)
        print_target("raw against JPEG, in size", sizes[RAW] / sizes[JPEG], least=5)
        if "peers" in arguments.only:
            against_peers(corpus, stores[ORIGINAL], work, arguments)
        if "small" in arguments.only:
            small_pngs(work, arguments)
        if "remote" in arguments.only:
            first_epochs(stores, work, arguments)
        if "forms" not in arguments.only:
            return
        gains = form_speeds(corpus, stores, arguments.rounds)
        moved = predictions(corpus, stores, min(arguments.count, 400))
    head = ["Options", "For", "KB a photo", "Speed", "Same top class", "Divergence"]
    rows = [
        [form, use, tables.rounded(sizes[form] / arguments.count / 1000), gains[form], *moved[form]]
        for form, (_, use) in FORMS.items()
    ]
    tables.show("forms", head, rows)


if __name__ == "__main__":
    main()
