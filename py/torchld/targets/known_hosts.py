"""Look-ups in `data/`: what a host that the check cannot look at is known to supply."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from torchld.platforms import numbers
from torchld.text_files import parse_toml

_DATA = Path(__file__).parent / "data"


@cache
def _tables() -> dict[str, Any]:
    return parse_toml((_DATA / "hosts.toml").read_text("utf-8"))


@cache
def version_limits(glibc: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """By family. Empty for a glibc that is so new that its hosts' other libraries are not known."""
    limits: dict[str, str] = {}
    for key, row in _tables()["versions"].items() if glibc <= (2, 41) else ():
        limits.update(row if numbers(key) <= glibc else {})
    return {family: numbers(version) for family, version in limits.items()}


@cache
def family_and_number(version: str) -> tuple[str, tuple[int, ...]] | None:
    """Of a symbol version such as GLIBC_2.34."""
    match = re.fullmatch(r"([A-Z]+)_([\d.]+)", _tables()["named_versions"].get(version, version))
    return (match[1], numbers(match[2])) if match else None


def is_usual(library: str) -> bool:
    return any(fnmatchcase(library, glob) for glob in _tables()["usual"]["libraries"])


@cache
def exports_are_known(library: str) -> bool:
    table = _tables()["host_symbols"]
    globs = (*table["known"], *(glob for glob in table["patterns"] if glob != "*"))
    return any(fnmatchcase(library, glob) for glob in globs)


def supplies_symbol(symbol: bytes, libraries: Iterable[str]) -> bool:
    """Whether the interpreter or one of these host libraries has a symbol with no version tag."""
    name = symbol.decode(errors="replace")
    return name in _symbols() or bool(_symbol_pattern(frozenset(libraries)).match(name))


@cache
def _symbol_pattern(libraries: frozenset[str]) -> re.Pattern[str]:
    return re.compile(
        "|".join(
            pattern
            for glob, patterns in _tables()["host_symbols"]["patterns"].items()
            if glob == "*" or any(fnmatchcase(library, glob) for library in libraries)
            for pattern in patterns
        )
    )


@cache
def _symbols() -> frozenset[str]:
    lines = (_DATA / "host_symbols.txt").read_text("utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())
