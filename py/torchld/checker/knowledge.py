"""Look-ups in `knowledge.toml`: who ships which library."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torchld.binaries.file import Header
from torchld.binaries.names import is_dll_name
from torchld.loader.policy import Patterns
from torchld.platforms import numbers
from torchld.settings import parse_toml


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


@cache
def _tables() -> dict[str, Any]:
    return parse_toml(Path(__file__).with_name("knowledge.toml").read_text("utf-8"))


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


def cuda_release_of(headers: Iterable[Header | None]) -> int | None:
    """The major release of CUDA that these files were built for."""
    names = (name for header in filter(None, headers) for name in header.needed)
    return next(filter(None, map(cuda_release, names)), None)


def first_vc_runtime(dll: str) -> tuple[int, ...]:
    return numbers(_tables()["vc_runtime"].get(dll, ""))


def opened_if_locked(file: str) -> list[str]:
    rows = _tables()["opened_if_locked"].items()
    return [name for glob, names in rows if fnmatchcase(file, glob) for name in names]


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
