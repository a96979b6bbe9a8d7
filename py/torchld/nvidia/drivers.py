"""Reads the versions of NVIDIA's driver, and says which one a program needs.

Drivers are compared by their branch, which is the first number.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any

from torchld.errors import InputError
from torchld.formats.platforms import numbers
from torchld.formats.text_files import parse_toml

PTX_BEHIND_CUDA = 4  # CUDA 12 came with PTX 8.0, and so on.


@cache
def _tables(file: str = "drivers.toml") -> dict[str, Any]:
    return parse_toml(Path(__file__).with_name(file).read_text("utf-8"))


def branch(version: str) -> int:
    if match := re.fullmatch(r"[rv]?([1-9]\d{2,3})(\.\d+){0,2}", version.strip().lower()):
        return int(match[1])
    raise InputError(
        f"driver {version!r}: expected the driver's own version, such as 535 or 535.104.05"
    )


def for_cuda(release: int | None, system: str) -> int:
    """0 if any will do. A release that is newer than all known ones needs at least their driver."""
    rows = _tables()["cuda"][system.lower()].items()
    return max((int(driver) for key, driver in rows if int(key) <= (release or 0)), default=0)


def newest_cuda(driver: int, system: str) -> int | None:
    rows = _tables()["cuda"][system.lower()].items()
    return max((int(key) for key, oldest in rows if oldest <= driver), default=None)


def ptx_of(cuda: tuple[int, ...]) -> tuple[int, ...]:
    """The version of PTX that a toolkit writes, from CUDA 13.0 on."""
    return (cuda[0] - PTX_BEHIND_CUDA, *cuda[1:2])


@cache
def for_ptx(isa: tuple[int, ...]) -> int:
    return _for_version("ptx", isa)


def for_release(cuda: tuple[int, ...]) -> int:
    """The first that has all of a release, with no help from minor version compatibility."""
    return _for_version("releases", cuda)


def release_of(driver: int) -> tuple[int, ...] | None:
    """The release of CUDA that a driver came with, if it is a known one."""
    rows = _tables()["releases"].items()
    return next((numbers(key) for key, each in rows if each == driver), None)


def _for_version(table: str, version: tuple[int, ...]) -> int:
    known = {numbers(key): int(driver) for key, driver in _tables()[table].items()}
    if version > max(known):
        return max(known.values()) + 1
    return max((driver for each, driver in known.items() if each <= version), default=0)


def for_zstd() -> int:
    return int(_tables()["zstd"])


def for_function(name: str) -> int:
    """0 for a function of libcuda that every driver has, and for any other name."""
    release = _function_releases().get(re.sub(r"_pt(sz|ds)$", "", name))
    return for_release(numbers(release)) if release else 0


@cache
def _function_releases() -> dict[str, str]:
    rows = _tables("driver_functions.toml").items()
    return {name: release for release, names in rows for name in names.split()}


def below_compat(compat: int) -> list[int]:
    """The drivers over which the cuda-compat of this branch works."""
    return list(_tables()["compat"].get(str(compat), ()))
