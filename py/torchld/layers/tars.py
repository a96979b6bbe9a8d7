"""Writes a layer. Its bytes depend only on the names, contents and execute bits of its entries."""

from __future__ import annotations

import filecmp
import io
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from torchld.layers.entries import TOP, Entry

_TIME = 946684800  # The year 2000, since a zip that a program makes can hold no date before 1980.
_WORTH_COMPARING = 1 << 16
# The first member has this extended header. POSIX tells every reader to ignore a comment.
_MARK = {"comment": "A layer that torchld wrote"}


def write(file: Path, entries: Sequence[Entry]) -> None:
    """The top folder has no member, so that a base image's own keeps its owner."""
    folders, earlier = {TOP}, dict[tuple[str, int], list[Entry]]()
    with tarfile.open(file, "w", copybufsize=1 << 20) as tar:  # type: ignore[call-overload]
        for entry in entries:
            is_folder = not (entry.source or entry.link) and entry.content is None
            for folder in _new_folders(entry.name + "/" * is_folder, folders):
                _add(tar, _member(folder, tarfile.DIRTYPE, 0o755))
            member = _member(entry.name, tarfile.REGTYPE, 0o755 if entry.is_executable else 0o644)
            if entry.link:
                _add(tar, _member(entry.name, tarfile.SYMTYPE, 0o777, entry.link))
            elif twin := _twin(entry, earlier):
                _add(tar, _member(entry.name, tarfile.LNKTYPE, member.mode, twin))
            elif not is_folder:
                member.size, content = entry.size, entry.content
                with (
                    open(entry.source, "rb", 0) if content is None else io.BytesIO(content) as data
                ):
                    _add(tar, member, data)
            tar.members.clear()


def has_mark(file: Path) -> bool:
    """Whether `write` made this tar."""
    with suppress(OSError, tarfile.TarError), tarfile.open(file, "r:") as tar:
        first = tar.next()
        return bool(first and first.pax_headers.get("comment") == _MARK["comment"])
    return False


def _add(tar: tarfile.TarFile, member: tarfile.TarInfo, data: BinaryIO | None = None) -> None:
    if tar.offset == 0:
        member.pax_headers = _MARK
    tar.addfile(member, data)


def _member(name: str, kind: bytes, mode: int, link: str = "") -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.linkname, member.mtime = kind, mode, link, _TIME
    return member


def _new_folders(name: str, known: set[str]) -> Iterator[str]:
    if (folder := posixpath.dirname(name)) not in known:
        yield from _new_folders(folder, known)
        known.add(folder)
        yield folder


def _twin(entry: Entry, earlier: dict[tuple[str, int], list[Entry]]) -> str | None:
    """A wheel has no links, so it has a copy of a library for each of its names.

    Only neighbours become one file, since a library's folder decides what it loads.
    """
    if not entry.source or entry.size < _WORTH_COMPARING:
        return None
    others = earlier.setdefault((posixpath.dirname(entry.name), entry.size), [])
    for other in (each for each in others if each.is_executable == entry.is_executable):
        if filecmp.cmp(other.source, entry.source, shallow=False):
            return other.name
    others.append(entry)
    return None
