"""Turns a lock file into import roots, with nothing installed and nothing built."""

from __future__ import annotations

import os

STDIN = "-"
# Those that a project's folder stands for, the first that it has.
_USUAL_NAMES = (
    "uv.lock",
    "poetry.lock",
    "pylock.toml",
    "requirements_lock.txt",
    "requirements.txt",
)


def is_lock(path: str) -> bool:
    name = os.path.basename(path).lower()
    is_pylock = name.startswith("pylock") and name.endswith(".toml")
    is_named = is_pylock or name.endswith((".txt", ".in", ".lock", "lock.json"))
    return path == STDIN or (is_named and os.path.isfile(path))


def in_folder(folder: str) -> str | None:
    paths = (os.path.normpath(os.path.join(folder, name)) for name in _USUAL_NAMES)
    return next(filter(os.path.isfile, paths), None)
