"""The datasets that hold the rows, under any `Subset` or `ConcatDataset`, and how each kind starts a batch."""

from dataclasses import dataclass
from typing import Any

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.store.indexing import checked_rows
from fastimg.torch.batch_path import Batcher
from fastimg.torch.dataset_batch import start_batch
from fastimg.torch.started_batch import StartedBatch, UnfusedBatch
from fastimg.torch.subclass import SubclassBatch


@dataclass(frozen=True)
class DatasetMember:
    dataset: Any
    batcher: Batcher | None = None
    """None for a dataset that is asked for its samples in the ordinary way."""
    is_subclass: bool = False
    """It overrides `__getitem__`."""

    @property
    def makes_images_whole(self) -> bool:
        """No user code sees or changes its images."""
        batcher = self.batcher
        return (
            batcher is not None
            and not self.is_subclass
            and batcher.first is not None
            and batcher.is_all_fused
        )

    def checked(self, request: Request) -> Request:
        """The request with its rows checked. Other datasets, and subclasses, check their indices themselves."""
        if self.batcher is None or self.is_subclass:
            return request
        return request._replace(rows=checked_rows(request.rows, len(self.batcher.description)))

    def batches_per_task(self, batch_size: int) -> int:
        return 1 if self.batcher is None or self.is_subclass else self.batcher.batches_per_task(batch_size)

    def start(self, request: Request, resources: Resources) -> StartedBatch:
        dataset, batcher = self.dataset, self.batcher
        if batcher is None:
            samples = getattr(dataset, "__getitems__", None)
            return UnfusedBatch(request.rows.tolist(), dataset.__getitem__, samples, resources.allocate)
        if not self.is_subclass:
            return start_batch(batcher, request, resources)
        if batcher.why_per_sample or not batcher.steps.flat:
            return UnfusedBatch(request.rows.tolist(), dataset.__getitem__, None, resources.allocate)
        return SubclassBatch(dataset, batcher, request, resources)
