"""The environment that child processes inherit. It holds as little as will do.

The user's own entries in a variable stay as they are: even an empty one has a meaning.
"""

from __future__ import annotations

import os

from torchld.runtime.launcher import log
from torchld.runtime.stdlib import cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence

LIBRARY_PATH = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry", "site")
_SITE_TAIL = os.path.join("launcher", "entry", "site")
# That folder again, for `torchld_pex.pth` to put back if something overwrites PYTHONPATH.
_HOOK = "_TORCHLD_HOOK"
# Our `sitecustomize` takes this out again, so only the first Python below `torchld run` has it.
_EXPECTED = "_TORCHLD_EXPECTED"
_SETTINGS = "_TORCHLD_SETTINGS"
# A file that lists the archives of a Bazel program's bytecode.
_BYTECODE = "_TORCHLD_BYTECODE"
# The folders that a launcher has put in other variables, so that a child with other wheels can
# tell them from the user's.
_EXPORTED = "_TORCHLD_EXPORTED"
# With a longer variable no program can be started.
_LONGEST_VARIABLE = 32767 if os.name == "nt" else 32 * os.sysconf("SC_PAGE_SIZE")

settings_text = os.environ.get(_SETTINGS, "")  # It holds even if the program clears the variable.


class Inexpressible(ValueError):
    """A variable cannot hold what it should."""


def set_settings(text: str) -> None:
    """For this process and its children, in place of a parent's."""
    global settings_text
    settings_text = text
    _set(_SETTINGS, [text])


def set_bytecode(listing: str) -> None:
    _set(_BYTECODE, [listing])


def bytecode() -> str:
    return os.environ.get(_BYTECODE, "")


def set_python_hook(enabled: bool) -> None:
    """Make Python children start the launcher, through the `sitecustomize` in `entry/site`."""
    is_inherited = os.environ.get(_HOOK) == _SITE  # Then a parent has met the same problem.
    if (problem := try_python_hook(enabled)) and not is_inherited:
        log.warn(f"{problem}, so only a Python that has torchld installed gets the launcher.")


def try_python_hook(enabled: bool) -> str:
    """Do as `set_python_hook` does, but return why PYTHONPATH cannot take the hook, or else ""."""
    ours = [_SITE] if enabled else []
    _set(_HOOK, ours)
    try:
        require_expressible(ours, "PYTHONPATH", (os.pathsep,))
        _set("PYTHONPATH", [*ours, *users_python_path()])
    except Inexpressible as error:
        return str(error)
    return ""


def expect_launcher() -> None:
    """Have the next Python that starts say so if it is too old for the launcher."""
    os.environ[_EXPECTED] = "1"


def users_python_path() -> list[str]:
    return [entry for entry in _get("PYTHONPATH") if not entry.endswith(_SITE_TAIL)]


def prepend_python_path(folders: Sequence[str]) -> None:
    require_expressible(folders, "PYTHONPATH", (os.pathsep,))
    _prepend("PYTHONPATH", folders)


def map_python_path(change: Callable[[str], str]) -> None:
    _set("PYTHONPATH", [change(entry) for entry in _get("PYTHONPATH")])


def exported(variables: Mapping[str, str]) -> list[str]:
    return list(filter(None, variables.get(_EXPORTED, "").split(os.pathsep)))


def mark_exported(folders: Sequence[str]) -> None:
    _prepend(_EXPORTED, folders)


def unmark_exported(folders: Sequence[str]) -> None:
    _set(_EXPORTED, [each for each in _get(_EXPORTED) if each not in folders])


def export_library_path(folders: Sequence[str]) -> None:
    if folders:
        require_library_path_can_hold(folders)
        inherited = _get(LIBRARY_PATH)
        _prepend(LIBRARY_PATH, folders)
        mark_exported([folder for folder in folders if folder not in inherited])


def withdraw_library_path() -> None:
    """Take out what a launcher has put there."""
    entries, ours = _get(LIBRARY_PATH), _get(_EXPORTED)
    if ours:
        _set(LIBRARY_PATH, [entry for entry in entries if entry not in ours])
        unmark_exported(entries)


def library_variables() -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in (LIBRARY_PATH, "LD_PRELOAD", _EXPORTED)}


def prepend_program_path(folder: str) -> None:
    os.environ.setdefault("PATH", os.defpath)
    _prepend("PATH", [folder])


def remove_from_program_path(folder: str) -> None:
    _set("PATH", [entry for entry in _get("PATH") if entry != folder])


def remove_front(variable: str, front: str) -> bool:
    """Take these entries off a variable's front. False if they are not there."""
    entries, count = _get(variable), front.count(os.pathsep) + 1
    if is_there := bool(front) and os.pathsep.join(entries[:count]) == front:
        _set(variable, entries[count:])
    return is_there or not front


@cache
def at_start() -> dict[str, str]:
    """As the process got it, whatever Python or the program have set since."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return dict(os.environ)
    if all("=" in entry for entry in entries):
        return dict(entry.split("=", 1) for entry in entries)
    return dict(os.environ)  # A program that sets its process title overwrites the block.


def require_room(variable: str, value: str) -> None:
    if len(os.fsencode(f"{variable}={value}")) >= _LONGEST_VARIABLE:
        raise Inexpressible(f"{variable} has no room for more")


def require_library_path_can_hold(entries: Sequence[str]) -> None:
    tokens = [f"${brace}{name}" for brace in ("", "{") for name in ("ORIGIN", "LIB", "PLATFORM")]
    folders = [entry.removeprefix("$ORIGIN/") for entry in entries]  # That one is meant.
    require_expressible(folders, LIBRARY_PATH, (";",) if os.name == "nt" else (":", ";", *tokens))


def require_expressible(paths: Sequence[str], variable: str, forbidden: Iterable[str]) -> None:
    for text in forbidden:
        for path in paths:
            if text in path:
                raise Inexpressible(f"{path}: {variable} cannot hold a name with {text!r} in it")


def _get(variable: str) -> list[str]:
    value = os.environ.get(variable)
    return value.split(os.pathsep) if value else []


def _prepend(variable: str, entries: Sequence[str]) -> None:
    new = dict.fromkeys(entries)
    _set(variable, [*new, *(entry for entry in _get(variable) if entry not in new)])


def _set(variable: str, entries: Sequence[str]) -> None:
    value = os.pathsep.join(entries)
    require_room(variable, value)
    if value:
        os.environ[variable] = value
    elif os.environ.get(variable):
        del os.environ[variable]
