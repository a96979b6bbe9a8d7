"""The `Header` that the ELF and PE readers return, and their bounds-checked access to a file."""

from __future__ import annotations

import stat

from torchld.runtime import disk
from torchld.runtime.stdlib import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from typing import BinaryIO, TypeVar

    _Result = TypeVar("_Result")

# No real file comes near these limits. They bound the work that a damaged file can cause.
MAX_NEEDS = 4096  # The DLLs that a file imports, or the entries of its dynamic section.
MAX_SECTIONS = 2048  # Also the limit for program headers.
MAX_SYMBOLS = 1 << 22
_BUFFER_BYTES = 4096
_CHUNK_BYTES = 1 << 16
_OVERLAP_BYTES = 256
_MAX_STRING_BYTES = 1 << 20
_MAX_TABLE_BYTES = 256 << 20  # Also the most that all the names in one file may add up to.


class Unloadable(ValueError):
    """Raised for a file that is damaged, unreadable or over a limit. The message says why."""


class Machine(Record):
    """The architecture that a binary was built for."""

    bits: int
    byte_order: str  # "<" or ">", as in `struct`.
    number: int  # ELF's `e_machine`, or PE's `Machine` field.
    is_windows: bool = False


class Header(Record):
    """What the loader reads from a binary in order to load it and its dependencies.

    The names of DLLs are in lower case, since Windows ignores case.
    """

    machine: Machine
    soname: str | None  # The name under which other files get this one once it is loaded.
    needed: tuple[str, ...]  # The names of the libraries that it links.
    # Whether the file is meant to be run. Whether glibc would also load it as a library is a
    # separate question, which `is_refused_by_dlopen` answers.
    is_program: bool
    rpath: tuple[str, ...] = ()  # Empty if there is a RUNPATH, since glibc then ignores it.
    runpath: tuple[str, ...] = ()
    executable_stack: bool = False
    delayed: tuple[str, ...] = ()  # DLLs that are loaded at the first call into them.
    spellings: tuple[str, ...] = ()  # The names of the imported DLLs, in their original case.
    is_refused_by_dlopen: bool = False  # If true, glibc refuses to load the file as a library.

    def spelling(self, library: str) -> str:
        """Return a DLL's name in the letter case in which this file imports it."""
        return next((name for name in self.spellings if name.lower() == library), library)


class BinaryFile:
    """An open binary. Any read that is out of bounds or too large raises `Unloadable`."""

    def __init__(self, stream: BinaryIO, size: int, path: str) -> None:
        self._stream = stream
        self.size = size
        self.path = path
        self.string_bytes_left = _MAX_TABLE_BYTES  # How many more bytes of strings may be read.

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes from `offset`."""
        if size < 0 or offset + size > self.size:
            raise Unloadable("it is cut short")
        if size > _MAX_TABLE_BYTES:
            raise Unloadable(f"it has a table of more than {_MAX_TABLE_BYTES >> 20} MiB")
        data = self._fetch(offset, size)
        if len(data) < size:
            raise Unloadable("it is cut short")
        return data

    def read_chunks(self, offset: int, size: int) -> Iterator[bytes]:
        """Yield a range of the file in chunks, so that it can be searched for strings.

        The chunks overlap, so every short string lies wholly within at least one chunk.
        """
        for start in range(0, size, _CHUNK_BYTES):
            yield self.read(offset + start, min(_CHUNK_BYTES + _OVERLAP_BYTES, size - start))

    def contains_any(self, ranges: Iterable[tuple[int, int]], strings: Sequence[bytes]) -> bool:
        """Return whether any of the strings occurs in one of these (offset, size) ranges."""
        chunks = (chunk for offset, size in ranges for chunk in self.read_chunks(offset, size))
        return any(string in chunk for chunk in chunks for string in strings)

    def _fetch(self, offset: int, size: int) -> bytes:
        self._stream.seek(offset)
        return self._stream.read(size)

    def starts_with(self, magic: bytes) -> bool:
        return self.read(0, min(len(magic), self.size)) == magic

    def string(self, offset: int) -> bytes:
        """Return the NUL-terminated string at `offset`."""
        for size in (256, 4096, _MAX_STRING_BYTES):
            text, end, _ = self.read(offset, min(size, self.size - offset)).partition(b"\0")
            if end and len(text) <= self.string_bytes_left:
                self.string_bytes_left -= len(text)
                return text
        raise Unloadable("its names are damaged")


def parse_binary(path: str, reader: Callable[[BinaryFile], _Result]) -> _Result:
    """Open a binary and return what `reader` makes of it. Raises `Unloadable`, never OSError."""
    try:
        status = disk.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Unloadable("it is not a regular file")
        if not status.st_size:
            raise Unloadable("it is empty")
        with open(path, "rb", _BUFFER_BYTES) as stream:
            return reader(BinaryFile(stream, status.st_size, path))
    except OSError as error:
        raise Unloadable(f"it cannot be read ({error.strerror})") from error
