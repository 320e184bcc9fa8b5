"""Patching a library when it is imported. Importing it earlier would defeat a script that first sets variables."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]
_waiting: dict[str, list[Action]] = {}


def when_imported(name: str, action: Action) -> None:
    """`action` gets the module, at once if it is there."""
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
