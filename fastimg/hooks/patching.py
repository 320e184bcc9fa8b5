"""Tools to patch a library, now or when it is imported, and to detect patches that other code has made."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, wraps
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]
Patch = Callable[[Function], Function]
"""Takes the original function, and returns its replacement."""

_TRUSTED = {"torch", "torchvision", "timm", "PIL", "numpy", "transformers", "typing_extensions", "fastimg"}
_TRUSTED |= sys.stdlib_module_names - {"unittest"}
_patched: set[tuple[object, str]] = set()


def passes(test: Callable[[], object]) -> bool:
    """Runs a self-test. Any exception counts as failure, as another version of a library may raise anything."""
    try:
        return bool(test())
    except Exception:
        return False


def patch_method(kind: type, name: str, patch: Patch) -> None:
    """Does nothing the second time, or if this version of the class has no such method."""
    if (kind, name) in _patched or not hasattr(kind, name):
        return
    _patched.add((kind, name))

    def inherited(self: object, *arguments: object, **options: object) -> object:
        return getattr(super(kind, self), name)(*arguments, **options)  # type: ignore[arg-type]

    setattr(kind, name, wraps(getattr(kind, name))(patch(vars(kind).get(name, inherited))))


def patch_function(function: object, patch: Patch) -> None:
    """Replaces the function's code in place, so that existing references, comparisons and pickles still work."""
    if isinstance(function, FunctionType) and (function, "") not in _patched and _can_replace_code():
        _patched.add((function, ""))
        if not function.__closure__ and not is_foreign(function):
            _replace_code(function, patch)


def _forward(*arguments: object, **options: object) -> object:
    return replacement(*arguments, **options)  # type: ignore[name-defined]  # noqa: F821, as it gets another name


def _replace_code(function: FunctionType, patch: Patch) -> None:
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
    name = f"_fastimg_{function.__name__}"
    function.__globals__[name] = patch(original)
    function.__code__ = _forward.__code__.replace(co_names=(name,))
    vars(function)["__wrapped__"] = original  # where `inspect` and TorchScript find its source and signature


@cache
def _can_replace_code() -> bool:
    def test() -> bool:
        function = FunctionType((lambda number, plus=1: number + plus).__code__, {}, None, (1,))
        _replace_code(function, lambda original: lambda *given, **named: -original(*given, **named))
        return (function(1), function(1, plus=3)) == (-2, -4)

    return passes(test)


def is_foreign(value: object) -> bool:
    """Whether it is code that a script or a third library has put into a library's class or module."""
    if isinstance(value, staticmethod | classmethod):
        return is_foreign(value.__func__)
    if isinstance(value, partial):
        return is_foreign(value.func)
    if isinstance(value, FunctionType):
        module = str(value.__globals__.get("__name__"))
        return module.partition(".")[0] not in _TRUSTED or is_foreign(vars(value).get("__wrapped__"))
    is_instance = callable(value) and not isinstance(value, type)
    return is_instance and type(value).__module__.partition(".")[0] not in _TRUSTED


def code_in(owners: Iterable[object]) -> list[object]:
    """The functions and methods of those modules and classes, as they are now."""
    return [
        value
        for owner in owners
        for value in list(vars(owner).values())
        if callable(value) or isinstance(value, classmethod)
    ]


# ---- Import hooks ----
# Patches wait for the script's own import. An earlier import would miss environment variables that the script sets.


Action = Callable[[ModuleType], None]
_waiting: dict[str, list[Action]] = {}


def when_imported(name: str, action: Action) -> None:
    """Calls `action` with the module once it has been imported, or now if it already has."""
    if (module := sys.modules.get(name)) is not None:
        return action(module)
    _waiting.setdefault(name, []).append(action)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (actions := _waiting.pop(name, None)) is None:
            return None
        try:  # with the name taken out, as another finder may ask all the finders again
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            _waiting[name] = actions  # the caller may only want to know whether it is installed
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        module.__loader__ = self._spec.loader = self._loader
        actions = _waiting.pop(name, [])  # first, as OpenCV imports a second module under its own name
        self._loader.exec_module(module)
        for action in actions:
            action(sys.modules[name])
