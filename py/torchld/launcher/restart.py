"""Starts the interpreter again with other folders on its search path, which glibc reads only once.

Under the default strategy these are the folders of what the wheels offer. They are taken out of
the environment as soon as the new interpreter is up, so no other program inherits them.
"""

from __future__ import annotations

import os
import sys

from torchld.launcher import children, switches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from types import FrameType

    from torchld.loader.roots import Roots

# The steps of a start, in order. Each knows more of the import path, and restarts at most once.
_STEPS = ("", "run", "site", "main", "env")
_STEP = "_TORCHLD_STEP"  # The one that has started this interpreter, and the venv that it has seen.
_FOLDERS = "_TORCHLD_FOLDERS"  # It stays set for children that get their import path only later.
_OF_WORKERS = (b".spawn import spawn_main; ", b".forkserver import main; ")

_done, _seen_venv = "", ""
offered_folders: list[str] = []  # Those that this process searches first.


def arrive() -> None:
    """Take over from the step before, if there was one."""
    global _done, _seen_venv
    step, _, venv = os.environ.pop(_STEP, "").partition(":")
    if step and step in _STEPS:
        _done, _seen_venv, value = step, venv, os.environ.get(_FOLDERS, "")
        if value and children.remove_from_library_path(value):
            offered_folders[:] = value.split(":")
        if step != "main" and not _adopts_parents_path():
            os.environ.pop(_FOLDERS, None)  # A child will find the same wheels by itself.


def apply(step: str, strategy: str = "preload", more_roots: Sequence[str] = ()) -> None:
    """If this starts the interpreter again, it returns in the new one."""
    arrive()
    step = "env" if strategy == "env" else step
    if (
        sys.platform != "linux"
        or not switches.enabled()
        or _STEPS.index(step) <= _STEPS.index(_done)
    ):
        return
    if step != "site":
        children.drop_parents_library_path()
    try:
        if variables := _for_strategy_env() if step == "env" else _for_offered(step, more_roots):
            _restart({**children.exported_library_path(), **variables, _STEP: step})
    except Exception as error:
        switches.tell(f"only preloading, since the search path could not be set: {error}")


def is_starting() -> bool:
    """Whether the program's own code has yet to run, so that a restart repeats none of it."""
    return not any(frame.f_globals.get("__name__") == "__main__" for frame in stack())


def starts_worker(code: bytes) -> bool:
    """Whether it is the command of a child of `multiprocessing`, or of a fork of that package."""
    return any(part in code for part in _OF_WORKERS)


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)  # It is a generator, so this is who iterates.
    while frame:
        yield frame
        frame = frame.f_back


def variables_for(roots: Roots, step: str, venv: str = "") -> dict[str, str]:
    """What a Python must be started with, if it is not to restart for these roots.

    `venv` is the `site-packages` among them, if they have that Python's own.
    """
    from torchld.launcher import offered

    folders = offered.folders(roots)
    return {**(_variables(folders) if folders else {_FOLDERS: ""}), _STEP: f"{step}:{venv}"}


def _for_strategy_env() -> dict[str, str]:
    from torchld.launcher import process

    if not (folders := process.library_folders(process.roots(), process.policy())):
        return {}
    children.prepend_library_path(folders)
    switches.log(f"starting again with LD_LIBRARY_PATH={os.environ['LD_LIBRARY_PATH']}")
    return {**children.exported_library_path(), _FOLDERS: ""}


def _for_offered(step: str, more_roots: Sequence[str]) -> dict[str, str]:
    wanted = list(offered_folders)
    if step == "site" and os.environ.get(_FOLDERS) and _adopts_parents_path():
        wanted = os.environ[_FOLDERS].split(":")
    elif more_roots or any(map(_has_wheels, _unseen_entries())):
        from torchld.launcher import offered, process

        wanted = [*offered.folders(process.roots(more_roots)), *wanted]
    if {*offered_folders, *children.exported_at_start()}.issuperset(wanted) or not _can_restart():
        if not offered_folders:
            os.environ.pop(_FOLDERS, None)  # They are a parent's.
        return {}
    switches.log(f"restarting, to search {len(set(wanted))} folders of the wheels")
    return _variables(list(dict.fromkeys(wanted)))


def _variables(folders: list[str]) -> dict[str, str]:
    value = ":".join(folders)
    whole = ":".join(filter(None, (value, os.environ.get("LD_LIBRARY_PATH"))))
    children.require_room("LD_LIBRARY_PATH", whole)
    return {_FOLDERS: value, "LD_LIBRARY_PATH": whole}


def _unseen_entries() -> list[str]:
    """`torchld run` has looked at PYTHONPATH and at the venv."""
    if _done != "run":
        return sys.path
    seen = {*os.environ.get("PYTHONPATH", "").split(":"), _seen_venv}
    return [entry for entry in sys.path if entry not in seen]


def _has_wheels(entry: str) -> bool:
    """A cheap first look, so that a program with no wheel imports nothing more."""
    if not entry or (entry.startswith(os.path.dirname(os.__file__)) and "-packages" not in entry):
        return False
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(entry))
    except (OSError, TypeError):
        return False


def _adopts_parents_path() -> bool:
    return any(map(starts_worker, _command_line()))


def _can_restart() -> bool:
    """Not in a program that only embeds Python, nor in a subinterpreter or a later thread."""
    import _signal  # type: ignore[import-not-found]

    try:
        _signal.set_wakeup_fd(_signal.set_wakeup_fd(-1))  # Only the main thread may do this.
        return os.path.samefile("/proc/self/exe", sys.executable)
    except (OSError, ValueError):
        return False


def _command_line() -> list[bytes]:
    with open("/proc/self/cmdline", "rb") as file:
        return file.read().split(b"\0")[:-1]


def _restart(variables: dict[str, str]) -> None:
    # The environment as it was at the start: a bootstrap may since have removed its own part.
    environment = {**children.starting_environment(), **variables}
    kept = {name: value for name, value in environment.items() if value or name not in variables}
    os.execve(sys.executable, _command_line(), kept)
