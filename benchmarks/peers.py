"""Other loaders, each set up as its own docs advise. One that isn't installed is reported as missing."""

import contextlib
import importlib
import io
import os

import numpy as np

from benchmarks.photo_data import SHORTER_SIDE
from fastimg.system.machine import usable_cores

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def installed(module):
    try:
        importlib.import_module(module)
    except ImportError as error:
        print(f"{module} is missing, and left out ({error})")
        return False
    return True


def drain(batches):
    for _ in batches:
        pass


def ffcv_write(path, dataset, fields):
    from ffcv.writer import DatasetWriter

    with contextlib.redirect_stderr(io.StringIO()):
        DatasetWriter(str(path), fields, num_workers=usable_cores()).from_indexed_dataset(dataset)
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def ffcv_write_photos(path, folder):
    from ffcv.fields import IntField, RGBImageField
    from torchvision.datasets import ImageFolder

    # FFCV limits the longer side; this gives the corpus the same shorter side as the others.
    field = RGBImageField(write_mode="raw", max_resolution=SHORTER_SIDE * 500 // 375 + 1)
    ffcv_write(path, ImageFolder(folder), {"image": field, "label": IntField()})


def ffcv_loader(path, batch_size, image_steps, threads):
    from ffcv.fields.decoders import IntDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import ToTensor

    pipelines = {"image": image_steps, "label": [IntDecoder(), ToTensor()]}
    return Loader(
        str(path), batch_size, threads, True, OrderOption.RANDOM, pipelines=pipelines, drop_last=False
    )


def ffcv_photos(path, batch_size, threads=None):
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
    from ffcv.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

    normalize = NormalizeImage(np.array(MEAN) * 255, np.array(STD) * 255, np.float32)
    steps = [
        RandomResizedCropRGBImageDecoder((224, 224)),
        RandomHorizontalFlip(),
        normalize,
        ToTensor(),
        ToTorchImage(),
    ]
    return ffcv_loader(path, batch_size, steps, threads or usable_cores())


def turboloader_photos(path, tar, batch_size):
    """It stores squares only, so its images are 256×256: a quarter fewer bytes than the others'."""
    import turboloader

    if not path.exists():
        turboloader.preprocess_to_tbl(str(tar), path, SHORTER_SIDE, num_workers=usable_cores())
    return turboloader.TblRawImageLoader(
        str(path), batch_size, train_aug=True, hflip_prob=0.5, image_size=224
    )
