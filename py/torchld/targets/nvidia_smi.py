"""Asks `nvidia-smi` for this machine's GPUs and driver."""

from __future__ import annotations

import shutil
import subprocess

from torchld.errors import InputError
from torchld.nvidia import drivers, gpus


def ask() -> tuple[tuple[str, ...], str | None]:
    """In the words of the settings. Nothing if the program is absent, or finds no GPU."""
    # Drivers before 510 do not know the last field.
    rows = _query("driver_version,name,compute_cap") or _query("driver_version,name")
    names = [f"{row[1]} (sm_{row[2].replace('.', '')})" if row[2:] else row[1] for row in rows]
    try:
        gpus.parse_all(names)
        for row in rows:
            drivers.branch(row[0])
    except InputError as error:
        raise InputError(f"nvidia-smi: {error}") from error
    return tuple(dict.fromkeys(names)), rows[0][0] if rows else None


def _query(fields: str) -> list[list[str]]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    command = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except subprocess.TimeoutExpired as error:
        raise InputError("nvidia-smi does not answer; give --gpu and --driver instead") from error
    rows = [list(map(str.strip, line.split(","))) for line in done.stdout.splitlines()]
    return [] if done.returncode else [row for row in rows if len(row) == len(fields.split(","))]
