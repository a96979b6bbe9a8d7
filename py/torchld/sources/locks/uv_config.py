"""Reads from uv's configuration where packages come from, and where uv keeps its cache.

uv itself is never given the user's files, because they can also say what to install and where.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchld.errors import InputError
from torchld.sources.locks.files import table_of

Table = dict[str, Any]

_INDEX_KEYS = ("name", "url", "explicit", "default", "format", "authenticate", "ignore-error-codes")
_CONNECTION_KEYS = (
    *("keyring-provider", "allow-insecure-host", "native-tls", "system-certs"),
    *("http-proxy", "https-proxy", "no-proxy"),
)


def is_on(value: str | None) -> bool:
    return (value or "").strip().lower() in ("1", "true", "yes", "on", "y", "t")


def settings(folder: Path, members: Sequence[Path] = ()) -> Table:
    """Return the settings for indexes and connections, as a `uv.toml` would hold them.

    `members` are the folders of a workspace's members, which may name indexes of their own.
    """
    found: Table = {"index": [], "find-links": []}
    own = [(x / "pyproject.toml", _uv_table(x / "pyproject.toml")) for x in members]
    for file, table in (*_variables(), *_project(folder), *own, *_machine()):
        try:
            for part in (table, table.get("pip", {})):
                found["index"] += _indexes(part, file.parent)
                found["find-links"] += (located(x, file.parent) for x in part.get("find-links", ()))
                for key in (*_CONNECTION_KEYS, "index-strategy", "no-index"):
                    if key in part:
                        found.setdefault(key, part[key])
        except (TypeError, AttributeError, KeyError):
            raise InputError(f"{file}: its settings for uv's indexes are not valid") from None
    return found


def cache_folder() -> str | None:
    """Return the cache that the user has chosen: None for uv's usual one, and "" for none.

    A project's own `cache-dir` is ignored, so that a checkout cannot choose where we write.
    """
    if is_on(os.environ.get("UV_NO_CACHE")):
        return ""
    if folder := os.environ.get("UV_CACHE_DIR"):
        return os.path.abspath(folder)
    for _, table in _machine():
        if table.get("no-cache"):
            return ""
        if "cache-dir" in table:
            return os.path.abspath(str(table["cache-dir"]))
    return None


def located(source: str, folder: Path) -> str:
    """Make a relative path absolute, since uv will run in another folder. A URL stays as it is."""
    return source if "://" in source else os.path.abspath(folder / os.path.expanduser(source))


def _indexes(table: Table, folder: Path) -> Iterator[Table]:
    listed = [*table.get("index", ()), *({"url": x} for x in table.get("extra-index-url", ()))]
    if "index-url" in table:
        listed.append({"url": table["index-url"], "default": True})
    for index in listed:
        kept = {key: index[key] for key in _INDEX_KEYS if key in index}
        yield {**kept, "url": located(index["url"], folder)}


def _variables() -> Iterator[tuple[Path, Table]]:
    def named(variable: str) -> Iterator[Table]:
        for word in os.environ.get(variable, "").split():
            match = re.fullmatch(r"([\w.-]+)=(.+)", word)
            yield {"name": match[1], "url": match[2]} if match else {"url": word}

    defaults = (*named("UV_DEFAULT_INDEX"), *named("UV_INDEX_URL"))
    table: Table = {
        "index": [*named("UV_INDEX"), *named("UV_EXTRA_INDEX_URL")],
        "find-links": list(filter(None, os.environ.get("UV_FIND_LINKS", "").split(","))),
    }
    table["index"] += ({**each, "default": True} for each in defaults)
    if strategy := os.environ.get("UV_INDEX_STRATEGY"):
        table["index-strategy"] = strategy
    yield Path("uv's variables"), table


def _project(folder: Path) -> Iterator[tuple[Path, Table]]:
    """Yield the settings of the nearest folder that has any, starting at the lock's own."""
    start = Path(os.path.abspath(folder))
    for each in (start, *start.parents):
        own, project = each / "uv.toml", each / "pyproject.toml"
        tables = {own: table_of(own), project: _uv_table(project)}
        if any(tables.values()):
            yield from tables.items()
            return


def _uv_table(project: Path) -> Table:
    tool = table_of(project).get("tool")
    return tool.get("uv", {}) if isinstance(tool, dict) else {}


def _machine() -> Iterator[tuple[Path, Table]]:
    """Yield the user's settings, and then the system's."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        yield Path(chosen), table_of(Path(chosen))
        return
    if is_on(os.environ.get("UV_NO_CONFIG")):
        return
    if sys.platform == "win32":
        user, system = os.environ.get("APPDATA", ""), [os.environ.get("PROGRAMDATA", "")]
    else:
        user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        system = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    files = [Path(user, "uv", "uv.toml")]
    if not is_on(os.environ.get("UV_NO_SYSTEM_CONFIG")):
        files += list(filter(Path.is_file, (Path(x, "uv", "uv.toml") for x in system)))[:1]
    yield from ((file, table_of(file)) for file in files)
