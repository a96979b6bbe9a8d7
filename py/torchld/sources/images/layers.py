"""Applies layers to a tree, and keeps of each file only what a check reads."""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from torchld.formats import thinning
from torchld.runtime.formats.names import is_library_name, is_so_name
from torchld.runtime.model.dist_info import MAX_TEXT_BYTES
from torchld.sources import kept
from torchld.sources.images import limits, streams
from torchld.sources.images.tree import Node, Tree

_OF_THE_SYSTEM = re.compile(r"ld\.so\.(cache|conf)$|ld\.so\.conf\.d/|os-release$")
_OF_A_PROGRAM = re.compile(r"(-packages|runfiles)/")
_BOOTSTRAP, _BOOTSTRAP_BYTES = re.compile(rb"python_imports|STAGE2_BOOTSTRAP"), 4 << 20
_RUNNABLE_ZIP = re.compile(rb"#![^\0]*\nPK\x03\x04")
_MOUNTED = ("proc", "sys", "dev")
_ELF = b"\x7fELF"


class Unpacker:
    """The members of an image stay below its root. Those of another archive must do so."""

    def __init__(
        self,
        contents: Path,
        *,
        with_python: bool,
        is_image: bool = True,
        whole: Callable[[str], bool] = lambda path: False,
    ) -> None:
        """`whole` chooses files that are kept as they are, whatever their kind."""
        self.tree = Tree()
        self._contents, self._with_python = contents, with_python
        self._is_image, self._is_whole = is_image, whole
        self._members = self._unpacked = self._kept = self._holes = 0

    def add_tar(self, pieces: Iterator[bytes]) -> None:
        self.tree.layer += 1
        with contextlib.closing(streams.members(pieces)) as members:
            for archive, member in members:
                self._count(member.name, member.size, member.linkname)
                path, node = self._names(member.name), None
                if member.isdir():
                    node = Node()
                elif member.issym() and member.linkname:
                    node = Node(link=member.linkname)
                elif member.islnk():
                    node = self.tree.copy_of(self._names(member.linkname))
                elif member.isreg():
                    self._count_holes(member)
                    node = self._file(path, member.size, lambda: archive.extractfile(member))  # noqa: B023
                if path:
                    self.tree.put(path, node)

    def add_zip(self, archive: zipfile.ZipFile) -> None:
        for member in archive.infolist():
            self._count(member.filename, member.file_size)
            path, node = self._names(member.filename), None
            if member.is_dir():
                node = Node()
            elif stat.S_ISLNK(member.external_attr >> 16):
                link = archive.open(member).read(limits.PATH_BYTES)
                node = Node(link=os.fsdecode(link)) if link else None
            else:
                node = self._file(path, member.file_size, partial(archive.open, member))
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

    def write(self, root: Path) -> None:
        """A program's broken links to libraries and wheels stay, so that a check can name them."""
        broken: set[str] = set()
        for path, link in self.tree.broken_links() if self._with_python else ():
            is_programs, name = _OF_A_PROGRAM.search(path), posixpath.basename(path)
            if is_library_name(name) or name.endswith(".dist-info"):
                broken.update([path] if is_programs or not self._is_image else ())
            elif not self._is_image and (
                path.endswith(".dist-info/METADATA") or (is_programs and name.endswith(".py"))
            ):
                end = posixpath.normpath(posixpath.join(posixpath.dirname(path), link))
                if end.startswith(("/", "../")):
                    raise ValueError(
                        f"its member {path} is a link to {link}, which is outside it. Pack the"
                        " files themselves, as `tar --dereference` does"
                    )
        self.tree.write(root, broken)

    def _names(self, path: str) -> list[str]:
        """As in a container, `..` at the top leads nowhere."""
        if not self._is_image:
            climbs = posixpath.normpath(path.lstrip("/")).partition("/")[0] == ".."
            if climbs or (os.name == "nt" and re.search(r"[\\:]", path)):
                raise ValueError(f"its member {path!r} lies outside it")
        return [name for name in posixpath.normpath(f"/{path}").split("/") if name]

    def _count(self, name: str, size: int, link: str = "") -> None:
        self._members, self._unpacked = self._members + 1, self._unpacked + max(size, 0)
        if self._members > limits.MEMBERS:
            raise ValueError(f"it has over {limits.MEMBERS} members")
        if max(len(name), len(link)) > limits.PATH_BYTES:
            raise ValueError(f"a member's path is over {limits.PATH_BYTES} bytes long")
        if self._unpacked > limits.UNPACKED_BYTES:
            raise ValueError(f"with {name}, it is over {limits.UNPACKED_BYTES >> 30} GiB")

    def _count_holes(self, member: tarfile.TarInfo) -> None:
        """A sparse member takes no room in its tar, but is read at its full size."""
        stored = sum(size for _, size in member.sparse or ())  # type: ignore[misc, has-type]
        self._holes += member.size - stored if member.issparse() else 0
        if self._holes > max(
            limits.RATIO_APPLIES_FROM, limits.RATIO * (self._unpacked - self._holes)
        ):
            raise ValueError(
                f"its sparse member {member.name} would unpack to {member.size >> 20} MiB"
            )

    def _file(
        self, path: list[str], size: int, opener: Callable[[], IO[bytes] | None]
    ) -> Node | None:
        name = "/" + "/".join(path)
        is_text = _OF_THE_SYSTEM.search(name) or (self._with_python and kept.is_text(name))
        is_library = (is_so_name if self._is_image else is_library_name)(posixpath.basename(name))
        is_wanted = size <= MAX_TEXT_BYTES if is_text else is_library or _may_be_elf(name)
        if not ((is_whole := self._is_whole(name)) or is_wanted):
            return None
        content = self._contents / str(self._members)
        source = opener()
        assert isinstance(source, (io.BufferedReader, zipfile.ZipExtFile))
        with source:
            start = source.peek(len(_ELF))
            if is_text or is_whole:
                with content.open("wb") as target:
                    shutil.copyfileobj(source, target)
                self._kept += 0 if is_whole else size
            elif is_library or start.startswith(_ELF):
                self._kept += thinning.copy(source, size, content, name)
            elif self._with_python and start.startswith(b"#!"):
                script = source.read(_BOOTSTRAP_BYTES)
                is_zip = not self._is_image and _RUNNABLE_ZIP.match(script)
                if not (is_zip or (size <= _BOOTSTRAP_BYTES and _BOOTSTRAP.search(script))):
                    return None
                with content.open("wb") as target:
                    self._kept += target.write(script)
                    shutil.copyfileobj(source, target)
            else:
                return None
        if self._kept > limits.KEPT_BYTES:
            raise ValueError(f"its libraries' headers take over {limits.KEPT_BYTES >> 30} GiB")
        return Node(content=str(content))


def _may_be_elf(name: str) -> bool:
    """Any other file may be a program, or what a library's link leads to."""
    return not name.endswith((".py", ".pyc", ".pyi", ".h", ".hpp", ".gz", ".mo", ".json", ".o"))
