"""Loaders whose states, and the rows that followed them, are in data/loader-states.json as a release made them."""

import numpy as np
import xxhash
from helpers import pixels

import fastimg
from fastimg import augment


def loaders(store):
    from torch.utils.data import ConcatDataset, Subset
    from torchvision import transforms as T

    steps = T.Compose([T.RandomResizedCrop(5, interpolation=0), T.RandomHorizontalFlip(), T.RandomCrop(4, 1)])
    dataset = fastimg.FastImageDataset(store, transform=steps)
    return {
        "store": fastimg.Loader(store, 7, True, transform=[augment.RandomCrop(4, 2)]),
        "dataset": fastimg.Loader(dataset, 7, True),
        "chunks": fastimg.Loader(dataset, 7, "chunks", chunks=2),
        "subset": fastimg.Loader(Subset(dataset, range(50, 5, -2)), 7, True),
        "sampler": fastimg.Loader(dataset, 7, sampler=[3, 3, 9] * 9),
        "concatenation": fastimg.Loader(ConcatDataset([fastimg.FastImageDataset(store)] * 2), 7, True),
    }


def source():
    return {"image": [pixels(row, (9, 8)) for row in range(60)], "label": range(60)}


def digest(batches):
    """Of the labels, which are the rows' numbers. A release may change the draws, but not the rows."""
    parts = [batch["label"] if isinstance(batch, dict) else batch[1] for batch in batches]
    return xxhash.xxh3_64_hexdigest(b"".join(np.asarray(part).tobytes() for part in parts))
