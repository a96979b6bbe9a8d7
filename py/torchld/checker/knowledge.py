"""Look-ups in the checker's data files."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torchld.runtime.policy import Patterns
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


def oldest_driver(cuda: int) -> str | None:
    driver: str | None = _tables()["driver"].get(str(cuda))
    return driver


def shipper(library: str) -> Shipper | None:
    rows = _tables()["ships"].items()
    return next((Shipper(**row) for glob, row in rows if fnmatchcase(library, glob)), None)


def conda_shipper(library: str) -> str | None:
    package: str | None = _tables()["conda_ships"].get(library)
    return package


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
