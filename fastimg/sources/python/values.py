"""Classifies columns of Python objects as images, arrays or Arrow values, and converts them to `Rows`."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from fastimg.errors import SourceError
from fastimg.format.layout import DTYPES
from fastimg.format.validate import is_text
from fastimg.network.filesystems import is_url
from fastimg.sources.file_types import is_image_name, is_mask_name, looks_like_image
from fastimg.sources.huggingface.features import image_value, plain_values, require_shallow
from fastimg.sources.rows import Field, ImageFile, Rows, Unreadable

_ARROW_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))


def as_numpy(value: Any) -> Any:
    """Tensors and other libraries' arrays as NumPy's; anything else as it is."""
    if is_tensor(value):
        plain = value.detach().cpu()
        return (plain.float() if str(plain.dtype) == "torch.bfloat16" else plain).numpy()
    is_array = hasattr(value, "__array__") and not isinstance(value, Image.Image | np.generic)
    return np.asarray(value) if is_array else value


def field_for(name: str, values: Iterable[object], *, as_given: bool = False) -> Field:
    """Infers a column's kind from its first value that isn't null or empty.

    With `as_given`, only unmistakable images count as images, so that other values are read back unchanged.
    """
    if not is_text(name):
        raise SourceError(f"column names must be strings of valid text, not {name!r}")
    filled = (value for value in values if value is not None and not (isinstance(value, list) and not value))
    first = next(filled, None)
    if isinstance(first, list | tuple) and first and _is_image(name, first[0], as_given):
        return Field(name, "images")
    if _is_image(name, first, as_given):
        return Field(name, "image")
    if isinstance(first, Mapping) and not as_given:
        rows = [first, *(row for row in itertools.islice(filled, 64) if isinstance(row, Mapping))]
        tensors = {key: [row[key] for row in rows if is_tensor(row.get(key))] for key in first}
        return Field(
            name, feature={key: _tensor_feature(group) for key, group in tensors.items() if group} or None
        )
    array = as_numpy(first)
    is_numeric = isinstance(array, np.ndarray) and array.ndim and array.dtype.kind in "biufc"
    return Field(name, "array" if is_numeric else "value")


def _tensor_feature(tensors: list[Any]) -> dict[str, object]:
    """Records the tensors' type. It prefers one that has elements, as empty ones often have an arbitrary dtype."""
    tensor = next((tensor for tensor in tensors if tensor.numel()), tensors[0])
    array, kind = as_numpy(tensor), type(tensor).__name__
    return {"_type": "Tensor", "kind": kind, "dtype": array.dtype.name, "item_shape": list(array.shape[1:])}


def python_rows(columns: Mapping[str, Any], fields: list[Field], origin: str, first_row: int) -> Rows:
    rows = Rows({}, origin, first_row)
    for field in fields:
        values = columns[field.name]
        if field.kind == "value":
            rows.columns[field.name] = arrow_column(values, field.name, origin, first_row)
        elif field.kind == "array":
            rows.columns[field.name] = _arrays(values, field.name, rows)
        elif field.kind == "images":
            rows.columns[field.name] = [
                list(map(_image, row)) if isinstance(row, list | tuple) else None for row in values
            ]
        elif isinstance(values, np.ndarray) and values.ndim > 2 and not _channels_first(values.shape[1:]):
            rows.columns[field.name] = values
        else:
            rows.columns[field.name] = list(map(_image, values))
    return rows


def arrow_column(values: Iterable[object], name: str, origin: str, first_row: int = 0) -> pa.Array:
    column = _as_arrow(values, name, origin, first_row)
    require_shallow(column.type, f"{origin}, column {name!r}")
    return column


def _as_arrow(values: Iterable[object], name: str, origin: str, first_row: int) -> pa.Array:
    if isinstance(values, pa.ChunkedArray | pa.Array):
        return plain_values(values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values, None)
    try:
        return pa.array(values if isinstance(values, np.ndarray) and values.ndim == 1 else list(values))
    except _ARROW_ERRORS:
        plain = list(map(_plain, values))
    try:
        return pa.array(plain)
    except _ARROW_ERRORS as error:
        good, bad = 0, len(plain)  # the shortest run of rows that fails ends at the culprit
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                pa.array(plain[:middle])
                good = middle
            except _ARROW_ERRORS:
                bad = middle
        raise SourceError(
            f"{origin}, row {first_row + good}, column {name!r}: {plain[good]!r:.80} can't be stored"
            f"{' with the values before it' if good else ''} ({error})"
        ) from None


