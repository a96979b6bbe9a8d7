"""Reads what glibc reads of an ELF file: its program headers and dynamic section."""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

from torchld.runtime.binary import MAX_NEEDS, File, Header, Machine, Unloadable, opened

_ET_EXEC, _ET_DYN = 2, 3
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP, _PT_GNU_STACK = 1, 2, 3, 0x6474E551
_DT_NEEDED, _DT_STRTAB, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 5, 14, 15, 29
_PF_X = 1


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    size: int


def read(path: str) -> Header:
    with opened(path) as file:
        machine, kind, segments = _segments(file)
        loads = [segment for segment in segments if segment.kind == _PT_LOAD]
        # glibc maps such a file without looking, and the process dies of SIGBUS.
        if any(load.size and load.offset + load.size > file.size for load in loads):
            raise Unloadable("it is cut short")
        by_kind = {segment.kind: segment for segment in segments}
        strings = _dynamic_strings(file, machine, by_kind.get(_PT_DYNAMIC), loads)
    last = {tag: values[-1] for tag, values in strings.items()}
    rpath, runpath = (
        tuple(last[tag].split(":")) if last.get(tag) else () for tag in (_DT_RPATH, _DT_RUNPATH)
    )
    stack = by_kind.get(_PT_GNU_STACK)
    return Header(
        machine,
        soname=last.get(_DT_SONAME),
        needed=tuple(strings.get(_DT_NEEDED, ())),
        is_program=kind == _ET_EXEC or (_PT_INTERP in by_kind and _DT_SONAME not in last),
        rpath=() if _DT_RUNPATH in last else rpath,
        runpath=runpath,
        executable_stack=bool(stack and stack.flags & _PF_X),
    )


def _segments(file: File) -> tuple[Machine, int, list[_Segment]]:
    if not file.starts_with(b"\x7fELF"):
        raise Unloadable("it is not an ELF file")
    elf_class, encoding = file.read(4, 2)
    if elf_class not in (1, 2) or encoding not in (1, 2):
        raise Unloadable("its ELF header is damaged")
    order, wide = "<>"[encoding - 1], elf_class == 2
    layout = struct.Struct(order + ("HH12xQ14xHH" if wide else "HH8xI10xHH"))
    kind, number, offset, entry_size, count = layout.unpack(file.read(16, layout.size))
    if kind not in (_ET_EXEC, _ET_DYN):
        raise Unloadable("it is neither a shared library nor a program")
    layout = struct.Struct(order + ("IIQQ8xQ16x" if wide else "III4xI4xI4x"))
    if entry_size != layout.size:
        raise Unloadable("its program headers are damaged")
    rows = layout.iter_unpack(file.read(offset, count * entry_size))
    segments = [_Segment(*r) if wide else _Segment(r[0], r[4], *r[1:4]) for r in rows]
    return Machine(32 * elf_class, order, number), kind, segments


def _dynamic_strings(
    file: File, machine: Machine, dynamic: _Segment | None, loads: list[_Segment]
) -> dict[int, list[str]]:
    if dynamic is None:
        return {}
    layout = struct.Struct(machine.byte_order + ("QQ" if machine.bits == 64 else "II"))
    size = min(dynamic.size // layout.size, MAX_NEEDS) * layout.size
    tags: dict[int, list[int]] = {}
    for tag, value in layout.iter_unpack(file.read(_offset(dynamic.address, loads), size)):
        if tag == 0:
            break
        tags.setdefault(tag, []).append(value)
    table = _offset(tags.get(_DT_STRTAB, [-1])[-1], loads)
    return {
        tag: [os.fsdecode(file.string(table + value)) for value in tags[tag]]
        for tag in (_DT_NEEDED, _DT_SONAME, _DT_RPATH, _DT_RUNPATH)
        if tag in tags
    }


def _offset(address: int, loads: list[_Segment]) -> int:
    for load in loads:
        if load.address <= address < load.address + load.size:
            return address - load.address + load.offset
    raise Unloadable("its dynamic section is damaged")
