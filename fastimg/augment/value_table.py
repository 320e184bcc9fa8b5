"""What a run of value steps does to uint8 pixels, kept as its result for each of the 256 values."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.opcodes import PERIOD


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """`values` as float32, after rounding to `dtype`."""
    values = np.array(values, np.float32)
    if dtype == "bfloat16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)
    return values.astype(dtype).astype(np.float32)


def stored(values: np.ndarray, dtype: str) -> np.ndarray:
    """`values` as they lie in memory. NumPy has no bfloat16, so that is its bits."""
    if dtype == "bfloat16":
        return (rounded(values, dtype).view(np.uint32) >> 16).astype(np.uint16)
    return np.asarray(values).astype(dtype)


@dataclass(frozen=True)
class Tone:
    """Each step rounds as torch's own arithmetic does, so the results are torchvision's to the bit."""

    table: np.ndarray
    dtype: str
    scale: float | None
    """With `mean` and `deviation`, a formula that may give the same; None if there can't be one."""
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def to_float(cls, channels: int, dtype: str, scaling: str | None) -> "Tone":
        """`scaling` is "divide" or "multiply": torchvision does both, and they differ in the last bit."""
        values = np.tile(np.arange(256, dtype=np.float32), (channels, 1))
        scale = {None: 1.0, "divide": 1 / 255, "multiply": float(np.float32(1 / 255))}[scaling]
        values = values / np.float32(255) if scaling == "divide" else values * np.float32(scale)
        return cls(rounded(values, dtype), dtype, scale, np.zeros(channels), np.ones(channels))

    def cast(self, dtype: str) -> "Tone":
        return Tone(rounded(self.table, dtype), dtype, None, self.mean, self.deviation)

    def normalized(self, mean: np.ndarray, deviation: np.ndarray) -> "Tone":
        mean, deviation = rounded(mean, self.dtype), rounded(deviation, self.dtype)
        table = rounded(rounded(self.table - mean[:, None], self.dtype) / deviation[:, None], self.dtype)
        is_first = not self.mean.any() and (self.deviation == 1).all()
        return Tone(table, self.dtype, self.scale if is_first else None, mean, deviation)

    def formula(self) -> np.ndarray | None:
        """Terms of `(value * scale - mean) / deviation`, with each factor as the sum of two float32s."""
        if self.scale is None or self.dtype != "float32":
            return None
        scale, gain = np.array([self.scale]), 1 / self.deviation.astype(np.float64)
        terms = (scale, scale - scale.astype(np.float32), self.mean, gain, gain - gain.astype(np.float32))
        return np.array([np.resize(term, PERIOD) for term in terms], np.float32)
