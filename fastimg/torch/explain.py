"""`dataset.explain()`."""

from contextlib import suppress

import numpy as np

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.loading.generators import seeded
from fastimg.torch.dataset_batch import DatasetBatch
from fastimg.torch.members import Member
from fastimg.torch.steps import label
from fastimg.torch.subclass import SubclassBatch

_ADVICE = "Steps that run per sample use one core. To spread them, use torch's DataLoader with num_workers."


class Explanation(str):
    def __repr__(self) -> str:
        return str(self)  # readable at a prompt without print


def explain(member: Member) -> Explanation:
    dataset, batcher = member.dataset, member.batcher
    name = type(dataset).__name__
    if batcher is None:
        own = f"{name} overrides __getitems__, skips __init__, or has another parent's __getitem__"
        return _nothing_is_fused(own if dataset.batched else "batched=False")
    if (
        batcher.why_per_sample
        and batcher.path is not None
        and len(batcher.description)
        and not member.is_subclass
    ):
        stops: list[str] = []
        with seeded(0):
            batcher.record_batch_transform(Request.of(np.zeros(1, np.int64)), Resources(), [0], stops)
        step = label(batcher.description.batch_transform)
        return Explanation(
            f"per sample  {step}: fusion stops at {stops[0]}\n{_ADVICE}" if stops else f"fused       {step}"
        )
    if batcher.why_per_sample:
        return _nothing_is_fused(batcher.why_per_sample)
    if not batcher.steps.flat or not len(batcher.description):
        how = (
            f"{name}.__getitem__ makes each sample"
            if member.is_subclass
            else "each batch is gathered in one pass"
        )
        return Explanation(f"There is nothing to fuse: {how}.")

    request, lines = Request.of(np.zeros(1, np.int64)), []
    with seeded(0):
        if member.is_subclass:
            with suppress(Exception):  # its indices may be of another kind
                (tried := SubclassBatch(dataset, batcher, request, Resources())).finish()
                if not tried.fused_calls and not batcher.is_replayed:
                    return _nothing_is_fused(
                        f"{name}.__getitem__ doesn't call super().__getitem__, or changes the transform first"
                    )
            lines.append(f"per sample  {name}.__getitem__: your own code, around the steps below")
        batch = DatasetBatch(batcher, batcher.plan(request), Resources())
        if batch.recorder is not None:
            batch.recorder.session.is_explaining = True
        batch.finish()
    lines += [
        f"per sample  {label(step)}: {batch.refusals[position].reason}"
        if position in batch.refusals
        else f"fused       {label(step)}"
        for position, step in enumerate(batcher.steps.flat)
    ]
    return Explanation("\n".join(lines + [_ADVICE] * bool(batch.refusals)))


def _nothing_is_fused(reason: str) -> Explanation:
    return Explanation(f"Nothing is fused, because {reason}.\n{_ADVICE}")
