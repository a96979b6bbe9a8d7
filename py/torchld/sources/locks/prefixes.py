"""Divides a prefix into which uv has installed many wheels into one prefix for each wheel.

Then each install of a lock is just a list of folders, and a wheel is fetched once for them all.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from torchld.runtime.model import dist_info
from torchld.sources.install import sites_of

_SMALL_WHEEL_BYTES = 1 << 20
# A check does not read these, and they are most of the files of a CUDA stack.
_UNREAD = (".h", ".hpp", ".cuh", ".inl", ".cu", ".cpp", ".cubin", ".pyi", ".json")


class InstalledFile(NamedTuple):
    path: str  # Below the prefix, with forward slashes.
    project: str
    digest: str
    size: str


def files_by_project(prefix: Path) -> dict[str, list[InstalledFile]]:
    """Read the RECORD of each wheel in the prefix."""
    found = {}
    for site in sites_of(prefix):
        start = site.relative_to(prefix).as_posix()
        for info in dist_info.folders_in(str(site)):
            if os.path.isfile(record := os.path.join(info, "RECORD")):
                project = canonicalize_name(os.path.basename(info).partition("-")[0])
                found[str(project)] = list(_recorded(record, start, project))
    return found


def _recorded(record: str, site: str, project: str) -> Iterator[InstalledFile]:
    with open(record, encoding="utf-8", errors="replace", newline="") as file:
        for name, digest, size in (row for row in csv.reader(file) if len(row) == 3):
            path = f"{site}/{name}"
            if "./" in path or "//" in path or os.sep != "/":
                path = os.path.normpath(os.path.join(site, name)).replace(os.sep, "/")
            if not (path.startswith("../") or os.path.isabs(path)):
                yield InstalledFile(path, project, digest, size)


def overwriting(files: Mapping[str, Sequence[InstalledFile]]) -> set[str]:
    """Return the projects that have installed different files at one path. Either may have won."""
    first: dict[str, InstalledFile] = {}
    found = set()
    for each in (file for own in files.values() for file in own):
        other = first.setdefault(each.path, each)
        if other.project != each.project and (other.digest != each.digest or not each.digest):
            found |= {other.project, each.project}
    return found


def is_damaged(prefix: Path, files: Sequence[InstalledFile]) -> bool:
    """Tell whether a wheel's files differ from its RECORD.

    uv links a venv's files to its cache, so editing a venv changes the cache too. Hashing
    gigabytes would take too long. So in a large wheel, a file is hashed only if it is newer than
    the wheel's metadata, which is the last to be unpacked.
    """
    top, read = str(prefix), (each for each in files if not each.path.endswith(_UNREAD))
    try:
        stats = [(x, os.stat(f"{top}/{x.path}")) for x in read if x.digest and x.size]
    except OSError:
        return True
    unpacked = max((s.st_mtime for x, s in stats if x.path.endswith(".dist-info/WHEEL")), default=0)
    if sum(status.st_size for _, status in stats) <= _SMALL_WHEEL_BYTES:
        unpacked = -1
    return any(
        str(status.st_size) != file.size
        or (status.st_mtime > unpacked and not _has_digest(f"{top}/{file.path}", file))
        for file, status in stats
    )


def _has_digest(path: str, file: InstalledFile) -> bool:
    kind, _, expected = file.digest.partition("=")
    if kind != "sha256":
        return True
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=") == expected.rstrip("=")


def split(prefix: Path, files: Sequence[InstalledFile], to: Mapping[str, Path]) -> None:
    """Move each project's files into its folder in `to`. Those of any other project stay."""
    pending = [("", files)]
    while pending:
        folder, inside = pending.pop()
        entries: dict[str, list[InstalledFile]] = {}
        for each in inside:
            entries.setdefault(each.path[len(folder) :].partition("/")[0], []).append(each)
        for name, below in entries.items():
            projects, source = {each.project for each in below}, f"{prefix}/{folder}{name}"
            if name and len(projects) > 1 and os.path.isdir(source):
                pending.append((f"{folder}{name}/", below))
                continue
            for project in projects & to.keys() if name and os.path.lexists(source) else ():
                target = f"{to[project]}/{folder}{name}"
                os.makedirs(os.path.dirname(target), exist_ok=True)
                if len(projects) == 1:
                    os.rename(source, target)
                else:
                    Path(target).write_bytes(Path(source).read_bytes())
