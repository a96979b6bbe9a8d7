"""Tells which installed distribution a file belongs to."""

from __future__ import annotations

import csv
import os
from typing import NamedTuple

from torchld.runtime import roots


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
        return self._claims_above(path) or self._claims_above(os.path.realpath(path))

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
    return [os.path.join(folder, n) for n in roots.listdir(folder) if n.endswith(".dist-info")]


def native_records(dist_info: str) -> list[list[str]]:
    """The rows of a RECORD that may be about native files."""
    try:
        path = os.path.join(dist_info, "RECORD")
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            rows = csv.reader(filter(_may_be_native, file))
            return [row for row in rows if len(row) == 3]
    except (OSError, csv.Error):
        return []


def _may_be_native(line: str) -> bool:
    return ".so" in line or "bin/" in line or roots.is_dll_name(line.partition(",")[0])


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
