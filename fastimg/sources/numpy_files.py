"""NumPy's `.npy` and `.npz` files, such as Keras's `mnist.npz`."""

import numpy as np

from fastimg.errors import SourceError
from fastimg.network.filesystems import is_url
from fastimg.options import Options
from fastimg.sources.combining import combine
from fastimg.sources.file_types import extension
from fastimg.sources.files import FileSet, open_file, reading
from fastimg.sources.python.reader import columns_source
from fastimg.sources.rows import Source
from fastimg.sources.splits import SPLIT_WORDS

_IMAGE_KEYS = ("x", "images", "arr_0")
_LABEL_KEYS = ("y", "labels", "arr_1")
_USUAL_NAMES = dict.fromkeys(_IMAGE_KEYS, "image") | dict.fromkeys(_LABEL_KEYS, "label")


def claims(name: str) -> bool:
    return extension(name) == "npz"


def accepts(head: bytes, name: str) -> bool:
    return head.startswith(b"\x93NUMPY") or (head.startswith(b"PK\x03\x04") and claims(name))


def read(files: FileSet, options: Options) -> Source:
    members = []
    for file_split, split_files in files.splits.items():
        for file in split_files:
            splits: dict[str | None, dict[str, np.ndarray]] = {}
            for key, array in _arrays(file.path).items():
                words = key.split("_")
                split = next((word for word in words if word in SPLIT_WORDS and len(words) > 1), None)
                name = "_".join(word for word in words if word != split)
                name = _USUAL_NAMES.get(name.lower(), name)
                values = array[:, 0] if name == "label" and array.shape[1:] == (1,) else array
                splits.setdefault(split or file_split, {})[name] = values
            for split, columns in splits.items():
                members.append((split, columns_source(columns, file.path, options)))
    return combine(members, options)


def _arrays(path: str) -> dict[str, np.ndarray]:
    with reading(path, "NumPy arrays"), open_file(path) as stream:
        can_map = stream.read(1) == b"\x93" and not is_url(path)
        stream.seek(0)
        loaded = np.load(path if can_map else stream, mmap_mode="r" if can_map else None, allow_pickle=False)
        arrays = {"image": np.asarray(loaded)} if isinstance(loaded, np.ndarray) else dict(loaded)
    if not arrays or not all(array.ndim for array in arrays.values()):
        raise SourceError(f"{path} must hold arrays with a row for each sample")
    return arrays
