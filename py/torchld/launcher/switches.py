"""The environment variables that steer the launcher, and its log."""

from __future__ import annotations

import os
import sys


def _is_on(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else default


def enabled() -> bool:
    return sys.platform in ("linux", "win32") and not _is_on("TORCHLD_DISABLE")


def strict() -> bool:
    return _is_on("TORCHLD_STRICT")


def exporting() -> bool:
    return _is_on("TORCHLD_EXPORT", default=True)


def caching() -> bool:
    return _is_on("TORCHLD_CACHE", default=True)


def log(message: str) -> None:
    if _is_on("TORCHLD_LOG") and sys.stderr:
        sys.stderr.write(f"torchld[{os.getpid()}]: {message}\n")
