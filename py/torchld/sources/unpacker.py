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

# The sources and metadata that a check reads. An editable project's finder is left out, because it
# names paths on the machine where it was made.
_PYTHON_TEXT_FILES = re.compile(
    r"/(?!__editable___)[^/]*\.pyx?$|\.(pth|start)$|\.(dist|egg)-info/[A-Z-]+$|/pyvenv\.cfg$"
    r"|/conda-meta/[^/]*\.json$|/include/(crt/host_config\.h|nv/target)$"
    r"|/(PEX-INFO|\.layout\.json|_repo_mapping)$"
)
_SYSTEM_TEXT_FILES = re.compile(
    r"ld\.so\.(cache|conf)$|ld\.so\.conf\.d/|os-release$|^/etc/(passwd|group)$"
    r"|/python3[\d.t]+/(os|ctypes/__init__)\.py$"
)
_ACCOUNT_FILES = ("/etc/passwd", "/etc/group")
_PASSWORD = re.compile(rb"(?m)^([^:\n]*):[^:\n]*")
_BAZEL_BOOTSTRAP = re.compile(rb"python_imports|STAGE2_BOOTSTRAP")
_MAX_SCRIPT_BYTES = 4 << 20
_RUNNABLE_ZIP = re.compile(rb"#![^\0]*\nPK\x03\x04")
# Files with these suffixes are never binaries, so they need not be opened. A file with any other
# suffix may be a program, or the target of a library's link.
_NEVER_ELF = (".py", ".pyc", ".pyi", ".h", ".hpp", ".gz", ".mo", ".json", ".o")
_ELF_MAGIC = b"\x7fELF"


class Unpacker:
    """Decides how much of each member to keep, and writes that much.

    Its methods raise `ValueError` once the input is beyond the limits in `limits.py`.
    """

    def __init__(
        self, keeps_file: Callable[[str], bool], *, is_image: bool = False, with_python: bool = True
    ) -> None:
        """`keeps_file` is given a member's name, and says whether to keep every byte of it.

        Without `with_python`, Python sources and the metadata of packages are not kept.
        """
        self._keeps_file = keeps_file
        self.is_image = is_image
        self.with_python = with_python
        self.member_count = 0  # How many members have been counted.
        self._unpacked_bytes = 0
        self._kept_bytes = 0
        self._hole_bytes = 0

    def count(self, name: str, size: int, link: str = "", holes: int = 0) -> None:
        """Count a member against the limits. Call this for every member, whether kept or not.

        The `holes` of a sparse member take no room in its tar, but are read all the same.
        """
        self.member_count += 1
        self._unpacked_bytes += max(size, 0)
        self._hole_bytes += holes
        if self.member_count > limits.MEMBERS:
            raise ValueError(f"it has over {limits.MEMBERS} members")
        if max(len(name), len(link)) > limits.PATH_BYTES:
            raise ValueError(f"a member's path is over {limits.PATH_BYTES} bytes long")
        if self._unpacked_bytes > limits.UNPACKED_BYTES:
            raise ValueError(f"with {name}, it is over {limits.UNPACKED_BYTES >> 30} GiB")
        stored = self._unpacked_bytes - self._hole_bytes
        if self._hole_bytes > max(limits.RATIO_APPLIES_FROM, limits.RATIO * stored):
            raise ValueError(f"its sparse member {name} would unpack to {size >> 20} MiB")

    def is_needed_text(self, name: str) -> bool:
        """Return whether a name is that of a text file that a check reads."""
        return bool(
            _SYSTEM_TEXT_FILES.search(name)
            or (self.with_python and _PYTHON_TEXT_FILES.search(name))
        )

    def write(
        self, name: str, size: int, opener: Callable[[], IO[bytes] | None], destination: Path
    ) -> bool:
        """Write what a check needs of a member, and return whether anything was written.

        `name` has forward slashes, and starts with one. A text file that a check reads is kept
        whole, a binary becomes a sparse copy, and most scripts are cut to their first line. Any
        other file is dropped, unless `keeps_file` asks for it. `/etc/passwd` and `/etc/group`
        always lose their passwords.
        """
        is_text = self.is_needed_text(name)
        base_name = posixpath.basename(name)
        is_library = is_so_name(base_name) if self.is_image else is_library_name(base_name)
        if is_text and size > disk.MAX_TEXT_BYTES and ".dist-info/" in name:
            raise ValueError(f"{name[1:]} is over {disk.MAX_TEXT_BYTES >> 20} MiB")
        is_wanted = size <= disk.MAX_TEXT_BYTES if is_text else not name.endswith(_NEVER_ELF)
        is_whole = self._keeps_file(name)
        if not (is_whole or is_wanted):
            return False
        source = opener()
        assert isinstance(source, (io.BufferedReader, zipfile.ZipExtFile))
        with source:
            start = source.peek(len(_ELF_MAGIC))
            if name in _ACCOUNT_FILES:
                without_passwords = _PASSWORD.sub(rb"\1:x", source.read(disk.MAX_TEXT_BYTES))
                _write_file(destination, without_passwords)
            elif is_text or is_whole:
                _write_file(destination, b"", source)
                if not is_whole:
                    self._kept_bytes += size
            elif is_library or start.startswith(_ELF_MAGIC):
                destination.parent.mkdir(parents=True, exist_ok=True)
                can_seek = isinstance(source, io.BufferedReader) and source.seekable()
                self._kept_bytes += thinning.copy(
                    source, size, destination, name, can_seek=can_seek
                )
            elif start.startswith(b"#!"):
                self._write_script(source, size, destination)
            else:
                return False
        if self._kept_bytes > limits.KEPT_BYTES:
            raise ValueError(f"its libraries' headers take over {limits.KEPT_BYTES >> 30} GiB")
        return True

    def _write_script(self, source: IO[bytes], size: int, destination: Path) -> None:
        """Keep a runnable zip, a Python script or a Bazel bootstrap whole.

        Of any other script, keep only the `#!` line.
        """
        script = source.read(_MAX_SCRIPT_BYTES if self.with_python else scripts.FIRST_LINE_BYTES)
        is_zip = not self.is_image and _RUNNABLE_ZIP.match(script)
        is_python = self.with_python and scripts.is_python_script(script)
        is_needed = size <= _MAX_SCRIPT_BYTES and (is_python or _BAZEL_BOOTSTRAP.search(script))
        if is_zip or is_needed:
            _write_file(destination, script, source)
        else:
            script = script[: scripts.FIRST_LINE_BYTES].partition(b"\n")[0]
            _write_file(destination, script)
        self._kept_bytes += len(script)


def _write_file(path: Path, start: bytes, rest: IO[bytes] | None = None) -> None:
    """Write `start` to a new file, followed by all that is left to read in `rest`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as target:
        target.write(start)
        if rest is not None:
            shutil.copyfileobj(rest, target, 1 << 20)
