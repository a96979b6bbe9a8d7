"""Look-ups in `data/`: what a host is known to supply, and in which packages."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from torchld.formats.platforms import numbers
from torchld.formats.text_files import parse_toml
from torchld.runtime.formats.names import is_dll_name

_DATA = Path(__file__).parent / "data"


@cache
def _tables(file: str = "hosts.toml") -> dict[str, Any]:
    return parse_toml((_DATA / file).read_text("utf-8"))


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
    """Whether the usual distributions package some release of it."""
    return (library if is_dll_name(library) else library.partition(".so")[0]) in _packaged()


@cache
def _packaged() -> frozenset[str]:
    lines = (_DATA / "packaged.txt").read_text("utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())


def install_command(library: str, distributions: Iterable[str]) -> str | None:
    """None unless both the library and one of these Linux distributions are known."""
    tables = _tables("packages.toml")
    rows = (row for glob, row in tables["libraries"].items() if fnmatchcase(library, glob))
    for (manager, users), package in zip(tables["managers"].items(), next(rows, ())):
        if set(users) & set(distributions):
            return f"{manager} install {package.format(*numbers(library))}"
    return None


def headless_twin(project: str, library: str) -> str | None:
    table = _tables("packages.toml")["headless"]
    is_of_display = any(fnmatchcase(library, glob) for glob in table["libraries"])
    return f"{project}-headless" if is_of_display and project in table["projects"] else None
