"""Applies a strategy in an interpreter that has already started."""

from __future__ import annotations

import os
import sys

from torchld.launcher import children, switches

_RESTARTED = "_TORCHLD_RESTARTED"


def apply(strategy: str) -> None:
    """Under `env` this starts the interpreter again, and returns in the new one."""
    if os.environ.pop(_RESTARTED, None) == str(os.getpid()):
        return
    children.drop_parents_library_path()
    if strategy == "env" and os.name != "nt":  # On Windows the two are the same.
        try:
            _restart_with_library_path()
        except Exception as error:
            switches.tell(f"preloading, since strategy env failed: {error}")


def _restart_with_library_path() -> None:
    from torchld.launcher import process

    if folders := process.library_folders(process.roots(), process.policy()):
        children.prepend_library_path(folders)
        switches.log(f"starting again with LD_LIBRARY_PATH={os.environ['LD_LIBRARY_PATH']}")
        with open("/proc/self/cmdline", "rb") as file:
            arguments = file.read().split(b"\0")[:-1]
        # The environment as it was at the start: a bootstrap may since have removed its own part.
        environment = {**children.starting_environment(), **children.exported_library_path()}
        os.execve(sys.executable, arguments, {**environment, _RESTARTED: str(os.getpid())})
