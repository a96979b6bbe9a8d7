"""Keeps the report of a check with a record of every path that the check looked at.

A report is used again only if each of those paths, present or absent, is as it was. The cache is
never needed: whatever goes wrong with it, the check just runs.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from torchld.report import structured
from torchld.report.report import Report
from torchld.runtime import disk
from torchld.runtime.launcher import log
from torchld.sources import cache_folder

_ENTRIES_KEPT = 200
_SECOND = 10**9


def report(question: str, check: Callable[[], Report]) -> Report:
    """`question` must hold all that the result depends on, other than the disk."""
    # Windows has no time of last change that programs cannot set.
    if sys.platform == "win32" or (home := cache_folder.path()) is None:
        return check()
    user = (os.geteuid(), os.getegid())
    question = repr((question, user, sys.executable, sys.version, __file__))
    file = home / f"{zlib.crc32(question.encode()):08x}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        checksum, _, text = file.read_bytes().partition(b"\n")
        entry = json.loads(text) if int(checksum) == zlib.crc32(text) else {}
        if entry["question"] == question and all(
            disk.signature(path) == signature for path, signature in entry["paths"].items()
        ):
            log.debug(f"nothing has changed since {file}")
            return structured.parse(entry["report"])
    started = time.time_ns()
    paths: dict[str, list[int]] = {}
    disk.record = paths
    try:
        result = check()
        _note_own_code()
    finally:
        disk.record = None
    if not any(_is_recent(signature[0], started) for signature in paths.values()):
        entry = {"question": question, "paths": paths, "report": structured.render(result)}
        with contextlib.suppress(OSError):
            _store(file, json.dumps(entry).encode())
    return result


def _note_own_code() -> None:
    for file in Path(__file__).parents[1].rglob("*.*"):
        if file.suffix != ".pyc":
            disk.noted(str(file))
    disk.noted(str(sys.modules["packaging"].__file__))


def _is_recent(changed: int, started: int) -> bool:
    """A second change within one tick of the file system's clock would leave no trace."""
    tick = _SECOND // 20 if changed % (_SECOND // 1000) else 2 * _SECOND
    return changed > started - tick


def _store(file: Path, text: bytes) -> None:
    draft = file.with_suffix(f".{os.urandom(8).hex()}")
    try:
        draft.write_bytes(b"%d\n%s" % (zlib.crc32(text), text))
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    for old in sorted(filter(Path.is_file, file.parent.iterdir()), key=os.path.getmtime)[
        :-_ENTRIES_KEPT
    ]:
        old.unlink()
