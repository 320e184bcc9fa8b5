"""What DataLoader workers have to import."""

import torch

from fastimg import FastImageDataset


class WithIndex(FastImageDataset):
    def __getitem__(self, index):
        return (*super().__getitem__(index), index)


def reversed_collate(batch):
    batch.reverse()
    return torch.utils.data.default_collate(batch)


def no_collate(batch):
    return batch
