"""Drives one conversion through its two steps, inside a build folder, going on from what is there."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from fastimg.conversion.base import Base
from fastimg.conversion.decode import decoder_versions
from fastimg.conversion.decode_part import DecodeTask
from fastimg.conversion.pack import Plan, Results
from fastimg.conversion.pack_items import ShardTask, finished
from fastimg.conversion.parts import SpoiltScratch, Summary
from fastimg.conversion.report import Report
from fastimg.conversion.room import NoRoom, check_room
from fastimg.conversion.spool import sendable, spool_file
from fastimg.conversion.workers import Threads, library_versions, workers_of
from fastimg.errors import SourceError, StoreError, UsageError
from fastimg.format import layout
from fastimg.format.folder import json_bytes
from fastimg.format.manifest import ROOT, Manifest, digest_of
from fastimg.format.publish import Build
from fastimg.format.validate import parse_manifest
from fastimg.options import Options
from fastimg.progress import progress_bar
from fastimg.sources.identity import known_as
from fastimg.sources.rows import Source
from fastimg.units import counted

_LAST_APPEND = "last_append"


@dataclass
class Job:
    source: Source
    options: Options
    build: Build
    executor: Any = None
    base: Base | None = None
    """The store to append to."""
    announce: Callable[[int | None], None] | None = None
    """Is told the store's likely size, as soon as the first rows show it."""
    recorded: dict[str, Any] | None = None
    """Replaces the options in the metadata."""
    label: str = "Decoding"
    _parts: list[Summary] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._base = self.base or Base()
        self._fields = {str(name): split.fields for name, split in self.source.splits.items()}
        counts = [split.rows for split in self.source.splits.values()]
        self._rows = None if None in counts else sum(filter(None, counts))

    def run(self) -> Report:
        """Builds and publishes the store. The caller holds the build's lock."""
        started = time.perf_counter()
        identity, self._is_vouched_for = known_as(self.source)
        # Without a lock, writers are told apart only by their keys, and data in memory has none.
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

    def _key(self, identity: Any) -> str:
        """Parts that skipped no row serve either `on_error`, so one bad image doesn't cost the work before it."""
        options = self.options
        limits = options.max_pixels, options.max_member_bytes, options.max_metadata_bytes
        what = [identity, repr(self._fields), self._base.manifest.digest]
        how = [{**options.identity(), "on_error": None}, limits, library_versions(), astuple(layout.SIZING)]
        return digest_of([what, how])

    def _is_worth_keeping(self, failure: BaseException) -> bool:
        """A refusal that came early leaves nothing behind."""
        if isinstance(failure, SpoiltScratch):
            return False
        done = sum(part.written_bytes for part in self._parts)
        is_refusal = isinstance(failure, SourceError | UsageError | NoRoom)
        return self._resumed or not is_refusal or done >= layout.SIZING.shard_bytes

    def _convert(self, workers: Threads) -> Report:
        redo: set[int] = set()
        while True:
            self._decode(workers, redo)
            recorded = self._recorded()
            if self.base and self._base.manifest.options.get(_LAST_APPEND) == recorded[_LAST_APPEND]:
                self.build.discard()
                warning = "these are the rows that were last appended, so they were not added again"
                return Report(
                    self.build.destination, store_bytes=self._base.manifest.stored_bytes, warnings=[warning]
                )
            plan = self._plan(self._parts)
            shards = [task for task in plan.tasks if isinstance(task, ShardTask)]
            results: Results = finished(shards, self.build.scratch, self.build.store) if self._resumed else {}
            # A shard may have been lost, or the source changed, after the parts for it were removed.
            needed = {name for task in plan.tasks if task.name not in results for name in task.inputs}
            if not (lacking := {part.number for part in self._parts if needed.intersection(part.spent)}):
                break
            redo |= lacking
        kept_shards = len(results)
        self._pack(workers, plan, results)
        manifest = Manifest(plan.finish(results), recorded, self._base.decoders_with(decoder_versions()))
        root = self._checked_root(manifest)
        self._complete(manifest)
        self.build.publish(root)
        return self._report(plan.report, manifest, kept_shards)

    def _plan(self, parts: list[Summary]) -> Plan:
        return Plan(self._fields, parts, self.options, self.build.scratch, self.build.store, self._base)

    def _recorded(self) -> dict[str, Any]:
        recorded = self._base.manifest.options or self.recorded or self.options.recorded()
        if self.base is None:
            return recorded
        # After a crash nobody can tell whether an append got through, so repeating one must be safe.
        added = digest_of([self.options.shuffle, [part.content() for part in self._parts]])
        return {**recorded, _LAST_APPEND: added}

    def _decode_tasks(self, workers: Threads, redo: set[int]) -> Iterator[DecodeTask]:
        members: dict[int, int] = {}
        scratch, options = self.build.scratch, replace(self.options, metadata=None, token=None)
        for number, part in enumerate(self.source.parts(list(self.source.splits))):
            fields, member = self._fields[str(part.split)], members.setdefault(part.member, len(members))
            yield DecodeTask(
                scratch,
                number,
                sendable(part, fields, scratch, number) if workers.is_afar else part,
                fields,
                options,
                member,
                is_vouched_for=self._is_vouched_for,
                may_reuse=self._resumed,
                may_be_spent=self.source.repeatable and number not in redo,
            )

    def _decode(self, workers: Threads, redo: set[int]) -> None:
        parts = self._parts = []
        results = workers.run(self._decode_tasks(workers, redo), self._shared_folder())

        def take() -> Iterator[Summary]:
            for task, part in results:
                parts.append(part)
                if task.part.in_memory and workers.is_afar:
                    self.build.scratch.remove([spool_file(task.number)])
                yield part

        first = next((part for part in take() if part.rows), None)
        if first is not None and not redo:
            estimate = None if self._rows is None else first.written_bytes * self._rows // first.rows
            if self.announce is not None:
                self.announce(estimate)
            if estimate is not None and self.build.is_local:
                check_room(self.build, estimate, first, workers.count(), self.options.shuffle is not None)
            if self._base.splits:
                self._plan([first])  # rows that don't fit are mostly refused here, and not hours later
        done = sum(part.rows + len(part.skipped) for part in parts)
        with progress_bar(self.label, self._rows, show=self.options.progress, done=done) as bar:
            for part in take():
                bar.update(part.rows + len(part.skipped))
        if first is None and (skipped := [row for part in parts for row in part.skipped]):
            raise SourceError(
                f"none of the {counted(len(skipped), 'row')} can be read. The first: {skipped[0]}"
            )

    def _shared_folder(self) -> str | None:
        return self.build.scratch.passing if self.build.is_local else None

    def _pack(self, workers: Threads, plan: Plan, results: Results) -> None:
        tasks = [task for task in plan.tasks if task.name not in results]
        # Values are small, and stay to the end, so that packing them needs no receipt.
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

    def _complete(self, manifest: Manifest) -> None:
        """Leaves the new store with every file that it needs but the root, and no other."""
        store, sizes, inherited = self.build.store, manifest.data_files(), self._base.inherited(manifest)
        written = {name: sizes[name] for name in sizes.keys() - inherited}
        present = store.sizes()
        if lost := written.items() - present.items():
            raise StoreError(
                f"{store.path(min(lost)[0])} was written, and is now missing or has another size"
            )
        store.remove(present.keys() - {ROOT, *written, *manifest.nodes()})
        for name in inherited:
            store.link(name, self._base.folder)
        for name, metadata in manifest.nodes().items():
            store.write_json(name, metadata)

    def _report(self, report: Report, manifest: Manifest, kept_shards: int) -> Report:
        report.path, report.store_bytes = self.build.destination, manifest.stored_bytes
        report.splits = {
            split.name: split.rows - self._base.rows(split.name)
            for split in manifest.splits
            if split.name in self._fields
        }
        report.source_bytes = sum(split.source_bytes or 0 for split in self.source.splits.values()) or None
        report.skipped = [row for part in self._parts for row in part.skipped]
        if report.skipped:
            report.warnings.insert(0, f"skipped {counted(len(report.skipped), 'row')} with unreadable images")
        if self._base.splits:
            report.notes.append(
                f"appended: it now has {', '.join(f'{s.name} {s.rows:,}' for s in manifest.splits)}"
            )
        if (kept_rows := sum(part.rows for part in self._parts if part.reused)) or kept_shards:
            report.notes.append(
                f"resumed: kept {counted(kept_rows, 'decoded row')} and {counted(kept_shards, 'finished shard')}"
            )
        report.notes[:0] = self.source.notes
        report.warnings[:0] = self.source.warnings
        return report
