"""Look-ups in the checker's data files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torchld.loader.policy import Patterns
from torchld.loader.roots import is_dll_name
from torchld.settings import parse_toml

_DATA = Path(__file__).parent / "data"


class Shipper(NamedTuple):
    project: str
    extra: str | None = None

    def is_named(self, name: str, cuda: int | None) -> bool:
        if cuda:
            return name == self.name_for(cuda)
        return re.fullmatch(re.escape(self.project) + r"(-cu\d+)?", name) is not None

    def name_for(self, cuda: int | None) -> str:
        # From CUDA 13 on, the toolkit's own projects have no ending.
        return self.project + (f"-cu{cuda}" if cuda and (cuda < 13 or not self.extra) else "")


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", version)))


@cache
def _tables() -> dict[str, Any]:
    return parse_toml((_DATA / "knowledge.toml").read_text("utf-8"))


def libstdcxx_limits(glibc: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Empty for a glibc that is so new that its hosts' libstdc++ is not known."""
    rows = _tables()["libstdcxx"]
    if glibc > (2, 41):
        return {}
    row = max((key for key in rows if numbers(key) <= glibc), key=numbers, default="2.5")
    return {family: numbers(version) for family, version in rows[row].items()}


def stem(library: str) -> str:
    """`cudart` for both libcudart.so.12 and cudart64_12.dll."""
    name = os.path.basename(library).lower()
    return re.sub(r"^lib|[\d_.-]*\.(so|dll).*", "", name)


def cuda_release(library: str) -> int | None:
    """The major release of CUDA that a library's name shows. Most have numbers of their own."""
    match = re.match(
        r"lib(?:cudart|cublas).*?\.so\.(\d+)|(?:cudart|cublas|nvjpeg|npp|nvrtc)\w*64_(1\d|\d)",
        library,
    )
    return int(match[1] or match[2]) if match else None


def oldest_driver(cuda: int, *, is_windows: bool) -> str | None:
    driver: str | None = _tables()["driver"]["windows" if is_windows else "linux"].get(str(cuda))
    return driver


def first_vc_runtime(dll: str) -> tuple[int, ...]:
    return numbers(_tables()["vc_runtime"].get(dll, ""))


def is_interchangeable(dll: str) -> bool:
    return dll in _tables()["interchangeable"]["dlls"]


def never_shipped(dll: str) -> tuple[str, str] | None:
    """What a DLL is that no host and no wheel can be expected to have, and the fix."""
    rows = (row for row in _tables()["never_shipped"] if dll in Patterns(row["match"]))
    return next(((row["what"], row["fix"]) for row in rows), None)


def shipper(library: str) -> Shipper | None:
    name = f"lib{stem(library)}.so" if is_dll_name(library) else library.lower()
    rows = _tables()["ships"].items()
    return next((Shipper(**row) for glob, row in rows if fnmatchcase(name, glob.lower())), None)


def conda_shipper(library: str) -> str | None:
    rows = _tables()["conda_ships"].items()
    return next((str(package) for glob, package in rows if fnmatchcase(library, glob)), None)


def companion_version(project: str, torch_version: str) -> str | None:
    """The release of torchvision or torchaudio that goes with a release of torch."""
    version = torch_version.partition("+")[0]
    minor, _, patch = version.rpartition(".")
    if project == "torchaudio" and (2,) <= numbers(minor) <= (2, 11):
        return "2.0.1" if version == "2.0.0" else "2.0.2" if version == "2.0.1" else version
    table: dict[str, str] = _tables()["torchvision"] if project == "torchvision" else {}
    return table.get(version) or (f"{table[minor]}.{patch}" if minor in table else None)


def exports_are_known(library: str) -> bool:
    table = _tables()["host_symbols"]
    return library in Patterns([*table["known"], *(g for g in table["patterns"] if g != "*")])


def host_supplies(symbol: bytes, libraries: Iterable[str]) -> bool:
    """Whether the interpreter or one of these host libraries has a symbol with no version tag."""
    name = symbol.decode(errors="replace")
    return name in _host_names() or any(
        re.match(pattern, name)
        for glob, patterns in _tables()["host_symbols"]["patterns"].items()
        if glob == "*" or any(fnmatchcase(library, glob) for library in libraries)
        for pattern in patterns
    )


@cache
def _host_names() -> frozenset[str]:
    lines = (_DATA / "host_symbols.txt").read_text("utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())
