"""Subclasses, wrappers and collate functions as scripts write them, in a module that workers can import."""

import torch

from fastimg import FastImageDataset


class WithIndex(FastImageDataset):
    def __getitem__(self, index):
        return (*super().__getitem__(index), index)


class Preset:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, *inputs):
        return self.steps(*inputs)


def zipped(batch):
    return tuple(zip(*batch, strict=True))


def reversed_collate(batch):
    batch.reverse()
    return torch.utils.data.default_collate(batch)


def no_collate(batch):
    return batch


def stacking_collate(batch):
    return torch.stack([sample[0] for sample in batch]), torch.tensor([sample[1] for sample in batch])


def with_address(batch):
    """Adds where the worker's images lie, to tell whether they were copied on their way."""
    images, *rest = torch.utils.data.default_collate(batch)
    return images, *rest, mapping_of(images)


def mapping_of(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, stop = (int(end, 16) for end in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < stop:
                return " ".join(line.split()[5:6])
