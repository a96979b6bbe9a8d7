"""Unpacks only the parts of a library that a check reads, into a sparse file of the full size.

The tables are spread over files of up to a gigabyte, and zip members can be read only from the
start. So one pass notes points from which decompression can resume. Then the real readers run,
and each block that they ask for is decompressed again and written.
"""

from __future__ import annotations

import contextlib
import struct
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from torchld.binaries import constants, elf
from torchld.binaries.elf_symbols import Symbols
from torchld.binaries.file import File, Unloadable
from torchld.binaries.names import is_dll_name
from torchld.binaries.pe_symbols import DllSymbols

_BLOCK = 1 << 16
_CHUNK = 1 << 20
_MOST_POINTS = 256  # Each holds about 100 kB.


class _Point(NamedTuple):
    unpacked: int
    packed: int  # A position in the archive.
    state: Any


def write(archive: Path, member: zipfile.ZipInfo, path: Path) -> int:
    """The member must be stored or deflated. Returns how many bytes were written."""
    with archive.open("rb") as source, path.open("w+b") as target:
        target.truncate(member.file_size)
        file = _Filling(_Member(source, member), target, member.file_size, str(path))
        file.read(0, min(_BLOCK, file.size))
        with contextlib.suppress(Unloadable):  # The check will come to the same point.
            for reader in (DllSymbols,) if is_dll_name(path.name) else (elf.read, Symbols):
                reader(file)
            for _ in constants.pieces(file):
                pass
        return len(file.blocks) * _BLOCK


class _Member:
    def __init__(self, source: BinaryIO, member: zipfile.ZipInfo) -> None:
        source.seek(member.header_offset)
        magic, name, extra = struct.unpack("<4s22xHH", source.read(30).ljust(30))
        start = member.header_offset + 30 + name + extra
        self._source, self._end = source, start + member.compress_size
        is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
        self._points = [_Point(0, start, zlib.decompressobj(-15) if is_deflated else None)]
        spacing = max(_CHUNK, member.file_size // _MOST_POINTS)
        checksum = size = 0
        for data, after in self._resume(self._points[0]):
            checksum, size = zlib.crc32(data, checksum), after.unpacked
            if size > member.file_size:
                break
            if size - self._points[-1].unpacked >= spacing:
                self._points.append(after._replace(state=after.state and after.state.copy()))
        if (magic, checksum, size) != (b"PK\3\4", member.CRC, member.file_size):
            raise zipfile.BadZipFile(f"{member.filename} is damaged")

    def blocks_from(self, offset: int) -> Iterator[bytes]:
        point = self._points[bisect_right([each.unpacked for each in self._points], offset) - 1]
        pending, at = b"", point.unpacked
        for data, _ in self._resume(point):
            pending += data
            skipped = min(max(offset - at, 0), len(pending))
            pending, at = pending[skipped:], at + skipped
            while len(pending) >= _BLOCK:
                yield pending[:_BLOCK]
                pending, at = pending[_BLOCK:], at + _BLOCK
        yield pending

    def _resume(self, point: _Point) -> Iterator[tuple[bytes, _Point]]:
        unpacked, packed, state = point._replace(state=point.state and point.state.copy())
        while not (state and state.eof):
            self._source.seek(packed)
            data = raw = self._source.read(min(4 * _BLOCK, self._end - packed))
            packed += len(raw)
            if state:
                data = state.decompress(raw, _CHUNK)
                packed -= len(state.unconsumed_tail)
            if not (raw or data):
                return
            unpacked += len(data)
            yield data, _Point(unpacked, packed, state)


class _Filling(File):
    """Fills in each block of the sparse file just before it is read."""

    def __init__(self, member: _Member, target: BinaryIO, size: int, path: str) -> None:
        super().__init__(target, size, path)
        self.blocks: set[int] = set()
        self._member, self._target = member, target
        self._next, self._following = -1, member.blocks_from(0)

    def _fetch(self, offset: int, size: int) -> bytes:
        for number in range(offset // _BLOCK, -(-(offset + size) // _BLOCK)):
            if number not in self.blocks:
                if number != self._next:
                    self._following = self._member.blocks_from(number * _BLOCK)
                self._target.seek(number * _BLOCK)
                self._target.write(next(self._following))
                self.blocks.add(number)
                self._next = number + 1
        return super()._fetch(offset, size)
