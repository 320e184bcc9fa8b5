"""Runs one conversion inside a build folder, and resumes any earlier work there.

A conversion has two steps, because a column's layout depends on all of its rows:

1. Decode (`decode.py`): each part of the source, a run of rows, is decoded into scratch files (`parts.py`).
2. Pack (`pack.py`, `shards.py`): the layout is chosen, and the scratch files are copied into shards.
"""

import itertools
import math
import secrets
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import astuple, dataclass, field, replace

import numpy as np

from fastimg.conversion.append import ExistingStore
from fastimg.conversion.decode import DecodeTask
from fastimg.conversion.disk_space import DiskSpace, NotEnoughSpace
from fastimg.conversion.events import SHRUNK
from fastimg.conversion.pack import PackPlan, Results
from fastimg.conversion.parts import CorruptScratch, PartSummary
from fastimg.conversion.report import Report
from fastimg.conversion.shards import ShardTask, finished
from fastimg.conversion.sizes import SAMPLE_ROWS, SizeSample, as_option, growth_notice
from fastimg.conversion.workers import (
    AnyExecutor,
    Workers,
    library_versions,
    sendable,
    spool_file,
    workers_of,
)
from fastimg.decoding.decoder import decoder_versions
from fastimg.errors import SourceError, StoreError, UsageError
from fastimg.format import layout
from fastimg.format.folder import json_bytes
from fastimg.format.manifest import ROOT, Manifest, digest_of
from fastimg.format.publish import Build
from fastimg.format.validate import parse_manifest
from fastimg.options import Options
from fastimg.sources.combining import spread_rows
from fastimg.sources.detect import RULES_VERSION
from fastimg.sources.identity import cheap_identity
from fastimg.sources.remote import session
from fastimg.sources.rows import Part, Source
from fastimg.system.progress import ProgressBar, progress_bar
from fastimg.system.units import counted, format_bytes

_LAST_APPEND = "last_append"


