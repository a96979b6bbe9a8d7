"""Recognises the PATHs that name a program's tar or zip, or something inside one."""

from __future__ import annotations

import os
import re
from itertools import chain
from pathlib import Path

from torchld.runtime.formats.names import is_library_name

_TAR_SUFFIX = re.compile(r"(?i)\.(tar(\.\w+)?|tgz|tbz2?|txz|tzst)$")
_ZIP_SUFFIXES = (".zip", ".pyz", ".pyzw")


def is_tar(name: str) -> bool:
    """Return whether a file name has the suffix of a tar, compressed or not."""
    return _TAR_SUFFIX.search(name) is not None


def is_archive_name(name: str) -> bool:
    """Return whether a file name has the suffix of a tar or a zip."""
    return is_tar(name) or name.lower().endswith(_ZIP_SUFFIXES)


def is_archive(path: Path) -> bool:
    """Return whether a file is a tar or a zip of a program. A runnable zip may have any name."""
    if not os.path.isfile(path) or path.suffix.lower() == ".whl" or is_library_name(path.name):
        return False
    return is_archive_name(path.name) or is_runnable_zip(path)


def is_runnable_zip(path: Path) -> bool:
    """Return whether a file is a zip that Python can run: a `.pyz`, or a zip after a `#!` line."""
    import zipfile  # Imported here, so that `torchld run` does not always pay for it.

    if path.suffix.lower().startswith(".pyz"):
        return True
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(2) == b"#!" and zipfile.is_zipfile(file)


def find_enclosing_archive(path: Path) -> Path | None:
    """Return the archive that a path names or leads into, as `app.tar/bin/train` does, if any."""
    if os.path.isdir(path):
        return None
    existing = next(filter(os.path.exists, chain([path], path.parents)), path)
    return existing if is_archive(existing) else None
