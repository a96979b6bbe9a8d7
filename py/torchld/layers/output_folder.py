"""Looks after the folder that `torchld layers` writes to, in which the user may have files too.

A file there is replaced or deleted only if an earlier run is known to have written it.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchld.errors import InputError
from torchld.formats import layer_mark
from torchld.layers import dockerfile, plan

_SCRATCH_PREFIX = ".torchld-"
_SCRATCH_NAME = re.compile(re.escape(_SCRATCH_PREFIX) + r"[a-z0-9_]{8}")
_COMPILED_NAME = re.compile(r"[\d.]+")  # `bytecode` and `relocation` number their files.
_DOCKERFILES = ("Dockerfile", "torchld.Dockerfile")  # The second, if the first is the user's.


@contextlib.contextmanager
def writing(folder: Path, files: Sequence[Path]) -> Iterator[None]:
    """Make the folder ready for these layers. Once they are written, delete the outdated ones."""
    for file in files:
        if os.path.lexists(file) and not _is_our_layer(file):
            raise InputError(
                f"{file}: this release of torchld did not write it, so it stays. Name another"
                " --output. Or, if an older release wrote the layers there, delete them all"
            )
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        for leftover in filter(_is_our_scratch_folder, list(folder.iterdir())):
            shutil.rmtree(leftover)  # No other run has the lock, so its run was killed.
        yield
        for outdated in filter(_is_our_layer, set(folder.iterdir()).difference(files)):
            outdated.unlink()


def write_dockerfile(folder: Path, text: str) -> Path | None:
    """Write the Dockerfile under a name that the user has not taken, and return its path."""
    files = [folder / name for name in _DOCKERFILES]
    free = [each for each in files if not os.path.lexists(each) or _is_our_dockerfile(each)]
    if not free:
        return None
    with scratch_folder(folder) as scratch:
        (draft := Path(scratch, _DOCKERFILES[0])).write_bytes(text.encode())
        draft.replace(free[0])
    for outdated in free[1:]:
        outdated.unlink(missing_ok=True)
    return free[0]


def scratch_folder(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder in which to write a layer, before it is renamed into `folder`."""
    return tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The system frees the lock if this process is killed."""
    assert sys.platform != "win32"
    import fcntl  # Windows has no such module, and must get as far as its own error message.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(
                f"{folder}: another `torchld layers` is writing there. Wait for it to end, or name"
                " another --output"
            ) from error
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        os.close(descriptor)


def _is_our_layer(file: Path) -> bool:
    """Whether the file has both a layer's name and its mark. A renamed copy is the user's."""
    is_plain = file.is_file() and not file.is_symlink()
    return is_plain and plan.is_file_name(file.name) and layer_mark.is_on(file)


def _is_our_dockerfile(file: Path) -> bool:
    return file.is_file() and not file.is_symlink() and dockerfile.is_unedited(file.read_bytes())


def _is_our_scratch_folder(path: Path) -> bool:
    if not _SCRATCH_NAME.fullmatch(path.name) or path.is_symlink() or not path.is_dir():
        return False
    names = set(os.listdir(path)).difference(_DOCKERFILES)
    return all(plan.is_file_name(name) or _COMPILED_NAME.fullmatch(name) for name in names)
