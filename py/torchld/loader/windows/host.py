"""What this machine adds to the search for a DLL: Python's own folder, System32 and PATH."""

from __future__ import annotations

import os
import sys

from torchld.loader.search import Host


def of_this_process() -> Host:
    # A venv's python.exe only starts the real one, whose folder is what counts.
    return with_interpreter(getattr(sys, "_base_executable", sys.executable))


def with_interpreter(python: str | None) -> Host:
    entries = (entry.strip('"') for entry in os.environ.get("PATH", "").split(os.pathsep))
    return Host(tuple(filter(os.path.isabs, entries)), python, system_folders)


def system_folders(name: str) -> list[str]:
    windows = os.environ.get("SYSTEMROOT")
    return [os.path.join(windows, "System32")] if windows else []
