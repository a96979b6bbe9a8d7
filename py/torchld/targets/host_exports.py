"""The symbols of the host's libraries, for a file that uses one with no version tag.

A check opens no library of the host's, so their names are written down in `data/exports`. They
are the dynamic symbols of glibc 2.36 and 2.41, zlib, and GCC's runtime, for x86-64 and aarch64.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

_DATA = Path(__file__).parent / "data" / "exports"
_OF_GLIBC = re.compile(r"ld-linux|ld64\.|lib(c|m|dl|rt|pthread|util|resolv|anl)\.so|libpython")
# The lists that go with a library, which are its own and those of what it links.
_LISTS = {
    "libgcc_s.so.1": ("libgcc_s",),
    "libmvec.so.1": ("libmvec",),
    "libstdc++.so.6": ("libstdc++", "libgcc_s"),
    "libz.so.1": ("libz",),
}
# The driver is on no machine that a check can count on. NVIDIA gives its functions one prefix.
_OF_THE_DRIVER = {
    "libcuda.so.1": re.compile(rb"cu[A-Z]"),
    "libnvidia-ml.so.1": re.compile(rb"nvml"),
}


def are_known(library: str) -> bool:
    """Any other library could define any name."""
    return library in _LISTS or library in _OF_THE_DRIVER or bool(_OF_GLIBC.match(library))


def is_runtime(library: str) -> bool:
    """Whether it belongs to the C and C++ runtime, whose releases the report gives apart."""
    return library in ("libgcc_s.so.1", "libmvec.so.1", "libstdc++.so.6") or bool(
        _OF_GLIBC.match(library)
    )


def include(symbol: bytes, libraries: Collection[str]) -> bool:
    """Whether glibc, which the interpreter makes global, or one of these libraries defines it."""
    lists = ("glibc", *(name for library in libraries for name in _LISTS.get(library, ())))
    prefixes = filter(None, map(_OF_THE_DRIVER.get, libraries))
    return any(symbol in _names(x) for x in lists) or any(x.match(symbol) for x in prefixes)


@cache
def _names(library: str) -> frozenset[bytes]:
    return frozenset((_DATA / f"{library}.txt").read_bytes().split())
