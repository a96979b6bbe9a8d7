"""Reads a `pylock.toml`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging import tags

from torchld.errors import InputError
from torchld.formats.platforms import numbers
from torchld.formats.text_files import parse_toml
from torchld.sources.locks.pins import Lock, Pin, Wanted, text_of


def read(file: Path, markers: Mapping[str, str], wanted: Wanted) -> Lock:
    try:
        pylock = importlib.import_module("packaging.pylock")
        select = pylock.Pylock.select
    except (ImportError, AttributeError) as error:
        raise InputError(f"{file}: to read it takes packaging 26.1 or later") from error
    version, platforms = numbers(wanted.python), wanted.platform_tags
    supported = [
        *tags.cpython_tags(version, [f"cp{wanted.abi}"], platforms),
        *tags.compatible_tags(version, f"cp{wanted.abi.rstrip('t')}", platforms),
    ]
    text = text_of(file)
    try:
        lock = pylock.Pylock.from_dict(parse_toml(text))
        chosen = list(select(lock, environment=dict(markers), tags=supported))
    except pylock.PylockSelectError as error:
        raise InputError(f"{file}: for {wanted}: {error}") from error
    except (pylock.PylockValidationError, ValueError, RecursionError) as error:
        raise InputError(f"{file}: {error}") from error
    return Lock([_pin(file, *each) for each in chosen])


def _pin(file: Path, package: Any, artifact: Any) -> Pin:
    path, url = getattr(artifact, "path", None), getattr(artifact, "url", None)
    source = os.path.abspath(file.parent / path) if path else url or ""
    hashes = getattr(artifact, "hashes", {})
    usable = tuple(
        f"{kind}:{hashes[kind].lower()}" for kind in ("sha256", "sha512") if kind in hashes
    )
    is_wheel = artifact in (package.wheels or ()) or source.endswith(".whl")
    return Pin(str(file), package.name, str(package.version or ""), usable, source, not is_wheel)
