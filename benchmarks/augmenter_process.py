"""One augmentation library on decoded photos. It needs only NumPy and that library, so it may have its own Python.

Usage: LIBRARY RECIPE PHOTOS.npy CORES. It prints the library's version, then runs an epoch for each line of input
and answers with a line.
Each side is spared what a training loop would still need: stacking, and sending results between processes.
"""

import importlib
import multiprocessing
import sys

import numpy as np

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BATCH = 64
# Without the first two, each result would get fresh pages from the system.
ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "OMP_NUM_THREADS": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
}


def steps(A, recipe):
    """augrs has Albumentations' interface."""
    if recipe == "jitter":
        own = [A.RandomResizedCrop(size=(224, 224)), A.HorizontalFlip(), A.ColorJitter(0.4, 0.4, 0.4, 0, p=1)]
    else:
        own = [
            A.RandomResizedCrop(size=(224, 224), scale=(0.2, 1)),
            A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur(sigma_limit=(0.1, 2), p=0.5),
            A.HorizontalFlip(),
        ]
    return A.Compose([*own, A.Normalize(MEAN, STD)])


def batches(photos):
    return np.random.default_rng().permutation(len(photos))[: len(photos) // BATCH * BATCH].reshape(-1, BATCH)


def augrs(recipe, photos, cores):
    import augrs

    transform = steps(augrs, recipe)

    def epoch():
        for rows in batches(photos):
            transform.augment_batch([photos[row] for row in rows], num_threads=cores)

    return epoch


_inherited = {}


def _one_by_one(rows):
    for row in rows:
        _inherited["transform"](image=_inherited["photos"][row])


def in_processes(transform, photos, cores):
    _inherited.update(transform=transform, photos=photos)
    pool = multiprocessing.get_context("fork").Pool(cores)
    return lambda: pool.map(_one_by_one, batches(photos), 1)


def augrs_in_processes(recipe, photos, cores):
    import augrs

    return in_processes(steps(augrs, recipe), photos, cores)


def albumentations(recipe, photos, cores):
    import albumentations
    import cv2

    cv2.setNumThreads(0)
    return in_processes(steps(albumentations, recipe), photos, cores)


def dali(recipe, photos, cores):
    from nvidia.dali import fn, pipeline_def, types

    def source():
        while True:
            yield from ([photos[row] for row in rows] for rows in batches(photos))

    def twist(images, hue):
        factors = {
            name: fn.random.uniform(range=(0.6, 1.4)) for name in ("brightness", "contrast", "saturation")
        }
        return fn.color_twist(images, hue=fn.random.uniform(range=(-hue, hue)) if hue else 0.0, **factors)

    def chance(share):
        return fn.random.coin_flip(probability=share, dtype=types.BOOL)

    @pipeline_def(batch_size=BATCH, num_threads=cores, device_id=None, enable_conditionals=True)
    def pipeline():
        images = fn.external_source(source, layout="HWC", no_copy=True)
        images = fn.random_resized_crop(
            images, size=224, random_area=(0.08 if recipe == "jitter" else 0.2, 1)
        )
        if recipe == "jitter":
            images = twist(images, 0)
        else:
            if chance(0.8):
                images = twist(images, 36)
            if chance(0.2):
                images = fn.saturation(images, saturation=0.0)
            if chance(0.5):
                images = fn.gaussian_blur(images, sigma=fn.random.uniform(range=(0.1, 2)))
        mean, deviation = (np.multiply(values, 255).tolist() for values in (MEAN, STD))
        return fn.crop_mirror_normalize(images, mean=mean, std=deviation, mirror=fn.random.coin_flip())

    built = pipeline(prefetch_queue_depth=1)
    return lambda: [built.run() and None for _ in range(len(photos) // BATCH)]


def dali_as_torchvision(recipe, photos, cores):
    """Its stand-in for torchvision's v2, which takes one image at a time. It also needs torch and torchvision."""
    from nvidia.dali import types
    from nvidia.dali.experimental import torchvision as T
    from PIL import Image

    types._get_default_stream_for_array = lambda _: (
        None
    )  # or it asks for a CUDA stream, even for a CPU tensor
    if recipe == "jitter":
        own = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4)]
    else:
        own = [
            T.RandomResizedCrop(224, (0.2, 1)),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(13, (0.1, 2))], 0.5),
            T.RandomHorizontalFlip(),
        ]
    scaled = (np.multiply(values, 255).tolist() for values in (MEAN, STD))
    transform = T.Compose([*own, T.Normalize(*scaled), T.PILToTensor()], batch_size=1, num_threads=1)
    return in_processes(lambda image: transform(image), list(map(Image.fromarray, photos)), cores)


# Each with its module.
LIBRARIES = {
    "augrs, threads": (augrs, "augrs"),
    "augrs, processes": (augrs_in_processes, "augrs"),
    "Albumentations": (albumentations, "albumentations"),
    "DALI": (dali, "nvidia.dali"),
    "torchvision's interface of DALI": (dali_as_torchvision, "nvidia.dali"),
}

if __name__ == "__main__":
    library, recipe, path, cores = sys.argv[1:]
    make, module = LIBRARIES[library]
    try:
        version = importlib.import_module(module).__version__
    except ImportError as error:
        sys.exit(f"{library} is missing, and left out ({error})")
    run = make(recipe, np.load(path), int(cores))
    print(version, flush=True)
    for _ in sys.stdin:
        run()
        print("done", flush=True)
