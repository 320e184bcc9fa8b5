"""`dataset.explain()`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fastimg.augment.plan import Request
from fastimg.augment.program import Resources
from fastimg.loading.generators import seeded
from fastimg.torch.dataset_batch import DatasetBatch
from fastimg.torch.images import PIL
from fastimg.torch.members import DatasetMember
from fastimg.torch.recording.patches import noting_calls
from fastimg.torch.recording.paths import Call
from fastimg.torch.recording.pending import PendingImage
from fastimg.torch.recording.stand_ins import pending_of
from fastimg.torch.seeding import watching_for_replay
from fastimg.torch.single_core import ADVICE
from fastimg.torch.steps import identify, label
from fastimg.torch.subclass import SubclassBatch
from fastimg.torch.translating.translator import has_translation

_INDENT = " " * len("per sample  ")


class Explanation(str):
    def __repr__(self) -> str:
        return str(self)  # readable at a prompt without print


def explain(member: DatasetMember) -> Explanation:
    dataset, batcher = member.dataset, member.batcher
    name = type(dataset).__name__
    if batcher is None:
        reason = f"{name} overrides __getitems__, skips __init__, or has another parent's __getitem__"
        return _nothing_is_fused(reason if dataset.batched else "batched=False")
    if (
        batcher.why_per_sample
        and batcher.path is not None
        and len(batcher.description)
        and not member.is_subclass
    ):
        recorder = batcher.recorder(Request.of(np.zeros(1, np.int64)), Resources())
        stops = recorder.recording.stops = []
        with seeded(0), watching_for_replay(), noting_calls():
            (sample,) = batcher.description.samples([0], [recorder.image(0)])
        transform_name, views = label(batcher.description.batch_transform), _views(sample)
        recorder.finish()
        head = (
            f"per sample  {transform_name}: fusion stops at {stops[0]}"
            if stops
            else f"fused       {transform_name}"
        )
        return Explanation("\n".join([head, *views, *[ADVICE] * bool(stops)]))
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
            batch.recorder.recording.stops = []
        with watching_for_replay(), noting_calls():
            sample = batch.sample(0)
        image = (
            sample[batcher.layout.keys[list(batcher.description.columns).index(batcher.image)]]
            if batcher.layout.kind
            else sample
        )
        views = [] if pending_of(image) and has_translation(batcher.steps.flat[-1]) else _views(image)
        batch.make_stand_ins_real()
    for position, step in enumerate(batcher.steps.flat):
        if position in batch.refusals:
            lines.append(f"per sample  {label(step)}: {batch.refusals[position].reason}")
        else:
            first, *enclosed = _outline(step)
            lines += [f"fused       {first}", *(_INDENT + line for line in enclosed)]
    return Explanation("\n".join(lines + views + [ADVICE] * bool(batch.refusals)))


def _outline(step: object) -> list[str]:
    """The step, and below it those that it encloses."""
    if isinstance(step, Call):
        return [step.name]
    library, name = identify(step)
    inner: Any = step if name == "Sequential" else getattr(step, "transforms", None)
    if library is None or inner is None:
        return [label(step)]
    chance = "" if getattr(step, "p", None) is None else f"(p={step.p})"  # type: ignore[attr-defined]
    below = [line for child in inner for line in _outline(child)]  # type: ignore[attr-defined]
    return [name + chance, *(f"  {line}" for line in below)]


def _views(result: object) -> list[str]:
    """The calls behind each image that user code has returned. Views that are alike are shown together."""
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for keys, pending in _stand_ins(result, ""):
        height, width = pending.size()
        made = pending.path.program.result
        kind = "a PIL image" if pending.path.container == PIL else made.dtype
        calls = [f"  {line}" for call in pending.path.calls for line in _outline(call)]
        alike[f"{made.channels}×{height}×{width}, {kind}", *calls].append(keys)
    return [
        f"{_INDENT}  {line}"
        for (shape, *calls), names in alike.items()
        for line in (f"view{'s' * (len(names) > 1)} {', '.join(names)}".rstrip() + f": {shape}", *calls)
    ]


def _stand_ins(value: object, keys: str) -> Iterator[tuple[str, PendingImage]]:
    if pending := pending_of(value):
        yield keys, pending
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _stand_ins(item, f"{keys}[{key!r}]")


def _nothing_is_fused(reason: str) -> Explanation:
    return Explanation(f"Nothing is fused, because {reason}.\n{ADVICE}")
