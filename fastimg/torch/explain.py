"""`dataset.explain()`."""

import numpy as np

from fastimg.augment.program import Draws
from fastimg.torch.batches import seeded
from fastimg.torch.pipeline import Pipeline, Work
from fastimg.torch.translate import label

WORKERS_ADVICE = (
    "Steps that run per sample use one core. To spread them, use torch's DataLoader with num_workers."
)


class Explanation(str):
    def __repr__(self) -> str:
        return str(self)  # readable at a prompt without print


def explanation(pipeline: Pipeline | None) -> Explanation:
    if pipeline is None or not pipeline.steps:
        return Explanation("There is nothing to fuse: each batch is gathered in one pass.")
    first = np.zeros(1, np.int64)
    work = Work(Draws(0, first, first), None, None)
    with seeded(work.draws):
        pipeline.begin(work)
        pipeline.finish(work)
    lines = [
        f"per sample  {label(step)}: {work.reasons[place]}"
        if place in work.reasons
        else f"fused       {label(step)}"
        for place, step in enumerate(pipeline.steps)
    ]
    return Explanation("\n".join(lines + [WORKERS_ADVICE] * bool(work.reasons)))