@dataclass
class Job:
    source: Source
    options: Options
    build: Build
    executor: AnyExecutor | None = None
    existing: ExistingStore | None = None
    """The store to append to."""
    announce: Callable[[int | None], None] | None = None
    """Called with the store's likely size, as soon as the first rows show it."""
    recorded: Mapping[str, object] | None = None
    """Written to the manifest in place of the options. `map` keeps its own description there."""
    label: str = "Decoding"
    _parts: list[PartSummary] = field(default_factory=list)
    _first_part: Part | None = None

    def __post_init__(self) -> None:
        self.options.check_together()
        self._existing = self.existing or ExistingStore()
        self._fields = {str(name): list(split.fields) for name, split in self.source.splits.items()}
        counts = [split.rows for split in self.source.splits.values()]
        self._rows = None if None in counts else sum(filter(None, counts))
        self._can_choose_form = not (self._existing.splits or self.recorded)  # not an append or a map
        self._may_advise = self._can_choose_form and self.options.progress

    def run(self) -> Report:
        """Builds and publishes the store. The caller holds the build's lock."""
        started = time.perf_counter()
        identity, self._is_identified = cheap_identity(self.source)
        # An object store has no lock, so only the key tells writers apart. In-memory data has no stable key.
        can_resume = identity is not None or self.build.is_local
        with workers_of(self.executor, self.options) as workers:
            self._resumed = self.build.begin(self._key(identity) if can_resume else secrets.token_hex(16))
            try:
                report = self._convert(workers)
            except BaseException as error:
                failure = error
            else:
                report.seconds = time.perf_counter() - started
                return report
        if can_resume and self._is_worth_keeping(failure):
            failure.add_note(
                f"The work so far is kept in {self.build.root}. Run the same again to resume, or delete it."
            )
        else:
            with suppress(OSError, StoreError):
                self.build.discard()
        raise failure

    def _key(self, identity: object) -> str:
        """Identifies the work to resume. `on_error` is left out, so that a retry with "skip" reuses it."""
        options = self.options
        limits = options.max_pixels, options.max_member_bytes, options.max_metadata_bytes
        what = [identity, self.source.joined, repr(self._fields), self._existing.manifest.digest]
        how = [
            replace(options, on_error="raise").identity(),
            limits,
            RULES_VERSION,
            library_versions(),
            astuple(layout.SIZING),
        ]
        return digest_of([what, how])

    def _is_worth_keeping(self, failure: BaseException) -> bool:
        """Whether to keep the work for a resume. Bad input that was refused early leaves nothing behind."""
        if isinstance(failure, CorruptScratch):
            return False
        done = sum(part.written_bytes for part in self._parts)
        is_refusal = isinstance(failure, SourceError | UsageError | NotEnoughSpace)
        return self._resumed or not is_refusal or done >= layout.SIZING.shard_bytes

    def _convert(self, workers: Workers) -> Report:
        redo: set[int] = set()
        self._space = self._disk_space()
        while True:
            self._decode(workers, redo)
            recorded = self._recorded()
            if self.existing and self._existing.manifest.options.get(_LAST_APPEND) == recorded[_LAST_APPEND]:
                self.build.discard()
                warning = "these are the rows that were last appended, so they were not added again"
                return Report(
                    self.build.destination,
                    store_bytes=self._existing.manifest.stored_bytes,
                    warnings=[warning],
                )
            plan = self._plan(self._parts)
            shards = [task for task in plan.tasks if isinstance(task, ShardTask)]
            results: Results = finished(shards, self.build.scratch, self.build.store) if self._resumed else {}
            # A shard may have been lost, or the source changed, after the parts for it were removed.
            needed = {name for task in plan.tasks if task.name not in results for name in task.inputs}
            if not (lacking := {part.number for part in self._parts if needed.intersection(part.deleted)}):
                break
            redo |= lacking
        kept_shards = len(results)
        # Packing may widen rows, as when grey ones join colour.
        self._space.require(sum(task.size for task in shards))
        self._pack(workers, plan, results)
        manifest = Manifest(plan.finish(results), recorded, self._existing.decoders_with(decoder_versions()))
        root = self._checked_root(manifest)
        self._complete_files(manifest)
        self.build.publish(root)
        return self._report(plan.report, manifest, kept_shards)

    def _plan(self, parts: list[PartSummary]) -> PackPlan:
        return PackPlan(
            self._fields, parts, self.options, self.build.scratch, self.build.store, self._existing
        )

    def _recorded(self) -> dict[str, object]:
        """The options to write into the store's metadata."""
        recorded = dict(self._existing.manifest.options or self.recorded or self.options.recorded())
        if any(event == SHRUNK for part in self._parts for _, event in part.events):
            recorded.pop(SHRUNK, None)
        elif self.options.resizes and not self._existing.splits:
            recorded[SHRUNK] = False  # no detail was lost, so loaders needn't warn
        if self.existing is None:
            return recorded
        # After a crash nobody can tell whether an append got through, so repeating one must be safe.
        added = digest_of([self.options.shuffle, [part.content() for part in self._parts]])
        return {**recorded, _LAST_APPEND: added}

    def _decode_tasks(self, workers: Workers, redo: set[int]) -> Iterator[DecodeTask]:
        members: dict[int, int] = {}
        scratch = self.build.scratch
        options = replace(self.options, metadata=None, token=None, storage_options=None)
        for number, part in enumerate(self.source.parts(list(self.source.splits))):
            fields, member = self._fields[str(part.split)], members.setdefault(part.member, len(members))
            self._space.workers = workers.count()
            self._first_part = self._first_part if number else part
            yield DecodeTask(
                scratch,
                number,
                sendable(part, fields, scratch, number) if workers.are_processes else part,
                fields,
                options,
                member,
                session(),
                replace(self._space, on_estimate=None) if workers.are_processes else self._space,
                is_identified=self._is_identified,
                may_reuse=self._resumed,
                allows_deleted=self.source.repeatable and number not in redo,
            )

    def _decode(self, workers: Workers, redo: set[int]) -> None:
        parts = self._parts = []
        started, source_rows = time.time(), dict[int, int]()
        results = workers.run(self._decode_tasks(workers, redo), self._shared_folder())

        def take() -> Iterator[PartSummary]:
            for task, part in results:
                parts.append(part)
                # The progress bar counts input rows, and a map may output more or fewer.
                source_rows[part.number] = task.part.rows or part.rows + len(part.skipped)
                if workers.are_processes:
                    self._space.written += 0 if part.reused else part.written_bytes
                    if task.part.in_memory:
                        self.build.scratch.remove([spool_file(task.number)])
                yield part

        with closing(results):  # which cancels the tasks that wait
            try:
                if (first := next((part for part in take() if part.rows), None)) is not None and not redo:
                    self._check_first_part(first)
            except NotEnoughSpace as error:
                raise NotEnoughSpace(f"{error}{self._forms_that_fit()}") from None
            self._first_part, size, file_size = None, 0, 0
            with progress_bar(self.label, self._rows, show=self.options.progress, started=started) as bar:
                for part in itertools.chain(parts.copy(), take()):
                    (bar.skip if part.reused else bar.update)(source_rows.pop(part.number))
                    size, file_size = size + part.written_bytes, file_size + part.file_bytes
                    self._warn_of_growth("more than", size, size / (file_size or math.inf))
        if first is None and (skipped := [row for part in parts for row in part.skipped]):
            raise SourceError(
                f"none of the {counted(len(skipped), 'row')} can be read. The first: {skipped[0]}"
            )

    def _check_first_part(self, first: PartSummary) -> None:
        """Fails now, not hours later, if the first part shows that the rows won't fit the disk or the store."""
        self._space.sample = None
        if first.positions is not None:  # each skipped row may leave a gap
            steps = np.diff(first.positions)
            self._space.is_reordered |= bool((steps < 0).any() or (steps - 1).sum() > len(first.skipped))
        estimate = None if self._rows is None else first.written_bytes * self._rows // first.rows
        self._announce_size(estimate, first.written_bytes / (first.file_bytes or math.inf))
        if estimate is not None:
            self._space.require(estimate)
        if self._existing.splits:
            self._plan([first])

    def _announce_size(self, estimate: int | None, growth: float) -> None:
        announce, self.announce = self.announce, None
        if announce is not None:
            announce(estimate)
        self._warn_of_growth("about", estimate or 0, growth)

    def _warn_of_growth(self, how: str, size: int, growth: float) -> None:
        """Prints the notice once: at the start if the size can be estimated, or else when the store gets large."""
        if self._may_advise and (notice := growth_notice(how, size, growth, self.options)):
            self._may_advise = False
            ProgressBar.write(f"fastimg: {notice}", sys.stderr)

    def _forms_that_fit(self) -> str:
        """A sentence on the other values of `pixels=` that would fit, judging by the first part."""
        if self._first_part is None or self._rows is None or not self._can_choose_form:
            return ""
        pieces = [
            rows.take(spread_rows(len(rows), SAMPLE_ROWS))
            for rows in itertools.islice(self._first_part.read(), 1)
        ]
        sizes = SizeSample(pieces, self._fields[str(self._first_part.split)], self.options).bytes_per_row()
        fitting = [
            f"{as_option(form, self.options)} (about {format_bytes(size * self._rows)})"
            for form, size in sizes.items()
            if self._space.fits(size * self._rows)
        ]
        return f" It would fit with {' or '.join(fitting)}." if fitting else ""

    def _disk_space(self) -> DiskSpace:
        folders = (self.build.scratch, self.build.store) if self._resumed and self.build.is_local else ()
        kept = sum(sum(folder.sizes().values()) for folder in folders)
        return DiskSpace(
            self.build.destination,
            self._shared_folder(),
            self._rows,
            self.options.workers,
            self.options.shuffle is not None,
            kept,
            on_estimate=self._announce_size,
            sample=None if kept else [],  # a resume decodes other rows than the first
        )

    def _shared_folder(self) -> str | None:
        return self.build.scratch.temporary_folder if self.build.is_local else None

    def _pack(self, workers: Workers, plan: PackPlan, results: Results) -> None:
        tasks = [task for task in plan.tasks if task.name not in results]
        # Scratch files of values are small, so they are kept to the end and their tasks need no receipt.
        readers = Counter(name for task in tasks if isinstance(task, ShardTask) for name in task.inputs)
        with progress_bar("Packing", len(tasks), show=self.options.progress, unit=" files") as bar:
            for task, result in workers.run(tasks, self._shared_folder()):
                results[task.name] = result
                if isinstance(task, ShardTask):
                    readers.subtract(task.inputs.keys())
                    self.build.scratch.remove([name for name in task.inputs if not readers[name]])
                bar.update()

    def _checked_root(self, manifest: Manifest) -> bytes:
        try:
            parse_manifest(root := json_bytes(manifest.zarr_metadata()), "it")
        except StoreError as error:  # such as a name that isn't valid text
            raise SourceError(f"{self.source.name} gives a store that could not be opened: {error}") from None
        return root

    def _complete_files(self, manifest: Manifest) -> None:
        """Leaves the new store with every file that it needs but the root, and no other."""
        store, sizes, inherited = self.build.store, manifest.data_files(), self._existing.inherited(manifest)
        written = {name: sizes[name] for name in sizes.keys() - inherited}
        present = store.sizes()
        if lost := written.items() - present.items():
            raise StoreError(
                f"{store.path(min(lost)[0])} was written, and is now missing or has another size"
            )
        store.remove(present.keys() - {ROOT, *written, *manifest.nodes()})
        for name in inherited:
            store.link(name, self._existing.folder)
        for name, metadata in manifest.nodes().items():
            store.write_json(name, metadata)

    def _report(self, report: Report, manifest: Manifest, kept_shards: int) -> Report:
        report.path, report.store_bytes = self.build.destination, manifest.stored_bytes
        report.splits = {
            split.name: split.rows - self._existing.rows(split.name)
            for split in manifest.splits
            if split.name in self._fields
        }
        sizes = [split.source_bytes or 0 for split in self.source.splits.values() if not split.is_sample]
        report.source_bytes = (len(sizes) == len(self.source.splits) and sum(sizes)) or None
        report.skipped = [row for part in self._parts for row in part.skipped]
        if report.skipped:
            is_annotated = any(field.objects for fields in self._fields.values() for field in fields)
            cause = "unreadable images" + " or faulty annotations" * is_annotated
            report.warnings.insert(0, f"skipped {counted(len(report.skipped), 'row')} with {cause}")
        if self._existing.splits:
            report.notes.append(
                f"appended: it now has {', '.join(f'{split.name} {split.rows:,}' for split in manifest.splits)}"
            )
        if (kept_rows := sum(part.rows for part in self._parts if part.reused)) or kept_shards:
            report.notes.append(
                f"resumed: kept {counted(kept_rows, 'decoded row')} and {counted(kept_shards, 'finished shard')}"
            )
        report.notes[:0] = [*self.source.notes, *_sample_notes(self.source)]
        report.warnings[:0] = filter(None, [*self.source.warnings, self.source.varies])
        return report


def _sample_notes(source: Source) -> list[str]:
    return [
        f"limit= took only the first rows of {name!r}, as its length is unknown"
        if split.total is None
        else f"limit= took {split.rows:,} of the {split.total:,} rows of {name!r}"
        for name, split in source.splits.items()
        if split.is_sample
    ]
