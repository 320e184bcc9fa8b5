"""Collects the lines of a program, and tracks what the images are after each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastimg.augment import opcodes as ops
from fastimg.augment.program import ITEM_SIZES, Form, Images, Program
from fastimg.augment.value_table import Tone, stored
from fastimg.errors import UsageError


class NotCovered(UsageError):
    """No kernel gives this step's exact result for these images. The message says why."""


def covered(condition: object, reason: str) -> None:
    if not condition:
        raise NotCovered(reason)


class Builder:
    def __init__(self, source: Form) -> None:
        self.source = source
        self.dtype = source.dtype
        self.channels = source.channels
        self.label = ""
        """The step that lines are being added for, to name in errors."""
        self.stream = 0
        """Which random stream that step draws from."""
        self._lines: list[tuple[str, list[float], bytes]] = []
        self._tone: Tone | None = None

    def copy(self) -> "Builder":
        other = Builder(self.source)
        vars(other).update(vars(self), _lines=list(self._lines))
        return other

    def move(self, code: int, *arguments: float) -> None:
        """A crop or flip. Value steps that wait to be applied can go on waiting."""
        self._append(code, arguments)

    def add(
        self, code: int, *arguments: float, constants: Any = b"", dtype: str = "", channels: int = 0
    ) -> None:
        self._apply_tone()
        self.dtype, self.channels = dtype or self.dtype, channels or self.channels
        self._append(code, arguments, bytes(constants))

    def pixel(self, value: Any, what: str) -> np.ndarray:
        """A number, or one for each channel, as a pixel of the current type."""
        try:
            values = np.array(value, np.float64)
        except (TypeError, ValueError):
            raise NotCovered(f"its {what} is not a number or a list of numbers") from None
        covered(
            values.shape in ((), (1,), (self.channels,)), f"its {what} doesn't fit {self.channels} channels"
        )
        covered(
            self.dtype != "uint8" or ((values >= 0) & (values <= 255)).all(),
            f"its {what} is outside 0 to 255",
        )
        return stored(np.resize(values, self.channels), self.dtype)

    def convert(self, dtype: str, scaling: str | None) -> None:
        if dtype == self.dtype:
            return
        covered(dtype in ITEM_SIZES and dtype != "uint8", f"no kernel makes {dtype} from {self.dtype}")
        if self.dtype == "uint8":
            self._tone = Tone.to_float(self.channels, dtype, scaling)
        elif self._tone is not None:
            self._tone = self._tone.cast(dtype)
        else:
            covered(self.dtype == "float32", f"no kernel makes {dtype} from {self.dtype}")
            self.add(ops.NARROW, ops.NARROW_TYPES.index(dtype), dtype=dtype)
        self.dtype = dtype

    def normalize(self, mean: Sequence[float], deviation: Sequence[float]) -> None:
        if self.dtype == "uint8":
            raise UsageError("it needs float images, and these are uint8; convert them first")
        for name, values in (("mean", mean), ("std", deviation)):
            if len(values) not in (1, self.channels):
                raise UsageError(
                    f"its {name} has {len(values)} values, and the image has {self.channels} channel(s)"
                )
        if not all(deviation):
            raise UsageError("its std has a zero")
        if self._tone is not None:
            self._tone = self._tone.normalized(
                *(np.resize(values, self.channels) for values in (mean, deviation))
            )
        else:
            covered(self.dtype == "float32", f"no kernel normalises {self.dtype} here")
            terms = np.array([np.resize(values, ops.PERIOD) for values in (mean, deviation)], np.float32)
            self.add(ops.NORMALIZE, constants=terms)

    def build(self, *, planar: bool) -> Program:
        self._apply_tone()
        lines, constants = np.zeros((len(self._lines), ops.LINE_WIDTH)), bytearray()
        for line, (_, values, own) in zip(lines, self._lines, strict=True):
            line[: len(values)], line[ops.CONSTANTS] = values, len(constants)
            constants += own + bytes(-len(own) % 16)
        labels = [label for label, _, _ in self._lines]
        return Program(
            self.source,
            Form(self.dtype, self.channels, planar),
            lines,
            np.frombuffer(constants, np.uint8),
            labels,
        )

    def _append(self, code: int, arguments: Sequence[float], constants: bytes = b"") -> None:
        covered(
            all(abs(value) <= ops.MOST_SIDE for value in arguments),
            "an argument is too large or not a number",
        )
        self._lines.append(
            (self.label, [code, ITEM_SIZES[self.dtype], self.channels, 0, self.stream, *arguments], constants)
        )

    def _apply_tone(self) -> None:
        tone, self._tone = self._tone, None
        if tone is None:
            return
        formula = tone.formula()
        if formula is not None and self._gives(formula, tone.table):
            self._append(ops.FORMULA, (), formula.tobytes())
        else:
            self._append(ops.TABLE, (), stored(tone.table, tone.dtype).tobytes())

    def _gives(self, formula: np.ndarray, table: np.ndarray) -> bool:
        """The formula is vectorised and a table is not, but it is used only if it is as exact, here."""
        trial = Builder(Form("uint8", self.channels, planar=True))
        trial.add(ops.FORMULA, constants=formula, dtype="float32")
        every_value = np.tile(np.arange(256, dtype=np.uint8), (self.channels, 1, 1))
        result = trial.build(planar=True).run(Images.of([every_value], trial.source))
        return np.array_equal(result[0][:, 0], table)
