"""`StoreDataset`, the base class of `FastImageDataset` and `ImageFolder`, and its warnings about their transforms."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from operator import attrgetter
from threading import get_ident
from typing import Any, ClassVar

import numpy as np
from torch.utils.data import Dataset

from fastimg.augment.program import Program
from fastimg.augment.tree import leaves
from fastimg.errors import DataWarning, RowError, UsageError
from fastimg.hooks.patching import is_foreign
from fastimg.loading.checks import warn_if_enlarged, warn_of_boxes
from fastimg.loading.chunks import exceeds_memory, warn_of_full_shuffle
from fastimg.loading.seeding import seeded
from fastimg.store.boxes import looks_like_boxes
from fastimg.store.indexing import checked_rows, index_array, resolve
from fastimg.system.units import listing
from fastimg.torch.fusion.pipeline import Pipeline, pipeline_of, translate
from fastimg.torch.fusion.steps import V2, Steps, Transform, identify, steps_within, with_enclosed
from fastimg.torch.fusion.translator import has_translation
from fastimg.torch.parts import PIL_PARTS
from fastimg.torch.report import Explanation, Report
from fastimg.torch.samples.description import Description
from fastimg.torch.samples.targets import StoredTargets
from fastimg.torch.serving.batch_path import Batchable, Batcher, batcher_for
from fastimg.torch.serving.dispatch import fetch_batch, start_epoch
from fastimg.torch.serving.sample_path import fetches


def _warn_of_unmoved_targets(description: Description, steps: list[Transform], is_subclass: bool) -> None:
    """Warns if a step moves the image but not its masks or boxes.

    It stays silent where user code may move them: a `target_transform`, a `batch_transform`, or a subclass.
    """
    image, is_joint = description.image, description.transforms is not None
    if not steps or description.batch_transform is not None or image is None:
        return
    for name, served in description.columns.items():
        is_target = served is description.target
        if served in description.followers and isinstance(served.column, StoredTargets):
            _note_unsanitized(served.column, steps)
        if served is image or served in description.followers or (served.is_mask and is_subclass):
            continue
        if is_target and (
            description.target_transform is not None or (is_joint and served.can_follow(image))
        ):
            continue
        if not (served.can_follow(image) or (not served.has_boxes and looks_like_boxes(served.column))):
            continue
        # User code that is given the target may make boxes of it, which later steps do move.
        relevant = takewhile(has_translation, steps) if is_joint and is_target else steps
        if (step := next(_moving_steps(list(relevant)), None)) is None:
            continue
        if not served.can_follow(image):
            warn_of_boxes(step, served.column)
            continue
        remedy = "a v2 transform as transforms=" + ("" if is_target else f", with target={name!r}")
        what = "mask" if served.is_mask else "boxes"
        message = (
            f"{step} moves the image, but not the {what} in column {name!r}. To move both, pass {remedy}."
        )
        warnings.warn(message, DataWarning, stacklevel=2)


def _library_steps(steps: list[Transform]) -> Iterator[Transform]:
    return (inner for step in steps for held in steps_within(step) for inner in with_enclosed(held))


def _moving_steps(steps: list[Transform]) -> Iterator[str]:
    """The labels of the steps that move pixels."""
    for step in _library_steps(steps):
        for translator in translate([step], PIL_PARTS["RGB"])[0]:
            yield from (leaf.label for leaf in leaves(translator.builder.tree) if leaf.op.moves_pixels)


def _note_unsanitized(targets: StoredTargets, steps: list[Transform]) -> None:
    """Logs the per-box values that `SanitizeBoundingBoxes` doesn't drop. torchvision leaves them too, silently."""
    for step in _library_steps(steps):
        getter = (
            getattr(step, "_labels_getter", None) if identify(step) == (V2, "SanitizeBoundingBoxes") else None
        )
        with suppress(UsageError):
            if getter is not None and not is_foreign(getter):
                dropped = targets.keys_found_by(getter)
                if keys := tuple(key for key in targets.object_keys if key not in dropped):
                    _note(keys)


@cache
def _note(keys: tuple[str, ...]) -> None:
    logging.getLogger("fastimg").warning(
        "fastimg: SanitizeBoundingBoxes drops boxes, but not their %s, which then no longer match them. "
        "Give it a labels_getter that returns those too.",
        listing(keys),
    )


# The attributes that are worked out from the settings, and so are neither pickled nor kept when those change.
_DERIVED = tuple(
    f"_StoreDataset__{name}" for name in ("description", "settings", "pipeline", "batcher", "is_too_large")
)
_TRIAL_ROWS = 8


