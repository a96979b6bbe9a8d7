"""Reads the strings that are embedded in a binary's read-only data."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from torchld.formats import sections
from torchld.runtime.formats.file import BinaryFile
from torchld.runtime.formats.names import is_dll_name

_MAX_BYTES = 32 << 20  # A larger section holds GPU code or tables, and would slow down each check.
_LONGEST_NAME = 80
# Each pair has a pattern for the end of a name, which is fast to search for, and a pattern for the
# whole name, which is tried only where the first one has matched.
_SONAME_PATTERNS = (
    re.compile(rb"\.so\.[\d.]{1,16}\0"),
    re.compile(rb"[\0/](lib[\w+-]+\.so(?:\.\d+)+)\0$"),
)
_DLL_PATTERNS = re.compile(rb"\.dll\0"), re.compile(rb"\0([\w+-]+\.dll)\0$")


def read_chunks(file: BinaryFile) -> Iterator[bytes]:
    """Yield the file's read-only data in chunks. Data over 32 MiB is treated as empty.

    Raise `Unloadable` if the file is damaged.
    """
    return file.read_chunks(*_find_range(file))


def contains_any(file: BinaryFile, *texts: str) -> bool:
    """Tell whether the read-only data contains any of the texts. Long ones are found faster."""
    return file.contains_any([_find_range(file)], list(map(os.fsencode, texts)))


def _find_range(file: BinaryFile) -> tuple[int, int]:
    """Return the offset and size of the read-only data. The size is 0 if there is too much."""
    offset, size = sections.find(file, in_elf=b".rodata", in_pe=b".rdata")
    return offset, size if size <= _MAX_BYTES else 0


def find_library_names(file: BinaryFile) -> Iterator[str]:
    """Yield the embedded strings that name a library, which the file may load at run time.

    In a DLL these are names such as `foo.dll`. In an ELF file they are versioned sonames such as
    `libfoo.so.1`. A name with a further dot, such as `libpython3.12.so.1.0`, is left out.
    """
    suffix, name = _DLL_PATTERNS if is_dll_name(file.path) else _SONAME_PATTERNS
    for number, chunk in enumerate(read_chunks(file)):
        # Only the first chunk is sure to start with the start of a string.
        data = chunk if number else b"\0" + chunk
        for end in suffix.finditer(data):
            if match := name.search(data[max(end.start() - _LONGEST_NAME - 1, 0) : end.end()]):
                yield match[1].decode()
