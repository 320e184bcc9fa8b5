"""A fused batch together with its plan, so that tests can give torchvision the same parameters."""

from typing import Any

import numpy as np

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.errors import UsageError
from fastimg.torch.base import StoreDataset
from fastimg.torch.batcher import DatasetBatch


def trace(
    dataset: StoreDataset, rows: np.ndarray, seed: int
) -> tuple[list[Any], list[dict[int, dict[str, float]]]]:
    """The samples, and for each the named parameters of every step that ran, by the step's position.

    Of a step's ops, the first random one speaks for it, or else the last.
    """
    batcher = dataset.as_member().batcher
    planned = batcher.plan(Request.of(rows, seed)) if batcher and batcher.is_all_fused else None
    if batcher is None or planned is None or planned.plan is None:
        raise UsageError(f"not every step is fused:\n{dataset.explain()}")
    plans = []
    for image in range(len(rows)):
        ops = planned.plan.ops(image)
        drawn = [(leaf, parameters) for leaf, parameters in ops if leaf.op.is_random]
        plans.append({leaf.place[0]: vars(parameters) for leaf, parameters in (*ops, *reversed(drawn))})
    return DatasetBatch(batcher, planned, Resources(threads=lambda: 2)).finish().samples(), plans
