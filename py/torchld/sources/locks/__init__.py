"""Turns a lock file into import roots, with nothing installed and nothing built."""

from __future__ import annotations

import os


def is_lock(path: str) -> bool:
    name = os.path.basename(path).lower()
    is_pylock = name.startswith("pylock") and name.endswith(".toml")
    return (is_pylock or name.endswith((".txt", ".in", ".lock"))) and os.path.isfile(path)
