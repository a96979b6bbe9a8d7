"""Tells which installed distribution a file belongs to."""

from __future__ import annotations

import csv
import errno
import os
import stat
from typing import NamedTuple

from torchld import disk
from torchld.loader import roots

MAX_TEXT_BYTES = 64 << 20  # Of a file in a dist-info folder. Torch's RECORD has 2 MB.


class Claim(NamedTuple):
    """A distribution's word that a file is its own. Without a RECORD, the details are empty."""

    dist_info: str
    digest: str = ""
    size: str = ""


class LoadedLibrary(NamedTuple):
    name: str
    path: str
    distribution: str  # Or "host", or "first-party" for a file on sys.path that no wheel owns.
    version: str | None

    def __str__(self) -> str:
        return f"{self.name}: {' '.join(filter(None, self[2:]))} ({self.path})"


class Owners:
    def __init__(self) -> None:
        self._folders: dict[str, tuple[dict[str, list[Claim]], list[Claim]]] = {}

    def claims(self, path: str) -> list[Claim]:
        """More than one claim means that one wheel was installed over another."""
        return self._claims_above(path) or self._claims_above(disk.realpath(path))

    def _claims_above(self, path: str) -> list[Claim]:
        folder = path
        while folder != (folder := os.path.dirname(folder)):
            recorded, sole = self._read(folder)
            if recorded or sole:
                return recorded.get(path, sole)
        return []

    def _read(self, folder: str) -> tuple[dict[str, list[Claim]], list[Claim]]:
        """The claims in a folder's RECORDs, and the claim of a wheel that has it to itself."""
        if folder not in self._folders:
            infos = dist_infos(folder)
            recorded: dict[str, list[Claim]] = {}
            for info in infos:
                for name, digest, size in native_records(info):
                    path = os.path.normpath(os.path.join(folder, name))
                    recorded.setdefault(path, []).append(Claim(info, digest, size))
            is_sole = len(infos) == 1 and not recorded
            self._folders[folder] = recorded, [Claim(infos[0])] if is_sole else []
        return self._folders[folder]


def dist_infos(folder: str) -> list[str]:
    return [os.path.join(folder, n) for n in disk.listdir(folder) if n.endswith(".dist-info")]


def text_of(dist_info: str, name: str) -> str:
    """Raises OSError if the file is absent, too large, or something that might never end."""
    path = os.path.join(dist_info, name)
    status = disk.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    if status.st_size > MAX_TEXT_BYTES:
        raise OSError(errno.EFBIG, f"it is over {MAX_TEXT_BYTES >> 20} MiB")
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read()


def native_records(dist_info: str) -> list[list[str]]:
    """The rows of a RECORD that may be about native files."""
    try:
        text = text_of(dist_info, "RECORD").replace("\0", "")
        marks = [mark for mark in (".so", "bin/", ".dll", ".pyd", ".DLL") if mark in text]
        rows = text.split("\n") if marks else []
        lines = dict.fromkeys(line for mark in marks for line in rows if mark in line)
        return [row for row in csv.reader(lines) if len(row) == 3]
    except (OSError, csv.Error):
        return []


def name_and_version(dist_info: str) -> tuple[str, str]:
    name, _, version = os.path.basename(dist_info).removesuffix(".dist-info").rpartition("-")
    return name.lower().replace("_", "-").replace(".", "-"), version


def describe(paths: list[str]) -> list[LoadedLibrary]:
    locked, owners = roots.of_this_process(), Owners()
    libraries = []
    for path in paths:
        place = locked.locate(path)
        owner: tuple[str, str | None] = ("first-party" if place else "host", None)
        if place and (claims := owners.claims(place.path)):
            owner = name_and_version(claims[-1].dist_info)
        libraries.append(LoadedLibrary(os.path.basename(path), path, *owner))
    return libraries
