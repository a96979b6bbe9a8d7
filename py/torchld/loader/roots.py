"""The import roots, seen as the single `site-packages` that their wheels were built for."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from torchld import disk

_METADATA = (".dist-info", ".egg-info")
_COMMONEST_FILES = (".py", ".pyi", ".h")


def is_dll_name(name: str) -> bool:
    return name[-4:].lower() in (".dll", ".pyd")


def is_library_name(name: str) -> bool:
    return name.endswith(".so") or name.partition(".so.")[2][:1].isdigit() or is_dll_name(name)


def is_extension_name(name: str) -> bool:
    """Whether the name alone shows an extension module. On Linux one need not have an ABI tag."""
    if name.endswith(".so"):
        return ".cpython-" in name or ".abi3" in name
    return name[-4:].lower() == ".pyd"


def folded(name: str) -> str:
    """A library's name as its loader compares it."""
    return name.lower() if is_dll_name(name) else name


def has_modules(names: Iterable[str]) -> bool:
    """Whether a folder with these files has code of its own. A wheel of libraries has none."""
    return any(is_extension_name(n) or (n.endswith(".py") and n[0] != "_") for n in names)


def has_distributions(folder: str) -> bool:
    return any(name.endswith(_METADATA) for name in disk.listdir(folder))


class Place(NamedTuple):
    root: str
    relative: str  # With forward slashes on every system.

    @property
    def path(self) -> str:
        return os.path.join(self.root, self.relative.replace("/", os.sep))

    @property
    def package(self) -> str:
        """The top-level folder. Several roots may hold parts of it, as they do of `nvidia`."""
        return self.relative.partition("/")[0]

    @property
    def package_folder(self) -> str:
        return os.path.join(self.root, self.package)


