"""Detects a process's first `DataLoader`. It is imported as `import torch` ends, so it must stay light."""

from collections.abc import Callable

from torch.utils.data import DataLoader, _utils

from fastimg.hooks.patching import Function, patch_method


def before_first_loader(action: Callable[[], object]) -> None:
    """Calls `action` before every loader and fetcher is made. A spawned worker makes only a fetcher."""

    def acting(original: Function) -> Function:
        def method(self: object, *arguments: object, **options: object) -> object:
            action()
            return original(self, *arguments, **options)

        return method

    patch_method(DataLoader, "__init__", acting)
    patch_method(_utils.fetch._BaseDatasetFetcher, "__init__", acting)
