"""Caches the report of a check, with a record of every path that the check looked at.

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
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from torchld.report import structured
from torchld.report.report import Report
from torchld.runtime import disk
from torchld.runtime.launcher import log
from torchld.sources import cache_folder
from torchld.sources.store import Store

_FILE = "report.json"
_MILLISECOND = 10**6  # In nanoseconds.


def load_or_check(
    inputs: str, check: Callable[[], Report], is_reusable: Callable[[Report], bool]
) -> Report:
    """Return the cached report for these inputs, or else run `check` and cache its report.

    `inputs` must describe all that the result depends on, other than the disk. `is_reusable` can
    reject a cached report even though nothing has changed.
    """
    # On Windows a program can set any of a file's times, so none proves that a file is unchanged.
    if sys.platform == "win32":
        return check()
    # The store gets no scratch folder to fall back on, since a report there would never be read.
    store = Store(cache_folder.find_cache_folder(), Path(os.devnull))
    if not store.is_persistent:
        return check()
    user = (os.geteuid(), os.getegid(), os.path.realpath("/proc/self/ns/user").rpartition("/")[2])
    question = repr((inputs, user, sys.executable, sys.version, __file__))
    key = f"report-{zlib.crc32(question.encode()):08x}"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if folder := store.find(key):
            entry = json.loads((folder / _FILE).read_bytes())
            if entry["question"] == question and _are_unchanged(entry["paths"], entry["digests"]):
                cached = structured.parse(entry["report"])
                if is_reusable(cached):
                    log.debug(f"nothing has changed since {folder}")
                    return cached

    started = time.time_ns()
    # The signatures are by path. Each starts with the time of the last change.
    signatures: dict[str, tuple[int, ...]] = {}
    disk.record = signatures
    try:
        report = check()
        _record_own_code()
    finally:
        disk.record = None
    if not any(_is_too_recent(signature[0], started) for signature in signatures.values()):
        paths = list(signatures)
        entry = {
            "question": question,
            "paths": paths,
            "digests": [_digest(map(signatures.__getitem__, half)) for half in _halves(paths)],
            "report": structured.render(report),
        }
        with contextlib.suppress(OSError):
            store.remove(key)
            store.find_or_create(key, lambda folder: (folder / _FILE).write_text(json.dumps(entry)))
        store.trim()
    return report


def _are_unchanged(paths: Sequence[str], digests: Sequence[int]) -> bool:
    """Tell whether each half of the paths still has its digest.

    A large install has tens of thousands of paths, and asking the kernel about them takes most of
    the time of a cached check. So a child process takes the second half.
    """
    first, second = _halves(paths)
    child = os.fork()
    if child == 0:
        is_same = False
        try:
            is_same = _digest(map(disk.file_signature, second)) == digests[1]
        finally:
            os._exit(0 if is_same else 1)
    try:
        is_same = _digest(map(disk.file_signature, first)) == digests[0]
    finally:
        _, child_status = os.waitpid(child, 0)
    return is_same and child_status == 0


def _halves(paths: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    middle = len(paths) // 2
    return paths[:middle], paths[middle:]


def _digest(signatures: Iterable[tuple[int, ...]]) -> int:
    """Reduce the files' signatures to one number, which is much faster to store and read back.

    Python's hash of integers is the same in every process, unlike its hash of strings.
    """
    return hash(tuple(signatures))


def _record_own_code() -> None:
    """Add torchld's own files and `packaging` to the record, so that an upgrade is a change too."""
    for folder, subfolders, names in os.walk(Path(__file__).parents[1]):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        for name in names:
            disk.track(f"{folder}/{name}")
    disk.track(str(sys.modules["packaging"].__file__))


def _is_too_recent(changed: int, started: int) -> bool:
    """Tell whether a file changed too shortly before the check for its time to be trusted.

    A second change within one tick of the file system's clock would leave no trace. A time in whole
    milliseconds suggests a coarse clock, whose tick may be two seconds.
    """
    has_fine_clock = changed % _MILLISECOND != 0
    tick = (50 if has_fine_clock else 2000) * _MILLISECOND
    return changed > started - tick
