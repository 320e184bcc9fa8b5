"""Inspecting a function for its fingerprint: its bytecode, the names that it reads, and the library that it is from."""

import dis
import importlib.util
import inspect
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType, FunctionType, MethodType

from fastimg.version import VERSION

# ---- Bytecode, without line numbers or comments ----


# Python compiles `np.f(x)` differently when the import is in the same file or cell, and pads for line numbers.
_IGNORED = frozenset({"NOP", "PUSH_NULL", "EXTENDED_ARG", "CACHE", "RESUME", "NOT_TAKEN"})
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _IGNORED]


def outline(code: CodeType) -> list[object]:
    """The instructions and constants as JSON, with jumps counted in instructions and no line numbers."""
    steps = _instructions(code)
    offsets = [step.offset for step in steps]

    def place(offset: int) -> int:
        return sum(other < offset for other in offsets)

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return place(step.argval)
        if isinstance(step.argval, CodeType):
            return outline(step.argval)
        # Python 3.11 doesn't resolve a call's keyword names by itself.
        value = code.co_consts[step.arg or 0] if step.opname == "KW_NAMES" else step.argval
        return _constant(value)

    handlers = [
        (place(entry.start), place(entry.end), place(entry.target), entry.depth)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    arguments = (
        code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
        code.co_argcount,
        code.co_flags & _FLAGS,
    )
    names = ["LOAD_ATTR" if step.opname in _ATTRIBUTE else step.opname for step in steps]
    return [arguments, names, list(map(argument, steps)), handlers]


def _constant(value: object) -> object:
    if isinstance(value, frozenset):
        return ["set", *sorted(repr(_constant(item)) for item in value)]
    return list(map(_constant, value)) if isinstance(value, tuple) else repr(value)


@dataclass
class References:
    """The outside names that some code reads, each with the chains of attributes that it takes from them."""

    globals: dict[str, set[tuple[str, ...]]] = field(default_factory=dict)
    cells: dict[str, set[tuple[str, ...]]] = field(default_factory=dict)
    imports: list[tuple[str, int, tuple[str, ...]]] = field(default_factory=list)
    """Module, level and imported names."""
    names: set[str] = field(default_factory=set)
    """Every global or attribute that it mentions."""
    assigned_cells: set[str] = field(default_factory=set)


def references(code: CodeType) -> References:
    result = References()
    for nested in _nested(code):
        steps = _instructions(nested)
        result.names.update(nested.co_names)
        for number, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                result.imports.append((step.argval, steps[number - 2].argval, steps[number - 1].argval or ()))
            elif step.opname == "STORE_DEREF":
                result.assigned_cells.add(step.argval)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"):
                chain: list[str] = []
                for following in steps[number + 1 :]:
                    if following.opname not in _ATTRIBUTE:
                        break
                    chain.append(following.argval)
                names = result.cells if step.opname.endswith("DEREF") else result.globals
                names.setdefault(step.argval, set()).add(tuple(chain))
    return result


def closure_of(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


# ---- Libraries ----
# An installed library is identified by its version. The user's own code is read instead.


def library_of(module: str | None) -> tuple[str, str] | None:
    """Name and version, or None for the user's own module. An editable install counts as the user's."""
    top = (module or "__main__").partition(".")[0]
    if top in ("__main__", "__mp_main__"):
        return None
    if top == "fastimg":
        return top, VERSION
    location = _location_of(top)
    folder = os.path.dirname(location) if location else ""
    is_standard = not location or folder.startswith(os.path.dirname(os.__file__))
    if top in sys.stdlib_module_names and is_standard:
        return "Python", platform.python_version()
    version = _installed_in(folder, top) if location else None
    if version is None and os.path.basename(folder) not in ("site-packages", "dist-packages"):
        return None
    # What is loaded may be older than what is on disk by now.
    loaded = vars(sys.modules[top]).get("__version__", version) if top in sys.modules else version
    return top, f"{version} {loaded}"


def _location_of(top: str) -> str | None:
    """The module's file, or the package's folder."""
    with suppress(ImportError, ValueError, AttributeError):
        if (spec := importlib.util.find_spec(top)) is not None:
            file = spec.origin if spec.has_location else None
            return next(iter(spec.submodule_search_locations or ()), file)
    return None


@cache
def _installed_in(folder: str, top: str) -> str | None:
    """The versions of the distributions beside a module that provide it."""
    try:
        infos = sorted(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    except OSError:
        return None
    owners = [name for name in infos if name.partition("-")[0].lower() == top.lower()]
    if not owners:  # as PIL belongs to pillow
        provides = re.compile(rf"^{re.escape(top)}[/.]".encode(), re.MULTILINE)
        for name in infos:
            with suppress(OSError), open(os.path.join(folder, name, "RECORD"), "rb") as record:
                content = record.read()
                owners += [name] if top.encode() in content and provides.search(content) else []
    return " ".join(name.removesuffix(".dist-info").partition("-")[2] for name in owners) or None


# ---- Functions with a `key=` ----
# Functions that share a key are told apart by what can always be read: their own code and plain settings.


_MAX_LEVELS = 6
_MAX_ITEMS = 64


def signature(value: object, levels: int = _MAX_LEVELS) -> object:
    """JSON that describes the value, and is the same in every process."""

    def each(*values: object) -> list[object]:
        return [signature(item, levels - 1) for item in values]

    if not levels:
        return None
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, tuple):  # a list or a dict may be filled as the function runs
        return each(*value[:_MAX_ITEMS])
    if isinstance(value, partial):
        return each(value.func, value.args, *value.keywords.items())
    if isinstance(value, MethodType):
        return each(value.__func__, *getattr(value.__self__, "__dict__", {}).values())
    if isinstance(value, FunctionType):
        changing = references(value.__code__).assigned_cells  # such as a count of calls
        cells = [cell for name, cell in closure_of(value).items() if name not in changing]
        defaults = (value.__defaults__, *(value.__kwdefaults__ or {}).values())
        return [value.__qualname__, outline(value.__code__), each(*cells, *defaults)]
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if not callable(value) or isinstance(value, type):
        return str(name)
    return [str(name), each(type(value).__call__, *getattr(value, "__dict__", {}).values())]
