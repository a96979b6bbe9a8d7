"""The launcher: all that has an effect on the user's process.

    entry -> start() -> hook -> serve -> linker

`hook`, `children`, `cuda_home`, `restart` and `switches` load at every start and must stay cheap to
import. The rest loads when the first native file outside the standard library does.
"""

from __future__ import annotations

import _imp
import os
import sys
from _frozen_importlib_external import FileFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_rename = vars(_imp)["_fix_co_filename"]
_FOLDERS = ("", "binaries", "launcher", "loader", "loader/glibc", "loader/windows", "toolkit")


class _FilelessLoader(SourceFileLoader):
    """Names no file in our code objects, so that coverage tools pass over them as frozen code."""

    def get_code(self, fullname: str) -> Any:
        code = super().get_code(fullname)
        _rename(code, f"<{fullname}>")
        return code


def hide_frames() -> None:
    """Have our modules that are imported from now on loaded in that way."""
    _rename(_FilelessLoader.get_code.__code__, f"<{__name__}>")
    for name in _FOLDERS:
        folder = os.path.join(os.path.dirname(__path__[0]), *filter(None, name.split("/")))
        sys.path_importer_cache[folder] = FileFinder(folder, (_FilelessLoader, [".py"]))


def start(check_command: str | None = None, more_roots: Sequence[str] = ()) -> bool:
    """Start serving this process and its children. False if the launcher is switched off.

    `check_command` is what a failed load will tell the user to run. `more_roots` are about to join
    the import path.
    """
    hide_frames()
    from torchld.launcher import cuda_home, hook

    if is_active := hook.install(check_command):
        cuda_home.offer([*sys.path, *more_roots])
    return is_active
