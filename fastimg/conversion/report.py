"""What a conversion did."""

from dataclasses import dataclass, field

from fastimg.units import counted, format_bytes

_MOST_LISTED = 10


@dataclass
class Report:
    """Returned by `fastimg.convert`. Printing it gives a short summary."""

    path: str
    splits: dict[str, int] = field(default_factory=dict)
    """Rows written to each split."""
    source_bytes: int | None = None
    store_bytes: int = 0
    seconds: float = 0.0
    skipped: list[str] = field(default_factory=list)
    """Place and cause of each row left out by `on_error="skip"`."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(self.splits.values())

    def __str__(self) -> str:
        splits = ", ".join(f"{name} {rows:,}" for name, rows in self.splits.items())
        before = f"{format_bytes(self.source_bytes)} before, " if self.source_bytes else ""
        lines = [
            f"Wrote {self.path}",
            f"  rows     {self.rows:,} ({splits})",
            f"  size     {before}{format_bytes(self.store_bytes)} stored",
            f"  time     {self.seconds:.2f} s",
            *(f"  note     {note}" for note in self.notes),
            *(f"  warning  {warning}" for warning in self.warnings),
            *(f"  skipped  {row}" for row in self.skipped[:_MOST_LISTED]),
        ]
        if len(self.skipped) > _MOST_LISTED:
            lines.append(f"  skipped  and {counted(len(self.skipped) - _MOST_LISTED, 'more row')}")
        return "\n".join(lines)
