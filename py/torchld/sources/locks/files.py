"""Reads locks and configuration files, and writes the TOML files that uv is given."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchld.errors import InputError
from torchld.formats import text_files

MAX_BYTES = 64 << 20


def text_of(file: Path) -> str:
    try:
        return text_files.read(file, MAX_BYTES)
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: {getattr(error, 'strerror', error)}") from error


def table_of(file: Path) -> dict[str, Any]:
    """Return the content of a TOML file, or an empty table if there is no such file."""
    text = text_of(file) if file.is_file() else ""
    try:
        return text_files.parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: it is not valid TOML ({error})") from error


def as_toml(table: Mapping[str, Any], header: str = "") -> str:
    """Write a table as TOML. Inner tables get headers, since `uv add` cannot edit inline ones."""
    lines = [f"[{header}]"] if header else []
    tables = {key: value for key, value in table.items() if isinstance(value, dict)}
    lines += (f"{_value(key)} = {_value(x)}" for key, x in table.items() if key not in tables)
    for key, value in tables.items():
        lines.append(as_toml(value, f"{header}.{_value(key)}" if header else _value(key)))
    return "\n".join(lines) + "\n"


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_value(key)} = {_value(x)}' for key, x in value.items())} }}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_value, value))}]"
    if hasattr(value, "isoformat"):
        return str(value.isoformat())
    return json.dumps(value, ensure_ascii=False)
