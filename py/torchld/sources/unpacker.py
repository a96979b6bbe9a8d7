"""Writes the members of wheels, archives and images, and keeps of each only what a check reads."""

from __future__ import annotations

import io
import posixpath
import re
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from torchld.formats import scripts, thinning
from torchld.runtime import disk
from torchld.runtime.formats.names import is_library_name, is_so_name
from torchld.sources import limits

# An editable project's finder is left out, since it names paths on the machine that it was made on.
_OF_PYTHON = re.compile(
    r"/(?!__editable___)[^/]*\.pyx?$|\.(pth|start)$|\.(dist|egg)-info/[A-Z-]+$|/pyvenv\.cfg$"
    r"|/conda-meta/[^/]*\.json$|/include/(crt/host_config\.h|nv/target)$"
    r"|/(PEX-INFO|\.layout\.json|_repo_mapping)$"
)
_OF_THE_SYSTEM = re.compile(
    r"ld\.so\.(cache|conf)$|ld\.so\.conf\.d/|os-release$|^/etc/(passwd|group)$"
    r"|/python3[\d.t]+/(os|ctypes/__init__)\.py$"
)
_ACCOUNTS = ("/etc/passwd", "/etc/group")
_PASSWORD = re.compile(rb"(?m)^([^:\n]*):[^:\n]*")
_BOOTSTRAP, _BOOTSTRAP_BYTES = re.compile(rb"python_imports|STAGE2_BOOTSTRAP"), 4 << 20
_RUNNABLE_ZIP = re.compile(rb"#![^\0]*\nPK\x03\x04")
# Any other file may be a program, or what a library's link leads to.
_NEVER_ELF = (".py", ".pyc", ".pyi", ".h", ".hpp", ".gz", ".mo", ".json", ".o")
_ELF = b"\x7fELF"


class Unpacker:
    """Its methods raise ValueError once the input is beyond the limits."""

    def __init__(
        self, whole: Callable[[str], bool], *, is_image: bool = False, with_python: bool = True
    ) -> None:
        """`whole` chooses files that are kept as they are, whatever their kind."""
        self._is_whole, self.is_image, self.with_python = whole, is_image, with_python
        self.members = self._unpacked = self._kept = self._holes = 0

    def count(self, name: str, size: int, link: str = "", holes: int = 0) -> None:
        """For each member. The `holes` of a sparse one take no room in its tar, but are read."""
        self.members, self._unpacked = self.members + 1, self._unpacked + max(size, 0)
        self._holes += holes
        if self.members > limits.MEMBERS:
            raise ValueError(f"it has over {limits.MEMBERS} members")
        if max(len(name), len(link)) > limits.PATH_BYTES:
            raise ValueError(f"a member's path is over {limits.PATH_BYTES} bytes long")
        if self._unpacked > limits.UNPACKED_BYTES:
            raise ValueError(f"with {name}, it is over {limits.UNPACKED_BYTES >> 30} GiB")
        stored = self._unpacked - self._holes
        if self._holes > max(limits.RATIO_APPLIES_FROM, limits.RATIO * stored):
            raise ValueError(f"its sparse member {name} would unpack to {size >> 20} MiB")

    def is_text(self, name: str) -> bool:
        """Whether a check reads such a file, which only its name shows."""
        return bool(_OF_THE_SYSTEM.search(name) or (self.with_python and _OF_PYTHON.search(name)))

    def write(self, name: str, size: int, opener: Callable[[], IO[bytes] | None], to: Path) -> bool:
        """Whether anything was kept. `name` has forward slashes, and starts with one."""
        is_text = self.is_text(name)
        is_library = (is_so_name if self.is_image else is_library_name)(posixpath.basename(name))
        if is_text and size > disk.MAX_TEXT_BYTES and ".dist-info/" in name:
            raise ValueError(f"{name[1:]} is over {disk.MAX_TEXT_BYTES >> 20} MiB")
        is_wanted = size <= disk.MAX_TEXT_BYTES if is_text else not name.endswith(_NEVER_ELF)
        if not ((is_whole := self._is_whole(name)) or is_wanted):
            return False
        source = opener()
        assert isinstance(source, (io.BufferedReader, zipfile.ZipExtFile))
        with source:
            start = source.peek(len(_ELF))
            if name in _ACCOUNTS:
                _copy(_PASSWORD.sub(rb"\1:x", source.read(disk.MAX_TEXT_BYTES)), io.BytesIO(), to)
            elif is_text or is_whole:
                _copy(b"", source, to)
                self._kept += 0 if is_whole else size
            elif is_library or start.startswith(_ELF):
                to.parent.mkdir(parents=True, exist_ok=True)
                can_seek = isinstance(source, io.BufferedReader) and source.seekable()
                self._kept += thinning.copy(source, size, to, name, can_seek=can_seek)
            elif start.startswith(b"#!"):
                most = _BOOTSTRAP_BYTES if self.with_python else scripts.FIRST_LINE_BYTES
                script = source.read(most)
                is_zip = not self.is_image and _RUNNABLE_ZIP.match(script)
                is_pythons = self.with_python and scripts.is_python(script)
                is_read = size <= _BOOTSTRAP_BYTES and (is_pythons or _BOOTSTRAP.search(script))
                if is_zip or is_read:
                    _copy(script, source, to)
                else:
                    script = script[: scripts.FIRST_LINE_BYTES].partition(b"\n")[0]
                    _copy(script, io.BytesIO(), to)
                self._kept += len(script)
            else:
                return False
        if self._kept > limits.KEPT_BYTES:
            raise ValueError(f"its libraries' headers take over {limits.KEPT_BYTES >> 30} GiB")
        return True


def _copy(start: bytes, rest: IO[bytes], to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    with to.open("wb") as target:
        target.write(start)
        shutil.copyfileobj(rest, target, 1 << 20)
