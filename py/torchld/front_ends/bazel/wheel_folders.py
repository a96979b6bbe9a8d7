"""Gathers what C++ needs from wheels that are whole folders to Bazel, as rules_py's are."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from torchld.errors import InputError
from torchld.sources.install import sites_of

_LIBRARY = re.compile(r"lib.+?\.so[.\d]*")


def roots(folders: Iterable[str]) -> list[Path]:
    return [site for folder in folders for site in sites_of(Path(folder)) or [Path(folder)]]


def libraries(folders: Iterable[str]) -> dict[str, Path]:
    """By file name. Of namesakes the least deep wins, since a deeper one is some tool's copy."""
    files = (path for root in roots(folders) for path in root.glob("*/**/lib/lib*.so*"))
    ordered = sorted(files, key=lambda path: (-len(path.parts), path))
    return {path.name: path for path in ordered if _LIBRARY.fullmatch(path.name)}


def link_libraries(output: Path, names: str, *folders: str) -> int:
    """Each of the `names`, which have commas between them, also gets the name that `-l` takes."""
    links = libraries(folders)
    stems = {name.partition(".so")[0]: path for name, path in links.items()}
    for name in filter(None, names.split(",")):
        if f"lib{name}" not in stems:
            raise InputError(f"libraries: none of the wheels has lib{name}.so")
        links.setdefault(f"lib{name}.so", stems[f"lib{name}"])
    output.mkdir(exist_ok=True)
    for name, path in links.items():
        (output / name).symlink_to(os.path.relpath(path, output))
    return 0


def copy_headers(output: Path, *folders: str) -> int:
    beside = {path.parent.with_name("include") for path in libraries(folders).values()}
    for folder in sorted(filter(Path.is_dir, beside)):
        for path in filter(Path.is_file, folder.rglob("*")):
            (copy := output / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    return 0
