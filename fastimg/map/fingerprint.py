"""A function's fingerprint: a digest of its code and of each value that it uses. Nothing here is ever unpickled."""

import copyreg
import enum
import functools
import gc
import importlib
import importlib.util
import io
import logging
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from fastimg.errors import UsageError
from fastimg.format.manifest import digest_of
from fastimg.map.code import References, closure_of, library_of, outline, references
from fastimg.sources.python.values import is_tensor
from fastimg.store.base_store import BaseStore, fingerprint

_PLAIN = frozenset({type(None), bool, int, float, complex, str, range, type(...), type(NotImplemented)})
_WITHOUT_EFFECT = (type(threading.Lock()), type(threading.RLock()), logging.Logger)
_CLASS_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__qualname__", "__firstlineno__", "_abc_impl"}
    | {"__annotations__", "__annotate_func__", "__annotations_cache__", "__static_attributes__"}
    | {"__dataclass_fields__", "__dataclass_params__", "__slotnames__", "__orig_bases__", "__parameters__"}
)
_TOKENIZER_BOOKKEEPING = frozenset(
    {"name_or_path", "init_kwargs", "init_inputs", "vocab_file", "merges_file"}  # where it came from
    | {"deprecation_warnings", "cache"}  # what changes as it is called
)
_Chains = Iterable[tuple[str, ...]]
"""The attributes that code takes from a module: `("a", "b")` for `module.a.b`, and `()` for the module itself."""
_WHOLE: _Chains = ((),)


class FingerprintError(UsageError):
    """Something that a function uses has no state that can be read."""