def _plain(value: object) -> object:
    value = as_numpy(value)
    if isinstance(value, np.ndarray):
        # The pixels of masks must not become Python numbers.
        if value.ndim > 1 and value.dtype in (np.uint8, bool):
            return list(value if value.ndim == 2 else map(_plain, value))
        return value[()] if value.ndim == 0 else value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _arrays(values: Sequence[object] | np.ndarray, name: str, rows: Rows) -> np.ndarray | list[np.ndarray]:
    is_stacked = isinstance(values, np.ndarray) and values.ndim > 1
    arrays: Any = values if is_stacked else [np.asarray(as_numpy(value)) for value in values]
    for row, array in enumerate(arrays[:1] if is_stacked else arrays):
        if array.dtype.name not in DTYPES or not array.ndim:
            where = f"{rows.where(row)}, column {name!r}"
            raise SourceError(f"{where}: expected a numeric array, not {values[row]!r:.80}")
    if is_stacked:
        return arrays.astype(arrays.dtype.name, copy=False)
    return [array.astype(array.dtype.name, copy=False) for array in arrays]


def _channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] <= 4 < shape[2]


def _is_image(name: str, value: object, as_given: bool) -> bool:
    if isinstance(value, Image.Image):
        return True
    if isinstance(value, str | os.PathLike):
        image = None if as_given else image_value(value)
        return looks_like_image(image) and (is_image_name(name) or os.path.exists(value))
    if isinstance(value, bytes) or (isinstance(value, dict) and value and set(value) <= {"bytes", "path"}):
        return looks_like_image(image_value(value))
    array = as_numpy(value)
    is_numeric = isinstance(array, np.ndarray) and array.dtype.kind in "buif"
    if not is_numeric or array.ndim not in (2, 3) or not array.size:
        return False
    if as_given:
        return array.dtype in (np.uint8, np.uint16) and array.shape[2:] in ((), (3,), (4,))
    if array.ndim == 2 or array.shape[2] <= 4 or _channels_first(array.shape):
        is_named = is_image_name(name) or (is_mask_name(name) and "mask" in name.lower())
        return array.dtype == np.uint8 or is_named
    # With more bands it could be a volume, or have its bands first, so the name and the shape must both agree.
    height, width, bands = array.shape
    bands_are_last = width != bands and (height == width or bands < min(height, width))
    return bands_are_last and is_image_name(name) and not is_tensor(value)


def _image(value: object) -> object:
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    array = as_numpy(image_value(value))
    if isinstance(array, np.ndarray) and array.ndim == 3:
        is_chw_tensor = is_tensor(value) and array.shape[0] <= 4
        return array.transpose(1, 2, 0) if is_chw_tensor or _channels_first(array.shape) else array
    return array


def is_lazy_array(value: object) -> bool:
    return all(hasattr(type(value), name) for name in ("chunks", "dtype", "shape", "__array__"))


def as_mapping(source: Any) -> Any:
    """A zarr group as the mapping that an h5py group already is. Anything else stays as it is."""
    is_group = type(source).__module__.startswith("zarr.") and hasattr(source, "groups")
    return {name: as_mapping(source[name]) for name in sorted(source)} if is_group else source


class LazyColumn:
    """An h5py, zarr or dask array, read one slice at a time."""

    def __init__(self, array: Any) -> None:
        metadata = array.dtype.metadata or {}
        is_text = "h5py_encoding" in metadata or metadata.get("vlen") in (str, bytes)
        self._array = array.asstr() if is_text else array
        self._length = int(array.shape[0])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: slice) -> np.ndarray:
        values = np.asarray(self._array[rows])
        # Arrow can't convert NumPy's StringDType.
        return values.astype(object) if values.dtype.kind == "T" else values

    def __iter__(self) -> Iterator[object]:
        return (self[row : row + 1][0] for row in range(self._length))


def with_images_loaded(rows: Rows, fields: list[Field]) -> Rows:
    """A copy with lazy PIL images loaded and paths made absolute, so that another process can use it."""
    columns = dict(rows.columns)
    for field in fields:
        if field.kind.startswith("image") and not isinstance(columns[field.name], np.ndarray):
            columns[field.name] = list(map(_loaded, columns[field.name]))
    return replace(rows, columns=columns)


def _loaded(cell: object) -> object:
    if isinstance(cell, Image.Image):
        try:
            cell.load()
        except Exception as error:  # recorded now, as a second `load` may succeed and give half an image
            return Unreadable(str(error) or type(error).__name__)
    elif isinstance(cell, ImageFile) and not is_url(cell.path):
        return ImageFile(os.path.abspath(cell.path))
    elif isinstance(cell, list):
        return list(map(_loaded, cell))
    return cell


def image_state(image: Image.Image) -> tuple[object, ...]:
    """Everything that affects an image's stored pixels. Pillow's own pickle drops a palette's alpha."""
    content, palette = image.tobytes(), image.getpalette(None)
    colours = image.palette and palette and (bytes(palette), image.palette.mode)
    return image.mode, image.size, content, colours, image.info.get("transparency"), image.format


def image_from_state(
    mode: str,
    size: tuple[int, int],
    content: bytes,
    colours: tuple[bytes, str] | None,
    transparency: object,
    format: str | None,
) -> Image.Image:
    image = Image.frombytes(mode, size, content)
    if colours:
        image.putpalette(*colours)
    if transparency is not None:
        image.info["transparency"] = transparency
    image.format = format
    return image
