"""Drives one conversion through its two steps, inside a build folder."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from fastimg.augment.program import kernels
from fastimg.conversion.arrays import ArrayMaker
from fastimg.conversion.decode import decoder_versions
from fastimg.conversion.decode_part import DecodeTask
from fastimg.conversion.pack import Plan, Results
from fastimg.conversion.parts import Summary
from fastimg.conversion.report import Report
from fastimg.conversion.running import run_in_order
from fastimg.errors import SourceError, StoreError
from fastimg.format import layout
from fastimg.format.manifest import ROOT, Manifest
from fastimg.format.publish import Build
from fastimg.options import Options
from fastimg.progress import progress_bar
from fastimg.sources.rows import Source
from fastimg.units import counted, format_bytes


class Job:
    def __init__(
        self,
        source: Source,
        options: Options,
        build: Build,
        announce: Callable[[int | None], None] | None = None,
        *,
        resumable: bool = False,
        recorded: dict[str, Any] | None = None,
        label: str = "Decoding",
    ) -> None:
        """`announce` is told the store's likely size, as soon as the first rows show it.

        A `resumable` job goes on from the parts that its build folder has, and keeps them if it fails;
        the caller vouches that they are of this source. `recorded` replaces the options in the metadata.
        """
        self._resumable = resumable
        self._recorded = options.recorded() if recorded is None else recorded
        self._label = label
        self._announce = announce
        self.source = source
        self.options = options
        self.build = build
        self.report = Report(build.destination)
        self._fields = {str(name): split.fields for name, split in source.splits.items()}
        counts = [split.rows for split in source.splits.values()]
        self._rows = None if None in counts else sum(filter(None, counts))

    def run(self) -> Report:
        """Builds and publishes the store. The caller holds the build's lock."""
        build, report = self.build, self.report
        started = time.perf_counter()
        if self.options.resize is not None:
            kernels()  # here, rather than on several threads at once
        build.discard(keep_scratch=self._resumable)
        try:
            with ThreadPoolExecutor(self.options.workers, "fastimg-convert") as pool:
                manifest = self._pack(pool, self._decode(pool))
            build.store.write_json(ROOT, manifest.zarr_metadata())
            build.publish()
        except BaseException:
            build.discard(keep_scratch=self._resumable)
            raise
        report.splits = {split.name: split.rows for split in manifest.splits}
        report.source_bytes = sum(split.source_bytes or 0 for split in self.source.splits.values()) or None
        report.seconds = time.perf_counter() - started
        report.store_bytes = manifest.stored_bytes
        report.notes[:0] = self.source.notes
        report.warnings[:0] = self.source.warnings
        return report

    def _decode_tasks(self) -> Iterator[DecodeTask]:
        members: dict[int, int] = {}
        for number, part in enumerate(self.source.parts(list(self.source.splits))):
            fields, member = self._fields[str(part.split)], members.setdefault(part.member, len(members))
            yield DecodeTask(self.build.scratch, number, part, fields, self.options, member, self._resumable)

    def _decode(self, pool: Executor) -> list[Summary]:
        parts: list[Summary] = []
        skipped = self.report.skipped
        results = (part for _, part in run_in_order(pool, self._decode_tasks(), self.options.workers + 2))
        for part in results:
            parts.append(part)
            if part.rows:
                self._check_room(part)
                break
        with progress_bar(self._label, self._rows, show=self.options.progress) as bar:
            bar.update(sum(part.rows + len(part.skipped) for part in parts))
            for part in results:
                parts.append(part)
                bar.update(part.rows + len(part.skipped))
        skipped += [row for part in parts for row in part.skipped]
        if skipped and not any(part.rows for part in parts):
            raise SourceError(
                f"none of the {counted(len(skipped), 'row')} can be read. The first: {skipped[0]}"
            )
        if skipped:
            self.report.warnings.append(f"skipped {counted(len(skipped), 'row')} with unreadable images")
        return parts

    def _check_room(self, first: Summary) -> None:
        estimate = None if self._rows is None else first.written_bytes * self._rows // first.rows
        if self._announce is not None:
            self._announce(estimate)
        if estimate is None:
            return
        # Packing deletes parts as it goes, unless it has to reorder their rows.
        reordered = self.options.shuffle is not None or (
            first.positions is not None and (np.diff(first.positions) != 1).any()
        )
        needed = estimate + (
            estimate if reordered else min(estimate, self.options.workers * layout.SIZING.shard_bytes)
        )
        free = shutil.disk_usage(self.build.root).free + first.written_bytes
        if needed > free:
            raise StoreError(
                f"{self.build.destination} would take about {format_bytes(estimate)}, and {format_bytes(needed)} "
                f"while it is written, but its disk has {format_bytes(free)} free. "
                "Make it smaller with resize= (--resize), or choose another disk."
            )

    def _pack(self, pool: Executor, parts: list[Summary]) -> Manifest:
        scratch = self.build.scratch
        plan = Plan(
            self._fields,
            parts,
            self.options,
            scratch,
            ArrayMaker(self.build.store, layout.SIZING),
            self.report,
        )
        readers = Counter(name for task in plan.tasks for name in task.inputs)
        results: Results = {}
        with progress_bar("Packing", len(plan.tasks), show=self.options.progress, unit=" files") as bar:
            for task, result in run_in_order(pool, plan.tasks, self.options.workers + 1):
                results[task.name] = result
                for name in task.inputs:
                    readers[name] -= 1
                    if not readers[name]:
                        scratch.remove(name)
                bar.update()
        return Manifest(plan.finish(results), self._recorded, decoder_versions())
