"""The environment variables that steer the launcher, and what it prints."""

from __future__ import annotations

import os
import sys

PLATFORMS = ("linux", "win32")
TOOLKITS = ("auto", "locked", "host")

_told: set[str] = set()


def _is_on(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else default


def enabled() -> bool:
    return sys.platform in PLATFORMS and not _is_on("TORCHLD_DISABLE")


def strict() -> bool:
    return _is_on("TORCHLD_STRICT")


def exporting() -> bool:
    return _is_on("TORCHLD_EXPORT", default=True)


def caching() -> bool:
    return _is_on("TORCHLD_CACHE", default=True)


def toolkit() -> str:
    """Empty if it is left to the settings."""
    value = os.environ.get("TORCHLD_TOOLKIT", "").strip().lower()
    if value and value not in TOOLKITS:
        tell(f"TORCHLD_TOOLKIT={value} is ignored. It must be one of {', '.join(TOOLKITS)}.")
    return value if value in TOOLKITS else ""


def logging() -> bool:
    return _is_on("TORCHLD_LOG")


def log(message: str) -> None:
    if logging() and sys.stderr:
        sys.stderr.write(f"torchld[{os.getpid()}]: {message}\n")


def tell(message: str) -> None:
    """Say once that the launcher stands aside. A warning would fail a program under `-W error`."""
    if message not in _told and sys.stderr:
        _told.add(message)
        sys.stderr.write(f"torchld: {message}\n")


class Refused(Exception):
    """Strict mode will not let a load go ahead."""
