"""Reads `.pth` and `.start` files for the folders that they add, without running their code."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchld.runtime import disk
from torchld.runtime.model.roots import Roots
from torchld.sources.install import sites_of

_QUOTED_NAME = re.compile(r"""["']([\w.]+)["']""")
_ENTRY_POINT = re.compile(r"(?m)^[ \t\ufeff]*([\w.]+):[\w.]+\s*$")
_CODE = ("import ", "import\t")


def folders(site: str, top: str = "") -> list[str]:
    """Those that Python adds for a `site-packages`. None leads out of the `top` of an image."""
    places = (
        top + line if top and line.startswith("/") else os.path.join(site, line)
        for _, line in _lines(site, ".pth")
        if not line.startswith(_CODE)
    )
    found = filter(disk.isdir, map(os.path.normpath, places))
    return [each for each in found if not top or Path(os.path.realpath(each)).is_relative_to(top)]


def inner_folders(root: str, roots: Roots) -> dict[str, str]:
    """Those that a root's files would add if the roots were one, each with the file that does.

    They are named from the import root. A wheel may have one file for old Pythons, and one for new.
    """
    added: dict[str, str] = {}
    for name, line in _lines(root, ".pth", ".start"):
        read = _added_by_pth if name.endswith(".pth") else _added_by_start
        for relative in read(line, roots):
            added.setdefault(relative, name)
    return added


def _lines(folder: str, *suffixes: str) -> Iterator[tuple[str, str]]:
    for name in (each for each in disk.listdir(folder) if each.endswith(suffixes)):
        lines = map(str.strip, disk.text_or_nothing(folder, name).splitlines())
        yield from ((name, line) for line in lines if line and not line.startswith("#"))


def _added_by_pth(line: str, roots: Roots) -> Iterator[str]:
    if line.startswith(_CODE):
        yield from _added_by_code(line, roots)
        for module in re.split(r"[\s,]+", line.partition(";")[0])[1:]:
            yield from _added_by_module(module, roots)
    elif not (line.startswith("..") or os.path.isabs(line)):
        yield os.path.normpath(line).replace(os.sep, "/")


def _added_by_start(line: str, roots: Roots) -> Iterator[str]:
    """It names a function for Python to call, as `package.module:function` (PEP 829)."""
    for module in _ENTRY_POINT.findall(line):
        yield from _added_by_module(module, roots)


def _added_by_module(module: str, roots: Roots) -> Iterator[str]:
    stem = module.replace(".", "/")
    for file in (f"{stem}.py", f"{stem}/__init__.py"):
        for path in roots.merged(file):
            code = disk.text_or_nothing(path)
            yield from _added_by_code(code, roots, file.rpartition("/")[0])


def _added_by_code(code: str, roots: Roots, own_folder: str = "") -> Iterator[str]:
    """Code names them in quotes. They lie beside it, or in a package that it names."""
    if "sys.path" in code:
        packages = [each for each in dict.fromkeys(re.findall(r"\w+", code)) if roots.merged(each)]
        for folder in filter(None, (own_folder, *packages)):
            yield from (f"{folder}/{name}" for name in _QUOTED_NAME.findall(code))
        for top in dict.fromkeys(_QUOTED_NAME.findall(code)):  # Or it names a whole prefix.
            sites = (site for path in roots.merged(top) for site in sites_of(Path(path)))
            yield from (roots.relative(str(site)) for site in sites)
