"""Reads the dynamic section of an ELF file, which tells glibc what libraries to load."""

from __future__ import annotations

import _struct as struct
import os

from torchld.runtime.formats.file import (
    MAX_NEEDS,
    MAX_SECTIONS,
    BinaryFile,
    Header,
    Machine,
    Unloadable,
)
from torchld.runtime.stdlib import Record

# These have the names that <elf.h> gives them.
DT_STRTAB = 5
DT_STRSZ = 10
_DT_NEEDED = 1
_DT_SONAME = 14
_DT_RPATH = 15
_DT_RUNPATH = 29
_DT_FILTER = 0x7FFFFFFF
_DT_FLAGS_1 = 0x6FFFFFFB
_DF_1_NOOPEN = 0x40
_DF_1_PIE = 0x8000000
_ET_EXEC = 2
_ET_DYN = 3
_PT_LOAD = 1
_PT_DYNAMIC = 2
_PT_INTERP = 3
_PT_GNU_STACK = 0x6474E551
_PF_X = 1

_SEGMENT_KINDS = (_PT_LOAD, _PT_DYNAMIC, _PT_INTERP, _PT_GNU_STACK)  # No others matter here.
_LINUX_ABIS = (0, 3)  # System V and GNU.
_SMALLEST_PAGE = 4096
_DLOPEN_FUNCTIONS = (b"dlopen", b"dlmopen", b"g_module_open")


class _Segment(Record):
    """One program header. `size` is the size of the segment in the file."""

    kind: int
    flags: int
    offset: int
    address: int
    size: int


def read_header(file: BinaryFile) -> Header:
    """Return the header of an ELF file. Raises `Unloadable` if glibc would reject the file."""
    image = ElfImage(file)
    sonames = image.strings(_DT_SONAME)
    rpaths = image.strings(_DT_RPATH)
    runpaths = image.strings(_DT_RUNPATH)
    # If a tag is repeated, the last one counts. A RUNPATH makes glibc ignore the RPATH.
    folders = (runpaths or rpaths or [""])[-1]
    entries = tuple(folders.split(":")) if folders else ()
    stack = image.segments.get(_PT_GNU_STACK)
    is_refused_by_dlopen = image.kind == _ET_EXEC or bool(image.tag(_DT_FLAGS_1) & _DF_1_PIE)
    if image.tag(_DT_FLAGS_1) & _DF_1_NOOPEN and not is_refused_by_dlopen:
        raise Unloadable("it was linked with `-z nodlopen`")
    return Header(
        image.machine,
        soname=sonames[-1] if sonames else None,
        needed=(*image.strings(_DT_NEEDED), *image.strings(_DT_FILTER)),
        is_program=image.kind == _ET_EXEC or (_PT_INTERP in image.segments and not sonames),
        rpath=() if runpaths else entries,
        runpath=entries if runpaths else (),
        executable_stack=bool(stack and stack.flags & _PF_X),
        is_refused_by_dlopen=is_refused_by_dlopen,
    )


def read_loader_path(file: BinaryFile) -> str | None:
    """Return the path of the dynamic loader that a program names, such as /lib64/ld-linux.so.2."""
    segment = ElfImage(file).segments.get(_PT_INTERP)
    if segment is None:
        return None
    text = file.read(segment.offset, min(segment.size, _SMALLEST_PAGE))
    return os.fsdecode(text.partition(b"\0")[0]) if text else None


def can_open_libraries(file: BinaryFile) -> bool:
    """Return whether the file refers to `dlopen`, or to another function that loads a library."""
    image = ElfImage(file)
    size = image.tag(DT_STRSZ)
    if not size:
        return False
    return file.contains_any([(image.offset(image.tag(DT_STRTAB)), size)], _DLOPEN_FUNCTIONS)


def contains_any_string(file: BinaryFile, *strings: str) -> bool:
    """Return whether the file contains any of these strings. This may read the whole file."""
    ranges = [(load.offset, load.size) for load in ElfImage(file).load_segments]
    return file.contains_any(ranges, list(map(os.fsencode, strings)))