class Fingerprint:
    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        self._labels: dict[int, tuple[str, object]] = {}
        self._in_progress: dict[int, int] = {}
        self._trail: list[str] = []
        self._sentinels: dict[object, int] = {}

    def add(self, label: str, value: object) -> None:
        self._trail = [label]
        try:
            if isinstance(value, FunctionType) and library_of(_module_of(value)) is None:
                self._labels[id(value)] = label, value
                self.parts[label] = digest_of(self._function(value, ""))
            else:
                self.parts[label] = digest_of(self._describe(value))
        except RecursionError:
            raise self._error(value, "it is nested too deeply") from None

    def _part(self, wanted: str, value: object, describe: Callable[[], object]) -> str:
        """Describes `value` under a label of its own, so that a cache miss can say what changed."""
        if id(value) not in self._labels:
            label = self._claim(wanted)
            self._labels[id(value)] = label, value
            outer, self._in_progress = self._in_progress, {}
            self.parts[label] = digest_of(describe())
            self._in_progress = outer
        return self._labels[id(value)][0]

    def _claim(self, wanted: str) -> str:
        """A label that no part has yet."""
        label, number = wanted, 1
        while label in self.parts:
            label = f"{wanted} ({(number := number + 1)})"
        self.parts[label] = ""
        return label

    def _variable(self, wanted: str, value: object, chains: _Chains = _WHOLE) -> str:
        label = self._claim(wanted)
        self._trail.append(wanted)
        described = self._module(value, chains) if isinstance(value, ModuleType) else self._describe(value)
        self._trail.pop()
        self.parts[label] = digest_of(described)
        return label

    def _record_library(self, module: str | None) -> bool:
        """Whether the module is an installed library's. If so, its version becomes a part."""
        if (library := library_of(module)) is not None:
            self.parts[f"the version of `{library[0]}`"] = library[1]
        return library is not None

    def _function(self, function: FunctionType, owner: str) -> object:
        code, referenced = function.__code__, references(function.__code__)
        used = [
            self._variable(f"global `{name}`{owner}", function.__globals__[name], chains)
            for name, chains in referenced.globals.items()
            if name in function.__globals__
        ]
        for name, value in closure_of(function).items():
            used.append(
                self._variable(f"closure variable `{name}`{owner}", value, referenced.cells.get(name, _WHOLE))
            )
        if function.__defaults__ or function.__kwdefaults__:
            used.append(
                self._variable(f"a default argument{owner}", (function.__defaults__, function.__kwdefaults__))
            )
        used += self._surroundings(function, referenced, owner)
        imported = [self._import(function, *statement) for statement in referenced.imports]
        return [outline(code), used, imported, self._describe(vars(function))]

    def _surroundings(self, function: FunctionType, referenced: References, owner: str) -> list[str]:
        """What code can read without naming it: the command line, and its module by `globals()`."""
        used, namespace = [], function.__globals__
        if not referenced.names.isdisjoint(("argv", "parse_args", "parse_known_args")):
            used.append(self._variable("`sys.argv`", sys.argv))
        if hidden := referenced.names & {"import_module", "__import__"}:
            raise self._error(function, f"it reaches code through {min(hidden)}")
        if (referenced.globals.keys() & {"globals", "eval", "exec"}) - namespace.keys():
            names = sorted(name for name in namespace if not name.startswith("__"))
            used += [self._variable(f"global `{name}`{owner}", namespace[name]) for name in names]
        return used

    def _import(self, function: FunctionType, name: str, level: int, names: tuple[str, ...]) -> object:
        try:
            name = importlib.util.resolve_name("." * level + name, function.__globals__.get("__package__"))
            if self._record_library(name):
                return name
            module = __import__(name, fromlist=names or ["__name__"])
        except ImportError:
            return [name, "missing"]
        return self._module(module, [(imported,) for imported in names] or _WHOLE)

    def _module(self, module: ModuleType, chains: _Chains) -> object:
        name, namespace = module.__name__, vars(module)
        if self._record_library(name):
            return ["library", name]
        if str(namespace.get("__file__")).endswith((".so", ".pyd")):
            with open(namespace["__file__"], "rb") as file:
                return xxhash.xxh3_128_hexdigest(file.read())
        if any(not chain or chain[0] not in namespace or chain[0] == "__dict__" for chain in chains):
            names = [key for key in namespace if not key.startswith("__") or key == "__getattr__"]
            describe = lambda: [self._variable(f"`{name}.{key}`", namespace[key]) for key in sorted(names)]  # noqa: E731
            return self._part(f"module `{name}`", module, describe)
        firsts = sorted({chain[0] for chain in chains})
        return [
            self._variable(
                f"`{name}.{key}`", namespace[key], [chain[1:] for chain in chains if chain[0] == key]
            )
            for key in firsts
        ]

    def _class(self, kind: type) -> object:
        attributes = {name: value for name, value in vars(kind).items() if name not in _CLASS_BOOKKEEPING}
        if issubclass(kind, enum.Enum):
            # Names like `_this_` are the enum module's own records, and some of them change with use.
            attributes = {
                name: value
                for name, value in attributes.items()
                if not _is_sunder(name) or callable(getattr(value, "__func__", value))
            }
            attributes |= {
                name: (
                    place,
                    member.value,
                    {key: value for key, value in vars(member).items() if not _is_sunder(key)},
                )
                for place, (name, member) in enumerate(kind.__members__.items())
            }
        return self._describe((type(kind), kind.__bases__, dict(sorted(attributes.items()))))

    def _describe(self, value: object) -> object:
        """JSON for any value: as code, else as known data, else by what pickling would save."""
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) in self._in_progress:
            return ["cycle", self._in_progress[id(value)]]
        in_progress = self._in_progress
        in_progress[id(value)] = len(in_progress)
        try:
            return self._code(value) or self._data(value) or self._object(value)
        finally:
            del in_progress[id(value)]

    def _code(self, value: Any) -> object:
        if isinstance(value, ModuleType):
            return self._module(value, _WHOLE)
        if isinstance(value, FunctionType | type):
            module = _module_of(value)
            is_script = module in ("__main__", "__mp_main__", None)
            name = value.__qualname__ if is_script else f"{module}.{value.__qualname__}"
            if not self._record_library(module):
                if isinstance(value, type):
                    return self._part(f"class `{name}`", value, lambda: self._class(value))
                return self._part(f"helper `{name}`", value, lambda: self._function(value, f" of `{name}`"))
            # A function made by a library's decorator or factory holds the user's function or settings.
            if isinstance(value, FunctionType) and _is_made_by_factory(value):
                return [value.__code__.co_qualname, self._describe((closure_of(value), value.__defaults__))]
            self._record_library(value.__module__)
            return ["library", name]
        if isinstance(value, MethodType | BuiltinFunctionType):
            owner = value.__self__
            if owner is random._inst or owner is np.random.mtrand._rand:  # type: ignore[attr-defined]
                return ["random", value.__name__]  # its state differs in every process
            self._record_library(getattr(value, "__module__", None))
            return [self._describe(getattr(value, "__func__", value.__name__)), self._describe(owner)]
        if isinstance(value, property):
            return self._describe((value.fget, value.fset))
        if isinstance(value, functools.cached_property):
            return self._describe(value.func)
        if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            return [type(value).__name__, self._describe(value.__wrapped__)]
        if type(value).__module__.startswith("numba") and hasattr(value, "py_func"):
            return self._describe((type(value), value.py_func, value.targetoptions))
        if isinstance(value, np.ufunc):
            return self._ufunc(value)
        if type(value).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter"):
            return getattr(value, "__name__", "field")
        return None

    def _ufunc(self, value: np.ufunc) -> object:
        # Only the garbage collector is told which function `np.frompyfunc` was given.
        if wrapped := list(filter(callable, gc.get_referents(value))):
            return ["ufunc", value.nin, value.nout, self._describe(wrapped)]
        for name in (
            getattr(value, "__module__", None),
            "numpy",
            "numpy._core.umath",
            "scipy.special._ufuncs",
        ):
            if getattr(sys.modules.get(name or ""), value.__name__, None) is value and self._record_library(
                name
            ):
                return ["library", value.__name__]
        raise self._error(value, "its code is compiled, and is no library's")

    def _data(self, value: Any) -> object:
        kind = type(value)
        if kind in (list, tuple):
            described = _hashed(repr(value)) if _all_plain(value) else list(map(self._describe, value))
            return [kind.__name__, described]
        if kind in (dict, MappingProxyType):  # the order counts, as a function can see it
            return ["dict", self._describe(list(value)), self._describe(list(value.values()))]
        if isinstance(value, set | frozenset):
            items = sorted(value, key=repr if _all_plain(value) else _digest_alone)
            return ["set", self._describe((kind, items, getattr(value, "__dict__", None)))]
        if kind in (bytes, bytearray):
            return ["bytes", xxhash.xxh3_128_hexdigest(value)]
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return ["array", repr(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(content.data)]
        if (
            is_tensor(value)
            and str(value.layout) == "torch.strided"
            and not (value.is_quantized or value.is_meta)
        ):
            flat = value.detach().cpu().resolve_conj().contiguous().reshape(-1)
            content = flat.view(sys.modules["torch"].uint8).numpy()
            return [self._describe((kind, content)), str(value.dtype), list(value.shape), value.device.type]
        if isinstance(value, Image.Image):
            return self._describe((kind, value.mode, value.size, value.tobytes(), value.getpalette(None)))
        if isinstance(value, BaseStore):
            return ["store", fingerprint(value)]
        if isinstance(value, enum.Enum):
            return self._describe((kind, value.name, value.value))
        if isinstance(value, weakref.ref):
            return ["reference", self._describe(value())]
        if isinstance(value, _WITHOUT_EFFECT) or value is sys.stdout or value is sys.stderr:
            return "no effect"
        if kind is object:  # a sentinel: only its identity counts, so it gets a number
            return ["sentinel", self._sentinels.setdefault(value, len(self._sentinels))]
        return None

    def _object(self, value: Any) -> object:
        kind = type(value)
        if any(base.__name__ == "PreTrainedTokenizerBase" for base in kind.__mro__):
            state = {
                name: attribute
                for name, attribute in sorted(vars(value).items())
                if name not in _TOKENIZER_BOOKKEEPING
            }
            backend: Any = state.get("_tokenizer")
            if hasattr(backend, "to_str"):
                # Truncation and padding come first in the JSON. Each call sets them anew, so they don't count.
                state["_tokenizer"] = (
                    type(backend),
                    "".join(backend.to_str().partition('"added_tokens"')[1:]) or backend,
                )
            return self._describe((kind, state))
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            raise self._error(value, "it is an open file")
        try:
            reduced = (
                copyreg.dispatch_table[kind](value)
                if kind in copyreg.dispatch_table
                else value.__reduce_ex__(4)
            )
            if not isinstance(reduced, str):
                reduced = (*reduced[:3], *(None if items is None else list(items) for items in reduced[3:5]))
        except Exception as error:
            raise self._error(value, str(error)) from None
        self._trail.append(f"a {kind.__name__}")
        if isinstance(reduced, str):  # a global object's name, which says nothing of its code or its state
            is_users = library_of(kind.__module__) is None
            reduced = reduced, getattr(value, "__dict__" if is_users else "__wrapped__", None)
        described = self._describe((kind, reduced))
        self._trail.pop()
        return digest_of(described)

    def _error(self, value: object, cause: str) -> FingerprintError:
        return FingerprintError(
            f"can't fingerprint the {type(value).__name__} in {', in '.join(reversed(self._trail[-4:]))}: {cause}. "
            'Pass key="..." to name the function yourself, and change the key whenever its results would change.'
        )


def _module_of(value: object) -> str | None:
    """Where the code really is: `functools.wraps` copies `__module__` from the function that it wraps."""
    return value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__


def _is_made_by_factory(function: FunctionType) -> bool:
    exported = vars(sys.modules.get(function.__module__, sys)).get(function.__name__) is function
    return "<locals>" in function.__code__.co_qualname and not (exported and library_of(function.__module__))


def _is_sunder(name: str) -> bool:
    return name == "__objclass__" or (name[0] == name[-1] == "_" and not name.startswith("__"))


def _all_plain(values: Iterable[object]) -> bool:
    return _PLAIN.issuperset(map(type, values))


def _hashed(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


def _digest_alone(value: object) -> str:
    alone = Fingerprint()
    alone.add("an item of a set", value)
    return digest_of(alone.parts)
