"""Reads which requirements the user has told a resolver to leave out or to replace."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torchld.formats.text_files import parse_toml
from torchld.runtime import disk
from torchld.runtime.model.dist_info import normalized
from torchld.sources.install import Override

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
# The keys of a `uv.lock`'s manifest, and those of uv's settings.
_UV_KEYS = ("overrides", "excludes", "override-dependencies", "exclude-dependencies")
# uv and pip-compile end a requirements file with such a list.
_OMITTED = re.compile(
    r"(?m)^# The following packages (?:were excluded|are considered to be unsafe).*\n((?:# .*\n?)*)"
)
# An override removes a requirement by giving it this marker, which then appears in the export.
_NEVER = re.compile(r"""(?m)^([\w.-]+)[^;\n]*;.*sys_platform *== *["']never["']""")


def from_uv(table: Mapping[str, Any]) -> Iterator[Override]:
    """Read uv's settings, or the manifest of a `uv.lock`."""
    for entry in (each for key in _UV_KEYS for each in table.get(key, ())):
        if isinstance(entry, dict) and "package" in entry:  # It applies to one package only.
            asker = _project(entry["package"])
            yield from (Override(_project(each), asker) for each in entry.get("dependencies", ()))
        else:
            yield Override(_project(entry))
    for entry in table.get("dependency-metadata", ()):
        yield Override("*", _project(entry))


def from_pex(table: Mapping[str, Any]) -> Iterator[Override]:
    """Read a lock of PEX, or a PEX-INFO. An entry such as `dep=dep-headless` replaces `dep`."""
    for entry in (*table.get("excluded", ()), *table.get("overridden", ())):
        yield Override(_project(entry))


def from_requirements(text: str) -> Iterator[Override]:
    """Read what uv and pip-compile say in a requirements file about the projects they omit."""
    omitted = (line[2:] for lines in _OMITTED.findall(text) for line in lines.splitlines())
    yield from (Override(_project(each)) for each in (*omitted, *_NEVER.findall(text)))


def from_venv(prefix: str) -> list[Override]:
    """Read the overrides of the uv project that a venv lies in, or of the PEX that made it."""
    found: list[Override] = []
    project = os.path.dirname(prefix)
    with contextlib.suppress(*_MALFORMED):
        found += from_pex(json.loads(disk.text_or_nothing(prefix, "PEX-INFO")))
    with contextlib.suppress(*_MALFORMED):
        found += from_uv(parse_toml(disk.text_or_nothing(project, "pyproject.toml"))["tool"]["uv"])
    with contextlib.suppress(*_MALFORMED):
        found += from_uv(parse_toml(disk.text_or_nothing(project, "uv.toml")))
    return found


def _project(entry: str | Mapping[str, Any]) -> str:
    text = entry if isinstance(entry, str) else entry["name"]
    return normalized(re.split(r"[^\w.-]", text.strip())[0])