class ElfImage:
    """An open ELF file, read by virtual address. The constructor raises `Unloadable`."""

    def __init__(self, file: BinaryFile) -> None:
        self._file = file
        self.machine, self.kind, segments = _read_program_headers(file)
        # The last segment of each type.
        self.segments = {segment.kind: segment for segment in segments}
        self.load_segments = [segment for segment in segments if segment.kind == _PT_LOAD]
        # glibc maps a truncated file without checking its size, and the process dies of SIGBUS.
        if any(load.size and load.offset + load.size > file.size for load in self.load_segments):
            raise Unloadable("it is cut short")
        if any((load.address - load.offset) % _SMALLEST_PAGE for load in self.load_segments):
            raise Unloadable("a segment's address and offset are not aligned")
        self._tags: dict[int, list[int]] = {}
        if dynamic := self.segments.get(_PT_DYNAMIC):
            entry = struct.Struct(self.machine.byte_order + ("QQ" if self.is_64_bit else "II"))
            size = min(dynamic.size // entry.size, MAX_NEEDS) * entry.size
            for tag, value in entry.iter_unpack(self.data(dynamic.address, size)):
                if tag == 0:
                    return
                self._tags.setdefault(tag, []).append(value)
            raise Unloadable("its dynamic section is damaged")

    @property
    def is_64_bit(self) -> bool:
        return self.machine.bits == 64

    def tag(self, tag: int) -> int:
        """Return the value of a tag of the dynamic section, or 0 if the file has no such tag."""
        return self._tags.get(tag, [0])[-1]

    def strings(self, tag: int) -> list[str]:
        """Return the string of each entry with this tag, such as each name in DT_NEEDED."""
        offsets = (self.offset(self.tag(DT_STRTAB)) + index for index in self._tags.get(tag, ()))
        return [os.fsdecode(self._file.string(offset)) for offset in offsets]

    def data(self, address: int, size: int) -> bytes:
        """Return the bytes at a virtual address."""
        return self._file.read(self.offset(address), size) if size else b""

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        """Unpack the `struct` format `layout` at a virtual address, in the file's byte order."""
        layout = self.machine.byte_order + layout
        return struct.unpack(layout, self.data(address, struct.calcsize(layout)))

    def offset(self, address: int) -> int:
        """Convert a virtual address to an offset in the file."""
        for _, _, offset, start, size in self.load_segments:
            if start <= address < start + size:
                return address - start + offset
        raise Unloadable("its dynamic section is damaged")


def read_encoding(file: BinaryFile) -> tuple[int, str]:
    """Return an ELF file's word size in bits, and its byte order as `struct` writes it."""
    if not file.starts_with(b"\x7fELF"):
        raise Unloadable("it is not an ELF file")
    elf_class, encoding, version, system = file.read(4, 4)
    if elf_class not in (1, 2) or encoding not in (1, 2) or version != 1:
        raise Unloadable("its ELF header is damaged")
    if system not in _LINUX_ABIS:
        raise Unloadable("it is not an ELF file for Linux")
    return 32 * elf_class, "<" if encoding == 1 else ">"


def _read_program_headers(file: BinaryFile) -> tuple[Machine, int, list[_Segment]]:
    """Return the file's machine, its type (`e_type`) and the program headers that matter."""
    bits, byte_order = read_encoding(file)
    is_64_bit = bits == 64
    layout = struct.Struct(byte_order + ("HH12xQ14xHH" if is_64_bit else "HH8xI10xHH"))
    kind, number, offset, entry_size, count = layout.unpack(file.read(16, layout.size))
    if kind not in (_ET_EXEC, _ET_DYN):
        raise Unloadable("it is neither a shared library nor a program")
    layout = struct.Struct(byte_order + ("IIQQ8xQ16x" if is_64_bit else "III4xI4xI4x"))
    if entry_size != layout.size or not 0 < count <= MAX_SECTIONS:
        raise Unloadable("its program headers are damaged")
    rows = layout.iter_unpack(file.read(offset, count * entry_size))
    if not is_64_bit:  # A 32-bit file has the flags last.
        rows = ((row[0], row[4], *row[1:4]) for row in rows)
    segments = [_Segment(*row) for row in rows if row[0] in _SEGMENT_KINDS]
    if kind == _ET_DYN and all(segment.kind != _PT_DYNAMIC for segment in segments):
        raise Unloadable("it has no dynamic section")
    return Machine(bits, byte_order, number), kind, segments