class Roots:
    def __init__(self, folders: Iterable[str]) -> None:
        self.folders = tuple(dict.fromkeys(os.path.abspath(folder) for folder in folders))
        self.unreadable: dict[str, str] = {}  # The folders that a walk could not list, and why.
        self._is_root = frozenset(self.folders)
        self._walked: dict[str, list[str]] = {}
        self._places: dict[str, Place | None] = {}

    def locate(self, path: str) -> Place | None:
        """Where a file is in the roots, even if it is named by the target of their symlink."""
        if path not in self._places:
            self._places[path] = self.enclosing(path) or self._behind_symlink(path)
        return self._places[path]

    def relative(self, path: str) -> str:
        place = self.locate(path)
        return place.relative if place else path

    def enclosing(self, path: str) -> Place | None:
        folder = path = os.path.normpath(path)
        while folder not in self._is_root:
            folder, name = os.path.split(folder)
            if not name:
                return None
        return Place(folder, path[len(folder) :].replace(os.sep, "/").lstrip("/"))

    def holds(self, path: str) -> bool:
        """Whether a file is locked: in a root, or among the data files of a root's wheels."""
        return bool(self.locate(path)) or os.path.dirname(path) in self.data_folders

    def merged(self, relative: str) -> list[str]:
        """The paths that would be one, `relative`, if the roots were merged."""
        roots = self._by_package.get(relative.partition("/")[0], ()) if relative else self.folders
        return [Place(root, relative).path for root in roots]

    def native_files(self, folder: str) -> list[str]:
        """The files below a folder that, by their names, may be libraries or programs."""
        if folder not in self._walked:
            self._walked[folder] = sorted(self._walk(folder))
        return self._walked[folder]

    @cached_property
    def libraries(self) -> dict[str, list[str]]:
        """Every library by `folded` name. This walks all the roots, so it is the last resort."""
        return self._index(path for root in self.folders for path in self.native_files(root))

    @cached_property
    def bare_libraries(self) -> dict[str, list[str]]:
        """The same for those in wheels of libraries. It stops at each package that has code."""
        walks = (sorted(self._walk(root, skip_code=True)) for root in self.folders)
        return self._index(path for paths in walks for path in paths)

    def _index(self, paths: Iterable[str]) -> dict[str, list[str]]:
        data = (os.path.join(each, n) for each in self.data_folders for n in disk.listdir(each))
        index: dict[str, list[str]] = {}
        for path in (*paths, *data):
            if is_library_name(name := os.path.basename(path)):
                index.setdefault(folded(name), []).append(path)
        return index

    @cached_property
    def data_folders(self) -> tuple[str, ...]:
        """The folders outside the roots where wheels such as MKL, and conda, put libraries."""
        folders = []
        for base in dict.fromkeys(filter(None, map(data_base, self.folders))):
            if disk.isdir(windows := os.path.join(base, "Library", "bin")):
                is_conda = disk.isdir(os.path.join(base, "conda-meta"))
                folders += [base, windows] if is_conda else [windows]
            else:
                folders.append(os.path.join(base, "lib"))
        return tuple(filter(disk.isdir, folders))

    @cached_property
    def _by_package(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for root in self.folders:
            for name in disk.listdir(root):
                index.setdefault(name, []).append(root)
        return index

    def _behind_symlink(self, path: str) -> Place | None:
        parts = os.path.normpath(path).split(os.sep)
        for start in range(1, len(parts)):
            for candidate in self.merged("/".join(parts[start:])):
                if disk.exists(candidate) and disk.same_file(candidate, path):
                    return self.enclosing(candidate)
        return None

    def _walk(self, top: str, *, skip_code: bool = False) -> Iterator[str]:
        pending, followed, is_own_code = [top], set(), False
        while pending:
            folder = pending.pop()
            try:
                entries = list(os.scandir(disk.noted(folder)))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    self.unreadable[folder] = str(error.strerror)
                continue
            if folder == top:
                is_own_code = top in self._is_root and not _has_wheels(entries)
            elif is_own_code and _has_wheels(entries):
                continue  # Installed below a source tree, but not on the import path.
            elif skip_code and has_modules(entry.name for entry in entries):
                continue
            for entry in entries:
                name = entry.name
                if name.endswith(_COMMONEST_FILES):
                    continue
                if not _is_folder(entry):
                    if "." not in name or is_library_name(name):
                        yield entry.path
                    continue
                if not _is_searched(name) or entry.path in self._is_root:
                    continue
                if entry.is_symlink():
                    target = os.path.join(disk.realpath(entry.path), "")
                    if target in followed or (disk.realpath(folder) + os.sep).startswith(target):
                        continue
                    followed.add(target)
                pending.append(entry.path)


def is_prefix(folder: str) -> bool:
    """Whether it is a venv or a conda environment."""
    return any(disk.exists(os.path.join(folder, m)) for m in ("pyvenv.cfg", "conda-meta"))


def data_base(root: str) -> str | None:
    """The folder that takes the data files of a root's wheels."""
    parent, name = os.path.split(root)
    if name.endswith(".whl"):  # As PEX installs it.
        return os.path.join(root, ".prefix")
    if name != "site-packages":
        return None
    above = os.path.dirname(parent)
    if os.path.basename(parent) == "Lib":
        return above
    prefix = os.path.dirname(above)
    return prefix if is_prefix(prefix) else os.path.join(parent, "data")


def _has_wheels(entries: Iterable[os.DirEntry[str]]) -> bool:
    return any(entry.name.endswith(".dist-info") for entry in entries)


def _is_searched(folder_name: str) -> bool:
    if folder_name.startswith("."):
        return folder_name == ".libs"
    return folder_name not in ("__pycache__", "include") and not folder_name.endswith(_METADATA)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    if not entry.is_symlink():
        return entry.is_dir()
    # Bazel makes each file a symlink. Following them all would cost a system call apiece.
    return ("." not in entry.name or entry.name.endswith(".libs")) and disk.isdir(entry.path)


def importable(sys_path: Iterable[str], standard_library: str) -> list[str]:
    """The entries of a `sys.path` that can hold wheels."""
    own = [os.path.normcase(standard_library)]
    if os.path.basename(own[0]) == "lib":  # On Windows the interpreter's folder is listed too.
        own.append(os.path.dirname(own[0]))
    return [
        entry
        for entry in sys_path
        if os.path.isabs(entry)
        and disk.isdir(entry)
        and os.path.normcase(entry) not in own
        and os.path.basename(entry) not in ("lib-dynload", "DLLs")
    ]


def of_this_process() -> Roots:
    """The roots on `sys.path`, less the working or script folder that Python adds by itself."""
    implicit = {disk.realpath(os.curdir)}
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        implicit.add(os.path.dirname(disk.realpath(script)))
    implicit.difference_update(os.environ.get("PYTHONPATH", "").split(os.pathsep))
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    return Roots(
        entry
        for entry in importable(entries, os.path.dirname(os.__file__))
        if entry not in implicit or ".runfiles" in entry or has_distributions(entry)
    )
