"""The environment that child processes inherit. It holds as little as will do.

The user's own entries in a variable stay as they are: even an empty one has a meaning.
"""

from __future__ import annotations

import os

from torchld.launcher import switches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

LIBRARY_PATH = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry", "site")
_SITE_TAIL = os.path.join("torchld", "launcher", "entry", "site")
# That folder again, for `torchld_pex.pth` to put back if something overwrites PYTHONPATH.
_HOOK = "_TORCHLD_HOOK"
_SETTINGS = "_TORCHLD_SETTINGS"
# The entries of the library path that are ours, so that a child with other wheels can drop them.
_EXPORTED = "_TORCHLD_EXPORTED"
# With a longer variable no program can be started.
_LONGEST_VARIABLE = 32767 if os.name == "nt" else 32 * os.sysconf("SC_PAGE_SIZE")


class Inexpressible(ValueError):
    """A variable cannot hold what it should."""


def set_python_hook(enabled: bool) -> None:
    """Make Python children start the launcher, through the `sitecustomize` in `entry/site`."""
    entries = [entry for entry in _get("PYTHONPATH") if not entry.endswith(_SITE_TAIL)]
    _set(_HOOK, [_SITE] if enabled else [])
    try:
        _set("PYTHONPATH", [_SITE, *entries] if enabled else entries)
    except Inexpressible as error:
        switches.tell(f"{error}, so only a Python that has torchld installed gets the launcher.")


def prepend_python_path(folders: list[str]) -> None:
    _require_expressible(folders, "PYTHONPATH", (os.pathsep,))
    _prepend("PYTHONPATH", folders)


def map_python_path(change: Callable[[str], str]) -> None:
    _set("PYTHONPATH", [change(entry) for entry in _get("PYTHONPATH")])


def prepend_library_path(folders: list[str]) -> None:
    if folders:
        require_library_path_can_hold(folders)
        inherited = _get(LIBRARY_PATH)
        _prepend(LIBRARY_PATH, folders)
        _prepend(_EXPORTED, [folder for folder in folders if folder not in inherited])


def require_library_path_can_hold(entries: list[str]) -> None:
    tokens = [f"${brace}{name}" for brace in ("", "{") for name in ("ORIGIN", "LIB", "PLATFORM")]
    folders = [entry.removeprefix("$ORIGIN/") for entry in entries]  # That one is meant.
    _require_expressible(folders, LIBRARY_PATH, (";",) if os.name == "nt" else (":", ";", *tokens))


def exported_library_path() -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in (LIBRARY_PATH, _EXPORTED)}


def exported_at_start() -> list[str]:
    """The entries that strategy `env` had put on the library path when this process started."""
    ours = starting_environment().get(_EXPORTED) if _EXPORTED in os.environ else None
    return ours.split(os.pathsep) if ours else []


def remove_from_library_path(start: str) -> bool:
    """Take these entries off its front. False if they are not there."""
    entries, count = _get(LIBRARY_PATH), start.count(os.pathsep) + 1
    if is_there := os.pathsep.join(entries[:count]) == start:
        _set(LIBRARY_PATH, entries[count:])
    return is_there


def users_library_path() -> str:
    """The library path without what a launcher put there."""
    ours = _get(_EXPORTED)
    return os.pathsep.join(entry for entry in _get(LIBRARY_PATH) if entry not in ours)


def drop_parents_library_path() -> None:
    if _EXPORTED in os.environ:
        _set(LIBRARY_PATH, list(filter(None, [users_library_path()])))
        del os.environ[_EXPORTED]


def set_settings(tables: list[str]) -> None:
    """Pass on the settings that steer a launch, as JSON objects, in place of a parent's."""
    _set(_SETTINGS, [f"[{','.join(tables)}]"] if tables else [])


def settings_text() -> str:
    return os.environ.get(_SETTINGS, "[]")


def settings() -> dict[str, Any]:
    """Those that were passed on to this process."""
    merged = merged_settings([settings_text()[1:-1]])
    merged["dll_folders"] += _get("TORCHLD_DLL_FOLDERS")
    return merged


def setting(key: str) -> Any:
    """One of those, or None. Nothing is parsed if it is not there."""
    return settings()[key] if f'"{key}"' in settings_text() else None


def merged_settings(tables: list[str]) -> dict[str, Any]:
    """A later table replaces an earlier one's strategy and toolkit, and adds to the rest."""
    from torchld.standins import parse_json

    lists = ("required", "optional", "host_libraries", "dll_folders")
    merged: dict[str, Any] = {"strategy": "preload", "toolkit": None, "opens": {}}
    merged |= {key: [] for key in lists}
    for table in parse_json(f"[{','.join(tables)}]"):
        for key in ("strategy", "toolkit"):
            merged[key] = table.get(key) or merged[key]
        merged["opens"].update(table.get("opens", {}))
        for key in lists:
            merged[key][:0] = table.get(key, ())
    return merged


def starting_environment() -> dict[str, str]:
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


def _require_expressible(folders: list[str], variable: str, forbidden: Iterable[str]) -> None:
    for text in forbidden:
        for folder in folders:
            if text in folder:
                raise Inexpressible(f"{folder}: {variable} cannot hold a name with {text!r} in it")


def _get(variable: str) -> list[str]:
    value = os.environ.get(variable)
    return value.split(os.pathsep) if value else []


def _prepend(variable: str, entries: list[str]) -> None:
    new = dict.fromkeys(entries)
    _set(variable, [*new, *(entry for entry in _get(variable) if entry not in new)])


def _set(variable: str, entries: list[str]) -> None:
    value = os.pathsep.join(entries)
    require_room(variable, value)
    if value:
        os.environ[variable] = value
    elif os.environ.get(variable):
        del os.environ[variable]
