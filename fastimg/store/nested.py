"""Arrow's nested lists as flat NumPy arrays, and back."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def numpy_dtype(kind: pa.DataType) -> np.dtype:
    """For a numeric type. Some versions of pyarrow need pandas for their own `to_pandas_dtype`."""
    return np.dtype(f"float{kind.bit_width}" if pa.types.is_floating(kind) else str(kind))


def innermost(kind: pa.DataType) -> tuple[pa.DataType, int]:
    """The type inside all the lists, and the number of those."""
    depth = 0
    while is_list(kind):
        kind, depth = kind.value_type, depth + 1
    return kind, depth


def children(values: pa.StructArray) -> dict[str, pa.Array]:
    return dict(zip(values.type.names, values.flatten(), strict=True))


def struct_of(fields: dict[str, pa.Array]) -> pa.StructArray:
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def numbers(values: pa.Array) -> np.ndarray | None:
    """Numbers, or fixed-size lists of them, as one array. None for anything else, or if there is a null."""
    shape = [len(values)]
    while pa.types.is_fixed_size_list(values.type) and not values.null_count:
        shape.append(values.type.list_size)
        values = values.flatten()
    if values.null_count or not is_number(values.type):
        return None
    if pa.types.is_boolean(values.type):
        return values.to_numpy(zero_copy_only=False).reshape(shape)
    # `to_numpy` would import pandas, which takes half as long as converting MNIST.
    dtype = numpy_dtype(values.type)
    content, offset = (values.buffers()[1], values.offset * dtype.itemsize) if len(values) else (b"", 0)
    return np.frombuffer(content, dtype, len(values), offset).reshape(shape)


def dense(value: pa.Scalar) -> np.ndarray:
    """A number, or nested lists of equal lengths, as an array of its own. An empty list has one axis."""
    items, shape = pa.repeat(value, 1) if not is_list(value.type) else value.values, []
    shape += [len(items)] * is_list(value.type)
    while is_list(items.type) and len(items):
        shape.append(len(items[0]))
        items = items.flatten()
    return np.array(numbers(items) if len(items) else ()).reshape(shape)


def lengths(lists: pa.Array) -> np.ndarray:
    """A null counts as an empty list, as it does in `flatten`."""
    if pa.types.is_null(lists.type):
        return np.zeros(len(lists), np.int64)
    counts = lists.value_lengths()
    return np.asarray(numbers(counts.fill_null(0) if counts.null_count else counts), np.int64)


def starts_of(counts: np.ndarray | Sequence[int]) -> np.ndarray:
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def lists_of(items: pa.Array, counts: np.ndarray | Sequence[int]) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(starts_of(counts), pa.int32()), items)


def fixed_lists(table: np.ndarray) -> pa.FixedSizeListArray:
    """A float32 list for each row of the table."""
    return pa.FixedSizeListArray.from_arrays(pa.array(table.astype(np.float32).ravel()), table.shape[1])
