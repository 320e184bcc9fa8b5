"""Where fastimg keeps what it can make again."""

import os


def cache_folder() -> str:
    if folder := os.environ.get("FASTIMG_CACHE"):
        return os.path.realpath(os.path.expanduser(folder))
    import platformdirs

    return os.path.realpath(platformdirs.user_cache_dir("fastimg", appauthor=False))