class StoreDataset(Batchable, Dataset[Any]):
    """Describes itself, and makes its samples. Private names are mangled, so as not to clash with a subclass's."""

    batched = True
    """False makes a loader fetch one item at a time, unfused."""
    transform: Transform | None = None
    _DESCRIBED: ClassVar[tuple[str, ...]]
    """The attributes that `_describe_samples` reads."""
    __read_settings: ClassVar[Callable[[object], object]]
    __has_properties: ClassVar[bool]
    __description: Description | None = None
    __settings: object = None
    __batcher: Batcher | None = None
    __pipeline: Pipeline | None = None
    __is_too_large = False
    __has_warned = False
    __is_read_by_chunks = False

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.__read_settings = attrgetter(*cls._DESCRIBED)
        cls.__has_properties = any(hasattr(getattr(cls, name, None), "__set__") for name in cls._DESCRIBED)

    def _describe_samples(self) -> Description | None:
        """None leaves the samples to the `__getitem__` of the next parent class."""
        raise NotImplementedError

    def __getitem__(self, index: object) -> Any:
        description = self.__description
        # Comparing all the settings would cost a tenth of an item.
        if description is None or self.__has_properties or self.transform is not description.transform:  # noqa: SIM102
            if (description := self._description()) is None:
                return super().__getitem__(index)
        row = index if type(index) is int else _row(index, len(description))
        fetch = fetches.get(get_ident()) if fetches else None
        if fetch is None or not (description.fuse and self.batched):
            return description.sample(row)
        if not self.__has_warned:
            self.__warn(description)
        fetch.join(self._report, description.channels_last)
        return description.sample(row, True)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in self._DESCRIBED:
            self._forget_description()
        if name in self._DESCRIBED and ("_report" not in vars(self) or get_ident() not in fetches):
            self._report = Report()

    def _forget_description(self) -> None:
        for name in _DERIVED:
            vars(self).pop(name, None)

    def explain(self) -> str:
        """Says which steps have run fused in this dataset's batches, under any wrapper, and why others haven't.

        Before any loader has made a batch, it makes one of the first rows, and leaves the generators as they were.

        Example:
            print(dataset.explain())
        """
        description = self._description()
        if description is None or not (description.fuse and self.batched):
            off = "fuse=False" if self.batched else "batched=False"
            own = f"{type(self).__name__} skips __init__, has another parent's __getitem__, or computes its transform"
            return Explanation(f"Nothing is fused, because {off if description else own}.")
        if self._report.samples:
            return Explanation("\n".join(self._report.lines()))
        kept, self._report = self._report, Report(is_trial=True)
        try:
            start_epoch(self, 0)
            with seeded(0), suppress(Exception):  # a loader will raise it, with its traceback
                fetch_batch(self, list(range(min(len(description), _TRIAL_ROWS))), list)
            return Explanation("\n".join(self._report.lines()))
        finally:
            self._report = kept

    def _batcher(self) -> Batcher | None:
        if (description := self._description()) is None:
            return None
        if self.__pipeline is None or not self.__pipeline.is_current():
            pipeline = pipeline_of(description.image_transform)
            self.__warn(description)
            columns = (served.column for served in description.columns.values())
            self.__is_too_large = not self.__is_read_by_chunks and exceeds_memory(columns)
            self.__batcher = batcher_for(description, pipeline) if self.__is_plain() else None
            self.__pipeline = pipeline
        return self.__batcher if self.batched and self.__is_plain() else None

    def __warn(self, description: Description) -> None:
        self.__has_warned, steps = True, Steps(description.image_transform).flat
        _warn_of_unmoved_targets(description, steps, not self.__is_plain())
        if (
            steps
            and description.image is not None
            and description.fuse
            and (parts := description.stored_parts())
        ):
            held = [] if has_translation(steps[0]) else list(steps_within(steps[0]))  # a preset holds one
            for translator in translate(Steps(held[0]).flat if len(held) == 1 else steps, parts)[0][-1:]:
                program = Program(translator.builder.tree, parts.image, parts.image)
                warn_if_enlarged(description.image.column, program)

    def __is_plain(self) -> bool:
        """Whether fetching is not overridden, and no setting is a property, which could differ for each sample."""
        is_own = type(self).__getitem__ is _GET_ITEM and not hasattr(self, "__getitems__")
        return is_own and not self.__has_properties

    def _note_rows(self, rows: np.ndarray) -> None:
        if self.__is_too_large and (rows[1:] < rows[:-1]).any() and (description := self._description()):
            self.__is_too_large = False
            warn_of_full_shuffle(description.path)

    def _samples_together(self, indices: Sequence[object]) -> Sequence[object] | None:
        description = self._description()
        if description is None or not (self.batched and self.__is_plain() and len(indices)):
            return None
        if description.batch_transform is None and not self.__is_too_large:
            return None
        self._note_rows(rows := checked_rows(index_array(list(indices)), len(description)))
        if description.batch_transform is None:
            return None
        fetch = fetches[get_ident()]
        if description.fuse:
            fetch.join(self._report, description.channels_last, len(rows))
        return description.samples(rows.tolist(), description.fuse)

    def _describe_for_loading(self, by_chunks: bool) -> Description | None:
        """For a `Loader` or a sampler. `by_chunks` silences the warning of a full shuffle, which its rows resemble."""
        if by_chunks:
            self.__is_read_by_chunks, self.__is_too_large = True, False
        return self._description()

    def _description(self) -> Description | None:
        """The current description. It is rebuilt if a setting has changed, even through a property or `vars`."""
        settings = None
        try:
            is_current = (settings := type(self).__read_settings(self)) == self.__settings
        except (AttributeError, ValueError, RuntimeError):  # a setting is missing, or is another array
            is_current = False
        if not is_current:
            self._forget_description()
            self.__description, self.__settings = self._describe_samples(), settings
        return self.__description


_GET_ITEM = StoreDataset.__getitem__


def _row(index: object, length: int) -> int:
    row = resolve(index, length)
    if isinstance(row, int):
        return row
    if getattr(index, "shape", None) == (1,) and not isinstance(index, np.ndarray) and len(row) == 1:
        return int(row[0])  # a tensor from `mask.nonzero()`, which a list takes too
    raise RowError(f"a dataset takes one index, not {index!r:.80}; for several rows use dataset.select")
