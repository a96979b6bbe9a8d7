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
from torchld.targets import debian_packages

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
    """Return whether the usual distributions package some version of the library."""
    if is_dll_name(library):
        return library in _tables("packages.toml")["usual_dlls"]
    # A file with no version is often one program's private library, with a name that others use.
    return any(debian_packages.versions(library.partition(".so")[0], "trixie"))


def may_be_linked(library: str) -> bool:
    """Tell whether a usual host may have a library under exactly the name that a file links.

    Another distribution may have another version than Debian's, but numbers it in the same way.
    So `libfoo.so.3.2.3` and `libfoo.so` are no host's if Debian has `libfoo.so.2`.
    """
    if is_dll_name(library) or not is_usual(library):
        return is_usual(library)
    stem, _, version = library.partition(".so")
    known = (x for each in debian_packages.RELEASES for x in debian_packages.versions(stem, each))
    return any(len(numbers(each)) >= len(numbers(version)) for each in known if version or not each)


def install_command(library: str, distributions: Iterable[str]) -> str | None:
    """Return the command that installs a library, or None if its package is not known.

    `distributions` has the names from the host's os-release, such as `["debian", "bookworm"]`.
    The library may have no version, as in `libportaudio.so`.
    """
    names, managers = set(distributions), _tables("packages.toml")["managers"]
    manager = next((each for each, users in managers.items() if names.intersection(users)), None)
    if manager is None:
        return None
    package = _listed_package(library, manager)
    if package is None and manager == "apt-get":
        is_older = names.intersection(_tables("packages.toml")["like_bookworm"])
        package = debian_packages.package(library, "bookworm" if is_older else "trixie")
    return f"{manager} install {package}" if package else None


def _listed_package(library: str, manager: str) -> str | None:
    table: dict[str, str] = _tables("packages.toml")[manager]
    for glob, package in table.items():
        if fnmatchcase(library, glob) or fnmatchcase(library, f"{glob.partition('.so')[0]}.so"):
            return package
    return None


def headless_twin(project: str, library: str) -> str | None:
    table = _tables("packages.toml")["headless"]
    is_of_display = any(fnmatchcase(library, glob) for glob in table["libraries"])
    return f"{project}-headless" if is_of_display and project in table["projects"] else None
