"""A training script. It knows nothing of fastimg: `benchmarks.launcher` runs it, with and without that.

Each line of its input asks for an epoch, so that two of these can take turns.
"""

import hashlib
import json
import random
import sys
import time
from functools import cache, lru_cache

import numpy as np
import recipes
import shapes
import torch
import torchvision
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

SCRIPTS = recipes.SCRIPTS | shapes.SCRIPTS


class Shuffled:
    """A sampler whose epoch can be cut short, or can go through the data several times."""

    def __init__(self, length):
        self.length = self.count = length

    def __iter__(self):
        rounds = [torch.randperm(self.length) for _ in range(0, self.count, self.length)]
        return iter(torch.cat(rounds)[: self.count].tolist())

    def __len__(self):
        return self.count


def digest(loader):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    hashed = hashlib.sha256()
    for batch in loader:
        for tensor in tree_leaves(batch):
            hashed.update(f"{tensor.dtype} {tensor.shape}".encode() + tensor.numpy().tobytes())
    return hashed.hexdigest()


@cache
def training_step(name):
    """On the GPU, in mixed precision. It returns the loss."""
    model = torchvision.models.get_model(name, num_classes=10).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    torch.backends.cudnn.benchmark = True

    def step(batch):
        images, labels = (tensor.to("cuda", non_blocking=True) for tensor in batch)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(
                model(images.to(memory_format=torch.channels_last)), labels
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def seconds_a_sample(batches, count, model):
    started = time.perf_counter()
    for batch in batches:
        loss = model and training_step(model)(batch)
    if model:
        loss.item()  # waits for the GPU
    return (time.perf_counter() - started) / count


def main(name, root):
    torch.manual_seed(0)
    dataset, options = SCRIPTS[name](root)

    def make_loader(workers, model, is_persistent):
        own = {"batch_size": 256 if model else 64, "pin_memory": bool(model), **options}
        sampler = Shuffled(len(dataset))
        return DataLoader(
            dataset, sampler=sampler, num_workers=workers, persistent_workers=is_persistent, **own
        )

    kept_loader = lru_cache(1)(make_loader)
    for line in sys.stdin:
        task, workers, is_persistent, batches, model = json.loads(line)
        loader = (kept_loader if is_persistent else make_loader)(workers, model, is_persistent)
        count = loader.sampler.count = batches * loader.batch_size if batches else len(dataset)
        if task == "model alone":
            loader.sampler.count = loader.batch_size
            loader = [[tensor.cuda() for tensor in next(iter(loader))]] * batches
        print(
            json.dumps(digest(loader) if task == "digest" else seconds_a_sample(loader, count, model)),
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
