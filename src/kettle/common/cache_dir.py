"""Where kettle keeps what it can make again."""

import os
from pathlib import Path


def default_cache_dir() -> Path:
    if chosen := os.environ.get("KETTLE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kettle").absolute()
