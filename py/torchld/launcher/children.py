"""The environment that child processes inherit. It holds as little as will do."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

OPENS = "_TORCHLD_OPENS"
DLL_FOLDERS = "TORCHLD_DLL_FOLDERS"
LIBRARY_PATH = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
_STARTUP_TAIL = os.path.join("torchld", "launcher", "entry", "site")
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry", "site")
# The entries of that variable that are ours, so that a child with other wheels can drop them.
_EXPORTED = "_TORCHLD_EXPORTED"


class Inexpressible(ValueError):
    """A folder's name cannot be written in a search path."""


def set_python_hook(enabled: bool) -> None:
    """Make Python children start the launcher, through the `sitecustomize` in `startup`."""
    entries = [entry for entry in _get("PYTHONPATH") if not entry.endswith(_STARTUP_TAIL)]
    _set("PYTHONPATH", [_STARTUP, *entries] if enabled else entries)


def prepend_python_path(folders: list[str]) -> None:
    _require_expressible(folders, "PYTHONPATH", (os.pathsep,))
    _set("PYTHONPATH", [*folders, *_get("PYTHONPATH")])


def map_python_path(change: Callable[[str], str]) -> None:
    _set("PYTHONPATH", [change(entry) for entry in _get("PYTHONPATH")])


def prepend_library_path(folders: list[str]) -> None:
    if folders:
        require_library_path_can_hold(folders)
        inherited = _get(LIBRARY_PATH)
        _set(_EXPORTED, [*_get(_EXPORTED), *(f for f in folders if f not in inherited)])
        _set(LIBRARY_PATH, [*folders, *inherited])


def require_library_path_can_hold(folders: list[str]) -> None:
    tokens = [f"${brace}{name}" for brace in ("", "{") for name in ("ORIGIN", "LIB", "PLATFORM")]
    _require_expressible(folders, LIBRARY_PATH, (";",) if os.name == "nt" else (":", ";", *tokens))


def set_opens(opens: str) -> None:
    """Pass on the user's additions to the policy's `opens`, as JSON, in place of a parent's."""
    os.environ.pop(OPENS, None)
    if opens != "{}":
        os.environ[OPENS] = opens


def add_dll_folders(folders: Iterable[str]) -> None:
    if os.name == "nt":
        _set(DLL_FOLDERS, [*_get(DLL_FOLDERS), *folders])


def exported_library_path() -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in (LIBRARY_PATH, _EXPORTED)}


def users_library_path() -> str:
    """The library path without what a launcher put there."""
    ours = _get(_EXPORTED)
    entries = os.environ.get(LIBRARY_PATH, "").split(os.pathsep)
    return os.pathsep.join(entry for entry in entries if entry not in ours)


def drop_parents_library_path() -> None:
    if _EXPORTED in os.environ:
        _set(LIBRARY_PATH, users_library_path().split(os.pathsep))
        del os.environ[_EXPORTED]


def _require_expressible(folders: list[str], variable: str, forbidden: Iterable[str]) -> None:
    for text in forbidden:
        for folder in folders:
            if text in folder:
                raise Inexpressible(f"{folder}: {variable} cannot hold a name with {text!r} in it")


def _get(variable: str) -> list[str]:
    value = os.environ.get(variable)
    return value.split(os.pathsep) if value else []


def _set(variable: str, entries: list[str]) -> None:
    # An empty entry would mean the current directory.
    if value := os.pathsep.join(dict.fromkeys(filter(None, entries))):
        os.environ[variable] = value
    else:
        os.environ.pop(variable, None)
