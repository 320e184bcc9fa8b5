"""Batches of a subclass that overrides `__getitem__`. Its code runs for each sample, and `super()` is fused."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.errors import Error
from fastimg.loading.orders import mixed_seed
from fastimg.store.indexing import index_array
from fastimg.torch.assemble import Batch
from fastimg.torch.batch_path import Batcher
from fastimg.torch.dataset_batch import DatasetBatch
from fastimg.torch.description import Description
from fastimg.torch.fields import ImageField
from fastimg.torch.seeding import UNDRAWN
from fastimg.torch.started_batch import StartedBatch

in_progress: dict[int, "SubclassBatch"] = {}
"""By thread, the batch whose subclass code is running."""


class SubclassBatch(StartedBatch):
    """When a sample's code first asks for its own row, the whole batch is made.

    If every sample asks a second time, as for two views, so is a second batch, and so on. Any other request is
    made alone. No image is given out twice, and with a given seed both ways give the same draws.
    """

    def __init__(self, dataset: Any, batcher: Batcher, request: Request, resources: Resources) -> None:
        """The request's rows are the indices as they were given, which only the subclass may understand."""
        self.dataset = dataset
        self.fused_calls = 0
        self.is_recorded = batcher.path is not None
        self._alone: list[DatasetBatch] = []
        self._batcher = batcher
        self._request = request
        self._resources = resources
        self._indices = request.rows.tolist()
        rows = index_array(self._indices)
        self._length = len(batcher.description)
        are_rows = rows.dtype != object and 0 <= rows.min() <= rows.max() < self._length
        self._rows = rows if are_rows else None
        self._origin = batcher.description.columns[batcher.image].column.origin
        self._origins = list(map(self._origin, rows.tolist())) if are_rows else []
        """Each row's file, to notice if the subclass gives the row another one before it asks for it."""
        self._rounds: dict[int, DatasetBatch | None] = {}
        """The batch that answers each sample's first call to `super()`, its second, and so on."""
        self._samples: list[Any] = []
        self._place = self._round = self._own_rows = 0
        self._common_rounds = 1
        """How often all the samples so far have called `super()`."""
        # Only a Loader gives a seed. This is then one of its threads, which can work ahead of the caller.
        if request.seed != UNDRAWN and batcher.expects_own_rows:
            self._batch_for(0)

    def __len__(self) -> int:
        return len(self._indices)

    def run_user_code(self, place: int) -> None:
        thread, self._place, self._round = threading.get_ident(), place, 0
        outer, in_progress[thread] = in_progress.get(thread), self
        try:
            self._samples.append(self.dataset[self._indices[place]])
            self._common_rounds = max(min(self._round, self._common_rounds) if place else self._round, 1)
        finally:
            if outer is None:
                del in_progress[thread]
            else:
                in_progress[thread] = outer

    def serve(self, description: Description, row: int) -> object:
        """What `super().__getitem__(row)` returns."""
        batcher, place, round_number = self._batcher, self._place, self._round
        self._round += 1
        is_unchanged = description is batcher.description and batcher.steps.are_current()
        if not is_unchanged or batcher.notices_replay() or not -len(description) <= row < len(description):
            return description.sample(row)
        self.fused_calls += 1
        is_batch_row = (
            self._rows is not None and row == self._rows[place] and self._origin(row) == self._origins[place]
        )
        if is_batch_row and (batch := self._batch_for(round_number)):
            self._own_rows += round_number == 0
            return batch.sample(place)
        alone = Request(
            np.array([row % len(description)]),
            self._seed(round_number),
            self._request.keys[place : place + 1],
        )
        self._alone.append(DatasetBatch(batcher, batcher.plan(alone), Resources()))
        return self._alone[-1].sample(0)

    def assemble(self) -> Batch:
        self._batcher.expects_own_rows = 2 * self._own_rows > len(self)
        for made in filter(None, (*self._rounds.values(), *self._alone)):
            made.make_stand_ins_real()
        batch = Batch.of(self._samples, self._resources.allocate)
        self._samples.clear()
        for made in filter(None, self._rounds.values()):
            if isinstance(images := made.fields[self._batcher.image], ImageField):
                batch.fields = [
                    images.take_back(field) if type(field) is list else field for field in batch.fields
                ]
        return batch

    def _seed(self, round_number: int) -> int:
        seed = self._request.seed
        return seed if seed == UNDRAWN or round_number == 0 else mixed_seed(seed, round_number)

    def _batch_for(self, round_number: int) -> DatasetBatch | None:
        if round_number not in self._rounds and round_number < self._common_rounds and self._rows is not None:
            self._rounds[round_number] = None
            is_as_long = len(self._batcher.description) == self._length
            if not is_as_long or list(map(self._origin, self._rows.tolist())) != self._origins:
                return None
            # A row that fails may be one that the subclass skips, or whose error it catches.
            with suppress(Error):
                planned = self._batcher.plan(
                    Request(self._rows, self._seed(round_number), self._request.keys)
                )
                batch = self._rounds[round_number] = DatasetBatch(self._batcher, planned, self._resources)
                if isinstance(images := batch.fields[self._batcher.image], ImageField):
                    images.start_lending()
        return self._rounds.get(round_number)


def serving(dataset: object) -> Callable[[Description, int], object] | None:
    """`serve`, if this thread is in the middle of a batch of `dataset`."""
    batch = in_progress.get(threading.get_ident())
    return batch.serve if batch is not None and batch.dataset is dataset else None
