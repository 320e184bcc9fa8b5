"""`dry_run=True`: converts a small sample into a temporary folder, and estimates the whole store from it."""

import os
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fastimg.conversion.job import Job
from fastimg.conversion.report import Report
from fastimg.conversion.sizes import SAMPLE_ROWS, SizeSample, as_option
from fastimg.format.manifest import SplitSpec
from fastimg.format.publish import Build
from fastimg.options import PIXEL_FORMS, Options
from fastimg.sources.detect import open_source
from fastimg.sources.rows import Blank, Field, ImageFile, Part, Rows
from fastimg.store.columns.base import describe
from fastimg.store.files import read_manifest
from fastimg.system.units import counted, format_bytes, listing

_SHOWN_ROWS = 3


def sampled_report(given: object, options: Options, destination: str) -> Report:
    sampling = replace(options, limit=min(options.limit or SAMPLE_ROWS, SAMPLE_ROWS), progress=False)
    source = open_source(given, sampling)
    sample_pieces = [(part, rows) for part in source.parts(list(source.splits)) for rows in part.read()]
    read = {name: [pair for pair in sample_pieces if pair[0].split == name] for name in source.splits}
    samples = {
        name: SizeSample([rows for _, rows in read[name]], split.fields, sampling)
        for name, split in source.splits.items()
    }

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        for name, measured in samples.items():
            for (part, _rows), rows in zip(read[name], measured.pieces, strict=True):
                if len(rows):
                    yield replace(Part.holding(name, rows), member=part.member)

    # No identity, as finding one could read the whole source.
    splits = {name: replace(split, is_sample=False) for name, split in source.splits.items()}
    sample = replace(source, splits=splits, parts=parts, identity=lambda: None, paths=(), is_only_files=False)
    with tempfile.TemporaryDirectory() as folder:
        build = Build(os.path.join(folder, "sample"))
        with build.locked(wait=False):
            report = Job(sample, sampling, build).run()
        manifest = read_manifest(build.destination)

    report.path, report.is_dry_run, report.store_bytes = destination, True, 0
    sizes: list[dict[str, float]] = []
    for spec in manifest.splits:
        split, measured = source.splits[spec.name], samples[spec.name]
        rows = spec.rows + measured.left_out
        if split.total is None and rows == sampling.limit:
            report.notes.append(f"the length of {spec.name!r} is unknown, so only its first rows are counted")
        rows = rows if split.total is None else min(split.total, options.limit or split.total)
        report.splits[spec.name] = rows
        sample_bytes = measured.scales[options.pixels] * _sample_bytes(spec)
        report.store_bytes += round(sample_bytes * rows / max(spec.rows, 1))
        sizes.append({form: size * rows for form, size in measured.bytes_per_row().items()})
        sampled = [(rows, row) for _, rows in read[spec.name] for row in range(len(rows))]
        shown = np.linspace(0, len(sampled) - 1, min(_SHOWN_ROWS, len(sampled)), dtype=int)
        report.contents += [
            f"{spec.name}: {counted(rows, 'row')}, judging by {spec.rows:,} of them",
            *([f"  from {split.origin}"] if split.origin else []),
            *(
                f"  {column.name}: {describe(column)}"
                + (f": {listing(column.classes, 6)}" if column.classes else "")
                for column in spec.columns
            ),
            *(f"  {_describe_row(*sampled[int(place)], split.fields)}" for place in shown),
        ]
    if any(column.is_pixels for spec in manifest.splits for column in spec.columns):
        report.form_bytes = {
            form: report.store_bytes
            if form == options.pixels
            else round(sum(split_sizes[form] for split_sizes in sizes))
            for form in PIXEL_FORMS
            if form == options.pixels or all(form in split_sizes for split_sizes in sizes)
        }
        report.contents[:0] = [
            f"forms    {as_option(form, options)}: "
            + (
                f"about {format_bytes(report.form_bytes[form])}"
                if form in report.form_bytes
                else "can't hold these images"
            )
            for form in PIXEL_FORMS
        ]
    return report


def _sample_bytes(split: SplitSpec) -> int:
    """Leaves out the last chunk's padding, which would dominate a small sample."""
    return sum(array.rows * array.row_bytes for column in split.columns for array in column.arrays())


def _describe_row(rows: Rows, row: int, fields: Collection[Field]) -> str:
    first_image = next((field for field in fields if field.kind.startswith("image")), None)

    def cell(field: Field) -> str:
        value = rows.columns[field.name][row]
        if isinstance(value, pa.Scalar):
            plain = value.as_py()
            if field.objects is not None:
                labels = plain[field.objects.labels] if field.objects.labels else []
                names = dict(enumerate(field.classes or ()))
                shown = f" ({listing((names.get(label, label) for label in labels), 4)})" if labels else ""
                return counted(len(plain[field.objects.boxes]), "object") + shown
            has_name = field.classes and isinstance(plain, int) and 0 <= plain < len(field.classes)
            return f"{plain} ({field.classes[plain]!r})" if field.classes and has_name else f"{plain!r:.60}"
        if isinstance(value, Blank):
            return "blank"
        files = rows.files.get(field.name) or (rows.names if field is first_image else None)
        name = value.path if isinstance(value, ImageFile) else files[row] if files else None
        return name or f"<{'array' if isinstance(value, np.ndarray) else field.kind}>"

    return f"row {rows.number(row)}: " + ", ".join(f"{field.name}={cell(field)}" for field in fields)
