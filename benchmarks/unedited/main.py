"""A training script with no model. It knows nothing of fastimg: `benchmarks.launcher` runs it, with and without that.

Each line of its input asks for an epoch, so that two of these can take turns.
"""

import hashlib
import json
import random
import sys
import time

import numpy as np
import recipes
import shapes
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

SCRIPTS = recipes.SCRIPTS | shapes.SCRIPTS


class Shuffled:
    """A sampler whose epoch can be cut short."""

    def __init__(self, length):
        self.length = self.count = length

    def __iter__(self):
        return iter(torch.randperm(self.length)[: self.count].tolist())

    def __len__(self):
        return min(self.count, self.length)


def digest(loader):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    hashed = hashlib.sha256()
    for batch in loader:
        for tensor in tree_leaves(batch):
            hashed.update(f"{tensor.dtype} {tensor.shape}".encode() + tensor.numpy().tobytes())
    return hashed.hexdigest()


def seconds_a_sample(loader):
    started = time.perf_counter()
    for _ in loader:
        pass
    return (time.perf_counter() - started) / len(loader.sampler)


def main(name, root, workers="2"):
    torch.manual_seed(0)
    dataset, options = SCRIPTS[name](root)
    options = {"batch_size": 64, "num_workers": int(workers), "sampler": Shuffled(len(dataset)), **options}
    persistent = DataLoader(dataset, persistent_workers=True, **options)
    for line in sys.stdin:
        task, is_persistent, batches = json.loads(line)
        loader = persistent if is_persistent else DataLoader(dataset, **options)
        loader.sampler.count = batches * loader.batch_size if batches else len(dataset)
        print(json.dumps({"digest": digest, "time": seconds_a_sample}[task](loader)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
