"""Opens a lock file. Its text tells which tool has written it."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from torchld.errors import InputError
from torchld.formats import text_files
from torchld.sources.locks import STDIN, files
from torchld.sources.locks.lock_file import LockFile
from torchld.sources.locks.pex_lock import PexLock
from torchld.sources.locks.poetry_lock import PoetryLock
from torchld.sources.locks.pylock import Pylock
from torchld.sources.locks.requirements_file import RequirementsFile
from torchld.sources.locks.uv_lock import UvLock

_SIGNS: tuple[tuple[str, type[LockFile]], ...] = (
    (r"\A\s*(//|\{)", PexLock),
    (r"(?m)^content-hash *=", PoetryLock),
    (r"(?m)^lock-version *=", Pylock),
    (r"(?m)\A(\s*#.*\n)*\s*version *= *\d+ *$", UvLock),
)


def open_file(path: str) -> LockFile:
    if path == STDIN:
        name, folder, text = "stdin", Path(), _stdin()
    else:
        name, folder, text = path, Path(path).parent, files.text_of(Path(path))
    if name.lower().endswith(".toml"):
        return Pylock(name, folder, text)
    if kind := next((kind for sign, kind in _SIGNS if re.search(sign, text)), None):
        return kind(name, folder, text)
    if re.search(r"(?m)^\[\[?(package|metadata)\]", text):
        raise InputError(
            f"{name}: not a known kind of lock. Export it as requirements or pylock.toml"
        )
    return RequirementsFile(name, folder, text)


def _stdin() -> str:
    data = sys.stdin.buffer.read(files.MAX_BYTES + 1) if sys.stdin else b""
    if len(data) > files.MAX_BYTES:
        raise InputError(f"stdin: it is over {files.MAX_BYTES >> 20} MiB")
    return text_files.decoded(data)
