"""The folders that the launcher opens to every kind of load on Windows.

Imports and `ctypes` search added folders but not PATH. Native `LoadLibrary` and child programs do
the reverse. So each folder goes into both.
"""

from __future__ import annotations

import functools
import ntpath
import os
import sys
from collections.abc import Iterable, Iterator

from torchld.runtime import children, switches
from torchld.runtime.roots import Roots, has_modules, is_dll_name, is_searched, listdir

_DEEPEST = 5  # nvidia/cu13/bin/x86_64 is 4 deep.

_added: dict[str, object] = {}


@functools.lru_cache(maxsize=1)
def of_wheels(roots: Roots) -> list[str]:
    """The folders of wheels that hold only libraries. A package with code sees to its own."""
    below = [
        folder
        for root in roots.folders
        for name in listdir(root)
        if not name.endswith(".libs") and name != "torch"
        for folder in _with_dlls(root, name, _DEEPEST)
    ]
    return below + [folder for folder in roots.data_folders if _has_dlls(listdir(folder))]


def _with_dlls(parent: str, name: str, depth: int) -> Iterator[str]:
    if depth and is_searched(name) and not name.endswith((".py", ".pyi", ".h", ".lib", ".libs")):
        names = listdir(folder := os.path.join(parent, name))
        if not has_modules(names):
            yield from [folder] if _has_dlls(names) else []
            for each in names:
                yield from () if is_dll_name(each) else _with_dlls(folder, each, depth - 1)


def _has_dlls(names: Iterable[str]) -> bool:
    return any(map(is_dll_name, names))


def of_host(entries: Iterable[str]) -> list[str]:
    """Those of the user's folders, with `%VARIABLE%` filled in, that this machine has."""
    folders = (ntpath.expandvars(entry).replace("\\", os.sep) for entry in entries)
    return [os.path.normpath(each) for each in folders if os.path.isabs(each) and listdir(each)]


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
