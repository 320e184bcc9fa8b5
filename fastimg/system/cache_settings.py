"""The cache's folder and size limit, as the environment sets them."""

import os

from fastimg.system.units import parse_bytes


def cache_folder() -> str:
    if folder := os.environ.get("FASTIMG_CACHE"):
        return os.path.realpath(os.path.expanduser(folder))
    import platformdirs

    return os.path.realpath(platformdirs.user_cache_dir("fastimg", appauthor=False))


def cache_limit() -> int | None:
    text = os.environ.get("FASTIMG_CACHE_LIMIT")
    return parse_bytes("FASTIMG_CACHE_LIMIT", text) if text else None
