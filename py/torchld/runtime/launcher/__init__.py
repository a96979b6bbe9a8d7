"""The launcher: all the code that has an effect on the user's process.

One of the modules in `entry` calls `start`, which does two things:

- `restart` applies the plan of the process's start, by running the interpreter again with the right
  `LD_LIBRARY_PATH`.
- `hook` intercepts each later load of native code. It calls `serve`, which plans the load and
  applies the plan through `linker`.

A Python that has no wheels imports only the modules that `start` names, so those must stay cheap.
"""

from __future__ import annotations

import os
import sys
from _frozen_importlib_external import FileFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, Literal

    # When the launcher is started: as a Bazel program or a PEX starts ("program"), as any other
    # Python starts ("python"), or after the program's own code has begun to run ("running").
    StartKind = Literal["program", "python", "running"]

# The folders below `torchld/runtime` to which `hide_frames` applies.
_FOLDERS = (
    "",
    "formats",
    "launcher",
    "launcher/toolkit",
    "launcher/watch",
    "model",
    "model/glibc",
    "model/windows",
)


class _FilelessLoader(SourceFileLoader):
    """Loads a module with `<name>` as its file name, which coverage tools skip as frozen code."""

    def get_code(self, fullname: str) -> Any:
        code: Any = super().get_code(fullname)
        return _with_file_name(code, f"<{fullname}>")


def _with_file_name(code: CodeType, name: str) -> CodeType:
    """Return a code object with another file name, also in the functions nested in it."""
    constants = [
        _with_file_name(const, name) if type(const) is type(code) else const
        for const in code.co_consts
    ]
    return code.replace(co_filename=name, co_consts=tuple(constants))


def hide_frames() -> None:
    """Hide the launcher's code from coverage tools, for each module imported from now on."""
    for function in (_with_file_name, _FilelessLoader.get_code):
        function.__code__ = _with_file_name(function.__code__, f"<{__name__}>")
    for name in _FOLDERS:
        folder = os.path.join(os.path.dirname(__path__[0]), *filter(None, name.split("/")))
        sys.path_importer_cache[folder] = FileFinder(folder, (_FilelessLoader, [".py"]))


def start(kind: StartKind, strategy: str = "", check_command: str = "") -> bool:
    """Start the launcher for this process and its children. Return False if it is switched off.

    This may replace the process with a new run of the interpreter, in which the call is made again
    and returns. That never happens if `kind` is "running". An empty `strategy` keeps the one that
    this interpreter was started with. `check_command` is the command that a failed load will tell
    the user to run.
    """
    hide_frames()
    from torchld.runtime.launcher.lock import lock

    with lock:
        from torchld.runtime.launcher import environment, switches

        if not switches.enabled():
            return False
        # This comes first, since the archives also hold the rest of the launcher's bytecode.
        if environment.bytecode_listing():
            from torchld.runtime.launcher import bytecode

            bytecode.install(environment.bytecode_listing())
        from torchld.runtime.launcher import handover, hook, restart

        handover.receive()
        has_wheels = any(map(_has_wheels, sys.path))
        if kind != "running" and (has_wheels or strategy == "env" or handover.is_inherited()):
            restart.ensure_search_path(strategy, is_program=kind == "program")
        hook.install(check_command)
        if kind == "program":
            handover.pass_to_children()
        if has_wheels or os.name == "nt":
            # Import the rest of the launcher and export the toolkit now. Later, the process may
            # have changed its user, and lost the right to read our files.
            hook.call(RuntimeError, "prepare")
    return True


def _has_wheels(entry: object) -> bool:
    """Return whether an entry of `sys.path` is a folder with a wheel installed in it."""
    standard = os.path.dirname(os.__file__)
    if not isinstance(entry, str) or (entry.startswith(standard) and "-packages" not in entry):
        return False
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(entry))
    except (OSError, ValueError):
        return False


class ExitOnFault:
    """A context manager that ends the process if the launcher raises an exception as it starts.

    It is for code that `site` runs. `site` would only print the exception, and then run the program
    without the launcher.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, frames: object) -> None:
        if isinstance(error, Exception) and os.environ.get("TORCHLD_DISABLE") != "1":
            way_out = "Set TORCHLD_DISABLE=1 to run without it."
            os.write(2, f"torchld: the launcher could not start: {error!r}. {way_out}\n".encode())
            os._exit(1)
