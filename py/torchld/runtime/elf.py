"""Reads what the loader reads of an ELF file: its program headers and dynamic section."""

from __future__ import annotations

import os
import stat
import struct
from typing import NamedTuple

MAGIC = b"\x7fELF"

_ET_EXEC, _ET_DYN = 2, 3
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP, _PT_GNU_STACK = 1, 2, 3, 0x6474E551
_DT_NEEDED, _DT_STRTAB, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 5, 14, 15, 29
_PF_X = 1

# Far above any real file. They bound the work that a damaged one can cause.
_MAX_DYNAMIC_BYTES = 1 << 16
_MAX_STRING_BYTES = 1 << 20


class Unloadable(ValueError):
    """The file is no loadable ELF object. The message says why."""


class Machine(NamedTuple):
    bits: int
    byte_order: str
    number: int


class Header(NamedTuple):
    machine: Machine
    soname: str | None
    needed: tuple[str, ...]
    rpath: tuple[str, ...]  # Empty if there is a RUNPATH, since glibc then ignores it.
    runpath: tuple[str, ...]
    is_program: bool
    executable_stack: bool


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    size: int


def read(path: str) -> Header:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise Unloadable("it is not a regular file")
        with open(path, "rb", buffering=0) as file:
            return _Reader(file.fileno()).header()
    except OSError as error:
        raise Unloadable(f"it cannot be read ({error.strerror})") from error


class _Reader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = os.fstat(descriptor).st_size

    def header(self) -> Header:
        machine, kind, segments = self._segments()
        loads = [segment for segment in segments if segment.kind == _PT_LOAD]
        # glibc maps such a file without looking, and the process dies of SIGBUS.
        if any(load.size and load.offset + load.size > self._size for load in loads):
            raise Unloadable("it is cut short")
        by_kind = {segment.kind: segment for segment in segments}
        strings = self._dynamic_strings(machine, by_kind.get(_PT_DYNAMIC), loads)
        last = {tag: values[-1] for tag, values in strings.items()}
        rpath, runpath = (
            tuple(last[tag].split(":")) if last.get(tag) else () for tag in (_DT_RPATH, _DT_RUNPATH)
        )
        stack = by_kind.get(_PT_GNU_STACK)
        return Header(
            machine,
            soname=last.get(_DT_SONAME),
            needed=tuple(strings.get(_DT_NEEDED, ())),
            rpath=() if _DT_RUNPATH in last else rpath,
            runpath=runpath,
            is_program=kind == _ET_EXEC or (_PT_INTERP in by_kind and _DT_SONAME not in last),
            executable_stack=bool(stack and stack.flags & _PF_X),
        )

    def _segments(self) -> tuple[Machine, int, list[_Segment]]:
        if self._size == 0:
            raise Unloadable("it is empty")
        if self._bytes(0, min(4, self._size)) != MAGIC:
            raise Unloadable("it is not an ELF file")
        elf_class, encoding = self._bytes(4, 2)
        if elf_class not in (1, 2) or encoding not in (1, 2):
            raise Unloadable("its ELF header is damaged")
        order, wide = "<>"[encoding - 1], elf_class == 2
        layout = struct.Struct(order + ("HH12xQ14xHH" if wide else "HH8xI10xHH"))
        kind, number, offset, entry_size, count = layout.unpack(self._bytes(16, layout.size))
        if kind not in (_ET_EXEC, _ET_DYN):
            raise Unloadable("it is neither a shared library nor a program")
        layout = struct.Struct(order + ("IIQQ8xQ16x" if wide else "III4xI4xI4x"))
        if entry_size != layout.size:
            raise Unloadable("its program headers are damaged")
        rows = layout.iter_unpack(self._bytes(offset, count * entry_size))
        segments = [_Segment(*r) if wide else _Segment(r[0], r[4], *r[1:4]) for r in rows]
        return Machine(32 * elf_class, order, number), kind, segments

    def _dynamic_strings(
        self, machine: Machine, dynamic: _Segment | None, loads: list[_Segment]
    ) -> dict[int, list[str]]:
        if dynamic is None:
            return {}
        layout = struct.Struct(machine.byte_order + ("QQ" if machine.bits == 64 else "II"))
        size = min(dynamic.size, _MAX_DYNAMIC_BYTES) // layout.size * layout.size
        tags: dict[int, list[int]] = {}
        for tag, value in layout.iter_unpack(self._bytes(_offset(dynamic.address, loads), size)):
            if tag == 0:
                break
            tags.setdefault(tag, []).append(value)
        table = _offset(tags.get(_DT_STRTAB, [-1])[-1], loads)
        return {
            tag: [self._string(table + value) for value in tags[tag]]
            for tag in (_DT_NEEDED, _DT_SONAME, _DT_RPATH, _DT_RUNPATH)
            if tag in tags
        }

    def _string(self, offset: int) -> str:
        for size in (256, 4096, _MAX_STRING_BYTES):
            text, end, _ = self._bytes(offset, min(size, self._size - offset)).partition(b"\0")
            if end:
                return os.fsdecode(text)
        raise Unloadable("its dynamic section is damaged")

    def _bytes(self, offset: int, size: int) -> bytes:
        if size < 0 or offset + size > self._size:
            raise Unloadable("it is cut short")
        os.lseek(self._descriptor, offset, os.SEEK_SET)
        return os.read(self._descriptor, size)


def _offset(address: int, loads: list[_Segment]) -> int:
    for load in loads:
        if load.address <= address < load.address + load.size:
            return address - load.address + load.offset
    raise Unloadable("its dynamic section is damaged")
