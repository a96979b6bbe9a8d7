"""Tells which PATHs name a tar or a zip of a program, or something inside one."""

from __future__ import annotations

import os
import re
from pathlib import Path

from torchld.runtime.formats.names import is_library_name

_TAR = re.compile(r"(?i)\.(tar(\.\w+)?|tgz|tbz2?|txz|tzst)$")
_ZIP = (".zip", ".pyz", ".pyzw")


def is_tar(name: str) -> bool:
    return _TAR.search(name) is not None


def is_archive_name(name: str) -> bool:
    return is_tar(name) or name.lower().endswith(_ZIP)


def is_archive(path: Path) -> bool:
    """A zip that runs by itself may have any name."""
    if not os.path.isfile(path) or path.suffix.lower() == ".whl" or is_library_name(path.name):
        return False
    return is_archive_name(path.name) or is_runnable_zip(path)


def is_runnable_zip(path: Path) -> bool:
    import zipfile  # Here, to keep it out of every `torchld run`.

    if path.suffix.lower().startswith(".pyz"):
        return True
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(2) == b"#!" and zipfile.is_zipfile(file)


def holding(path: Path) -> Path | None:
    """The archive that a path names, or that it leads into, as `app.tar/bin/train` does."""
    existing = next((each for each in (path, *path.parents) if os.path.exists(each)), path)
    return existing if is_archive(existing) else None
