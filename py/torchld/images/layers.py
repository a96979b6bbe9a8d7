"""Applies layers to a tree, and keeps of each file only what a check reads."""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from torchld.binaries import thinning
from torchld.binaries.names import is_so_name
from torchld.images import limits, streams
from torchld.images.tree import Node, Tree
from torchld.loader.dist_info import MAX_TEXT_BYTES

_OF_THE_SYSTEM = re.compile(r"ld\.so\.(cache|conf)$|ld\.so\.conf\.d/|os-release$")
# An editable project's finder is left out, since it names paths that would lead out of the image.
_OF_PYTHON = re.compile(
    r"/(?!__editable___)[^/]*\.pyx?$|\.pth$|\.(dist|egg)-info/[A-Z-]+$|/pyvenv\.cfg$"
    r"|/conda-meta/[^/]*\.json$|/crt/host_config\.h$"
)
_MOUNTED = ("proc", "sys", "dev")
_ELF = b"\x7fELF"


class Unpacker:
    def __init__(self, contents: Path, *, with_python: bool) -> None:
        self.tree = Tree()
        self._contents, self._with_python = contents, with_python
        self._members = self._unpacked = self._kept = 0

    def add_tar(self, pieces: Iterator[bytes]) -> None:
        self.tree.layer += 1
        with contextlib.closing(streams.members(pieces)) as members:
            for archive, member in members:
                self._count(member.name, member.size, member.linkname)
                path, node = _names(member.name), None
                if member.isdir():
                    node = Node()
                elif member.issym() and member.linkname:
                    node = Node(link=member.linkname)
                elif member.islnk():
                    node = self.tree.copy_of(_names(member.linkname))
                elif member.isreg():
                    node = self._file(path, member.size, lambda: archive.extractfile(member))  # noqa: B023
                if path:
                    self.tree.put(path, node)

    def add_folder(self, top: Path) -> None:
        pending: list[list[str]] = [[]]
        for above in pending:
            # A root file system has files that only root may read. None of them is a library.
            with contextlib.suppress(PermissionError):
                for entry in list(os.scandir(top.joinpath(*above))):
                    self._count(entry.name, 0)
                    path = [*above, entry.name]
                    if entry.is_symlink():
                        self.tree.put(path, Node(link=os.readlink(entry)))
                    elif entry.is_dir() and (above or entry.name not in _MOUNTED):
                        self.tree.put(path, Node())
                        pending.append(path)
                    elif entry.is_file() and os.access(entry, os.R_OK):
                        size = entry.stat().st_size
                        self.tree.put(path, self._file(path, size, lambda: open(entry, "rb")))  # noqa: B023, SIM115

    def _count(self, name: str, size: int, link: str = "") -> None:
        self._members, self._unpacked = self._members + 1, self._unpacked + max(size, 0)
        if self._members > limits.MEMBERS:
            raise ValueError(f"it has over {limits.MEMBERS} members")
        if max(len(name), len(link)) > limits.PATH_BYTES:
            raise ValueError(f"a member's path is over {limits.PATH_BYTES} bytes long")
        if self._unpacked > limits.UNPACKED_BYTES:
            raise ValueError(f"with {name}, it is over {limits.UNPACKED_BYTES >> 30} GiB")

    def _file(
        self, path: list[str], size: int, opener: Callable[[], IO[bytes] | None]
    ) -> Node | None:
        name = "/" + "/".join(path)
        is_text = _OF_THE_SYSTEM.search(name) or (self._with_python and _OF_PYTHON.search(name))
        is_library = bool(path) and is_so_name(path[-1])
        if (is_text and size > MAX_TEXT_BYTES) or not (is_text or is_library or _may_be_elf(name)):
            return None
        content = self._contents / str(self._members)
        source = opener()
        assert isinstance(source, io.BufferedReader)
        with source:
            if is_text:
                with content.open("wb") as target:
                    shutil.copyfileobj(source, target)
                self._kept += size
            elif is_library or source.peek(len(_ELF)).startswith(_ELF):
                self._kept += thinning.copy(source, size, content, name)
            else:
                return None
        if self._kept > limits.KEPT_BYTES:
            raise ValueError(f"its libraries' headers take over {limits.KEPT_BYTES >> 30} GiB")
        return Node(content=str(content))


def _may_be_elf(name: str) -> bool:
    """Any other file may be a program, or what a library's link leads to."""
    return not name.endswith((".py", ".pyc", ".pyi", ".h", ".hpp", ".gz", ".mo", ".json", ".o"))


def _names(path: str) -> list[str]:
    """As in a container, `..` at the top leads nowhere."""
    return [name for name in posixpath.normpath(f"/{path}").split("/") if name]
