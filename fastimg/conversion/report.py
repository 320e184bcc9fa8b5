"""What a conversion did."""

from dataclasses import dataclass, field

from fastimg.errors import printable
from fastimg.system.units import counted, format_bytes

_MAX_LISTED = 10


@dataclass
class Report:
    """What `fastimg.convert` has done, or in a dry run would do. Printing it gives a short summary.

    Attributes:
        path: The store's path.
        splits: The rows written to each split.
        source_bytes: The source's size, where that is known.
        store_bytes: The store's size; in a dry run, an estimate.
        seconds: How long it took.
        skipped: The place and cause of each row that `on_error="skip"` left out.
        notes: What was inferred or left unused.
        warnings: What may be wrong. Each is also raised as a `DataWarning`.
        is_dry_run: Nothing was written.
        contents: For a dry run, lines that give each split's columns, classes and a few rows.
        form_bytes: For a dry run, the likely size with each value of `pixels=` that can hold the images.

    Example:
        report = fastimg.convert("photos", dry_run=True)
        print(report.rows, report.form_bytes["jpeg"])
    """

    path: str
    splits: dict[str, int] = field(default_factory=dict)
    source_bytes: int | None = None
    store_bytes: int = 0
    seconds: float = 0.0
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_dry_run: bool = False
    contents: list[str] = field(default_factory=list)
    form_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The rows written to all splits together."""
        return sum(self.splits.values())

    def __str__(self) -> str:
        splits = ", ".join(f"{name} {rows:,}" for name, rows in self.splits.items())
        before = f"{format_bytes(self.source_bytes)} before, " if self.source_bytes else ""
        lines = [
            f"Would write {self.path or 'a store'}" if self.is_dry_run else f"Wrote {self.path}",
            f"  rows     {self.rows:,} ({splits})",
            f"  size     {before}{'about ' * self.is_dry_run}{format_bytes(self.store_bytes)} stored",
            *(f"  {line}" for line in self.contents or [f"time     {self.seconds:.2f} s"]),
            *(f"  note     {note}" for note in self.notes),
            *(f"  warning  {warning}" for warning in self.warnings),
            *(f"  skipped  {row}" for row in self.skipped[:_MAX_LISTED]),
        ]
        if len(self.skipped) > _MAX_LISTED:
            lines.append(f"  skipped  and {counted(len(self.skipped) - _MAX_LISTED, 'more row')}")
        return "\n".join(map(printable, lines))
