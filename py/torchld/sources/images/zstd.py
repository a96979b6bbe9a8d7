"""Decompresses zstd with the system's libzstd, which apt and dnf themselves need.

torchld is a part of its users' PEX files, so a native package for this would be in each of them.
"""

from __future__ import annotations

import ctypes
import ctypes.util
from collections.abc import Iterable, Iterator


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("used", ctypes.c_size_t))


def decompress(pieces: Iterable[bytes], most: int) -> Iterator[bytes]:
    """Each result has at most `most` bytes. Raises `ValueError` or `EOFError`."""
    library = _library()
    stream, room = ctypes.c_void_p(library.ZSTD_createDStream()), ctypes.create_string_buffer(most)
    left = 0  # It is 0 at the end of each frame.
    try:
        for piece in pieces:
            source, is_full = _Buffer(piece, len(piece), 0), False
            while source.used < source.size or (is_full and left):
                target = _Buffer(ctypes.cast(room, ctypes.c_char_p), most, 0)
                left = library.ZSTD_decompressStream(
                    stream, ctypes.byref(target), ctypes.byref(source)
                )
                if library.ZSTD_isError(ctypes.c_size_t(left)):
                    raise ValueError(library.ZSTD_getErrorName(ctypes.c_size_t(left)).decode())
                is_full = target.used == most
                yield ctypes.string_at(room, target.used)
    finally:
        library.ZSTD_freeDStream(stream)
    if left:
        raise EOFError("it is cut short")


def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(ctypes.util.find_library("zstd") or "libzstd.so.1")
    except OSError as error:
        raise ValueError("to read zstd takes the library libzstd; install it") from error
    library.ZSTD_createDStream.restype = ctypes.c_void_p
    library.ZSTD_decompressStream.restype = ctypes.c_size_t
    library.ZSTD_getErrorName.restype = ctypes.c_char_p
    return library
