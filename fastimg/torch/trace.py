"""A fused batch together with its plan, so that tests can give torchvision the same parameters."""

from typing import Any

import numpy as np

from fastimg.augment import opcodes as ops
from fastimg.augment.program import Draws
from fastimg.torch.dataset import FastImageDataset
from fastimg.torch.pipeline import Work


def trace(dataset: FastImageDataset, rows: np.ndarray, seed: int) -> tuple[list[Any], list[dict[int, Any]]]:
    """The samples, and for each the named parameters of every random step that ran, by its position."""
    batches = dataset._batches()
    assert batches is not None and batches.pipeline is not None and batches.pipeline.is_all_fused()
    pipeline, work = batches.pipeline, Work(Draws(seed, np.arange(len(rows)), rows), lambda: 2, None)
    pipeline.begin(work)
    first = pipeline._first(0)
    assert first is not None
    plans = first.image.plan(pipeline.images.column.locate(rows)[1], work.draws)[0]
    crops, others = (ops.RANDOM_CROP, ops.AREA_CROP), (ops.FLIP_X, ops.FLIP_Y, ops.ERASE)
    named = [
        {
            int(line[ops.STREAM]): dict(zip(("top", "left", "height", "width"), values, strict=True))
            for line, (kind, *values) in zip(first.image.lines, plan.tolist(), strict=True)
            if line[ops.CODE] in crops or (line[ops.CODE] in others and kind != ops.SKIP)
        }
        for plan in plans
    ]
    targets = [None] * len(rows) if work.targets is None else work.targets
    return list(zip(work.images, targets, strict=True)), named
