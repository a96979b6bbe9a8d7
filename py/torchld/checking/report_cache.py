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
from torchld.sources.store import Store

_FILE = "report.json"
_SECOND = 10**9


def report(question: str, check: Callable[[], Report], holds: Callable[[Report], bool]) -> Report:
    """Return the stored report for a question, or else run the check and store its report.

    `question` must hold all that the result depends on, other than the disk. `holds` has the last
    word on whether a stored report is used.
    """
    # Windows has no time of last change that programs cannot set.
    if sys.platform == "win32":
        return check()
    if not (store := Store(cache_folder.path(), Path(os.devnull))).is_kept:
        return check()
    user = (os.geteuid(), os.getegid(), os.path.realpath("/proc/self/ns/user").rpartition("/")[2])
    question = repr((question, user, sys.executable, sys.version, __file__))
    key = f"report-{zlib.crc32(question.encode()):08x}"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if folder := store.find(key):
            entry = json.loads((folder / _FILE).read_bytes())
            is_unchanged = entry["question"] == question and all(
                disk.signature(path) == signature for path, signature in entry["paths"].items()
            )
            if is_unchanged and holds(stored := structured.parse(entry["report"])):
                log.debug(f"nothing has changed since {folder}")
                return stored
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
            store.remove(key)
            store.entry(key, lambda folder: (folder / _FILE).write_text(json.dumps(entry)))
        store.trim()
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
