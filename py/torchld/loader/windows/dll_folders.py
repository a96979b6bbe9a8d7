"""The folders that the launcher opens to every kind of load on Windows.

Imports and `ctypes` search added folders but not PATH. Native `LoadLibrary` and child programs do
the reverse. So each folder goes into both.
"""

from __future__ import annotations

import ntpath
import os
import sys
from collections.abc import Iterable

from torchld import disk
from torchld.launcher import children, switches
from torchld.loader import policy
from torchld.loader.roots import Roots

_added: dict[str, object] = {}


def of_wheels(roots: Roots) -> list[str]:
    """The folders of wheels that hold only libraries. A package with code sees to its own."""
    private = policy.default().private
    paths = (
        path
        for name, paths in roots.bare_libraries.items()
        for path in paths
        if name.endswith(".dll") and roots.relative(path) not in private
    )
    return list(dict.fromkeys(map(os.path.dirname, paths)))


def of_host(entries: Iterable[str]) -> list[str]:
    """Those of the user's folders, with `%VARIABLE%` filled in, that this machine has."""
    folders = (ntpath.expandvars(entry).replace("\\", os.sep) for entry in entries)
    return [
        os.path.normpath(each) for each in folders if os.path.isabs(each) and disk.listdir(each)
    ]


def is_allowed(path: str) -> bool:
    return os.path.normcase(os.path.dirname(path)) in map(os.path.normcase, _allowed())


def _allowed() -> list[str]:
    return of_host(os.environ.get(children.DLL_FOLDERS, "").split(";"))


def expose(roots: Roots) -> None:
    folders = [*of_wheels(roots), *_allowed()]
    add(folders)
    if switches.exporting():
        children.prepend_library_path([folder for folder in folders if ";" not in folder])


def add(folders: Iterable[str]) -> None:
    for folder in folders:
        if sys.platform == "win32" and folder not in _added:
            try:
                _added[folder] = os.add_dll_directory(folder)
                switches.log(f"added {folder}")
            except OSError as error:
                switches.log(f"could not add {folder}: {error}")
