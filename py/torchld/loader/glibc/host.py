"""What this machine adds to glibc's search: `LD_LIBRARY_PATH`, `ld.so.cache`, default folders."""

from __future__ import annotations

import functools
import os
import struct

from torchld.loader.search import Host

_CACHE_MAGIC = b"glibc-ld.so.cache1.1"


def split_library_path(value: str) -> tuple[str, ...]:
    """As glibc reads it: either separator, and an empty entry is the current directory."""
    return tuple(map(os.path.abspath, value.replace(";", ":").split(":"))) if value else ()


def starting_environment() -> dict[str, str]:
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return dict(os.environ)
    if all("=" in entry for entry in entries):
        return dict(entry.split("=", 1) for entry in entries)
    return dict(os.environ)  # A program that sets its process title overwrites the block.


@functools.cache
def of_this_process() -> Host:
    """glibc read `LD_LIBRARY_PATH` at the start, whatever `os.environ` says by now."""
    value = starting_environment().get("LD_LIBRARY_PATH", "")
    return Host(split_library_path(value), os.path.realpath("/proc/self/exe"))


def system_folders(name: str) -> list[str]:
    multiarch = f"{os.uname().machine}-linux-gnu"
    defaults = [f"{top}/lib{tail}" for tail in (f"/{multiarch}", "64", "") for top in ("", "/usr")]
    return _cache().get(name, []) + defaults


@functools.cache
def _cache() -> dict[str, list[str]]:
    try:
        with open("/etc/ld.so.cache", "rb") as file:
            data = file.read()
    except OSError:
        return {}
    if _CACHE_MAGIC not in data:
        return {}
    data = data[data.index(_CACHE_MAGIC) :]
    (count,) = struct.unpack_from("=I", data, len(_CACHE_MAGIC))
    folders: dict[str, list[str]] = {}
    for offset, hardware in struct.iter_unpack("=8xI4xQ", data[48 : 48 + 24 * count]):
        if not hardware:
            folder, name = os.path.split(os.fsdecode(data[offset : data.index(0, offset)]))
            folders.setdefault(name, []).append(folder)
    return folders
