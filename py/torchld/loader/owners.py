"""Tells which installed wheel a file belongs to."""

from __future__ import annotations

import errno
import os
import stat

from torchld import disk
from torchld.loader.roots import Roots
from torchld.standins import Record, cache

MAX_TEXT_BYTES = 64 << 20  # Of a file in a dist-info folder. Torch's RECORD has 2 MB.


class Claim(Record):
    """A wheel's word that a file is its own. Without a RECORD, the details are empty."""

    dist_info: str
    digest: str = ""
    size: str = ""


class Owners:
    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._claims_in = cache(_claims_in)
        self._dist_infos = cache(dist_infos)

    def claims(self, path: str) -> list[Claim]:
        """More than one claim means that one wheel was installed over another."""
        place = self._roots.locate(path)
        if place is None:
            return []
        claims = self._claims_above(place.path) or self._claims_above(disk.realpath(place.path))
        if claims:
            return claims
        # Merged wheels without RECORD files: go by the package's name.
        project = normalized(place.package.removesuffix(".libs"))
        infos = self._dist_infos(place.root)
        return [Claim(info) for info in infos if name_and_version(info)[0] == project][:1]

    def dist_info(self, path: str) -> str | None:
        return next((claim.dist_info for claim in self.claims(path)), None)

    def _claims_above(self, path: str) -> list[Claim]:
        folder = path
        while folder != (folder := os.path.dirname(folder)):
            recorded, sole = self._claims_in(folder)
            if recorded or sole:
                return recorded.get(path, sole)
        return []


def _claims_in(folder: str) -> tuple[dict[str, list[Claim]], list[Claim]]:
    """The claims in a folder's RECORDs, and the claim of a wheel that has it to itself."""
    infos = dist_infos(folder)
    recorded: dict[str, list[Claim]] = {}
    for info in infos:
        for name, digest, size in native_records(info):
            path = os.path.normpath(os.path.join(folder, name))
            recorded.setdefault(path, []).append(Claim(info, digest, size))
    return recorded, [Claim(infos[0])] if len(infos) == 1 and not recorded else []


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
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read().removeprefix("\ufeff")


def text_or_nothing(dist_info: str, name: str) -> str:
    try:
        return text_of(dist_info, name)
    except OSError:
        return ""


def header_values(dist_info: str, file: str, key: str) -> list[str]:
    """The values of one key in a METADATA or WHEEL file."""
    head = text_or_nothing(dist_info, file).partition("\n\n")[0]
    rows = (
        line.partition(":") for line in head.replace("\n ", " ").replace("\n\t", " ").split("\n")
    )
    return [value.strip() for name, _, value in rows if name.lower() == key.lower()]


def native_records(dist_info: str) -> list[tuple[str, str, str]]:
    """The path, digest and size in each row of a RECORD that may be about a native file."""
    text = text_or_nothing(dist_info, "RECORD").replace("\0", "")
    marks = [mark for mark in (".so", "bin/", ".dll", ".pyd", ".DLL") if mark in text]
    lines = text.split("\n") if marks else []
    native = dict.fromkeys(line for mark in marks for line in lines if mark in line)
    rows = (line.rsplit(",", 2) for line in native if line.count(",") > 1)
    return [(_unquoted(path), _unquoted(digest), _unquoted(size)) for path, digest, size in rows]


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if cell.startswith('"') else cell


def required_projects(dist_info: str) -> set[str]:
    """Those that its METADATA names, under any marker or extra."""
    ends = str.maketrans(dict.fromkeys("[(<>=!~;@", " "))
    texts = header_values(dist_info, "METADATA", "Requires-Dist")
    return {normalized(text.translate(ends).partition(" ")[0]) for text in texts}


def name_and_version(dist_info: str) -> tuple[str, str]:
    name, _, version = os.path.basename(dist_info).removesuffix(".dist-info").rpartition("-")
    return normalized(name), version


def normalized(project: str) -> str:
    return project.lower().replace("_", "-").replace(".", "-")
