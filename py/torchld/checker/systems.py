"""Tells which system an install is for, and gives the search of that system's loader."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

from torchld import disk, platforms
from torchld.errors import InputError
from torchld.inputs import Install
from torchld.inputs.distributions import Catalog
from torchld.loader.glibc import host as glibc_host
from torchld.loader.glibc.search import GlibcSearch
from torchld.loader.policy import Policy
from torchld.loader.roots import Roots, is_dll_name, is_library_name
from torchld.loader.search import Host, Search
from torchld.loader.windows import host as windows_host
from torchld.loader.windows.search import WindowsSearch
from torchld.targets import baseline


def is_windows(
    install: Install, platform: str | None, catalog: Catalog, files: Iterable[str]
) -> bool:
    """By the settings; else by torch's tag, other tags, the interpreter, or the files' names."""
    for distribution in catalog:
        tags = [tag[2] for tag in distribution.tags]
        if tags and all(tag.startswith("macosx") for tag in tags):
            raise InputError(f"{distribution} is for {tags[0]}, which cannot be checked")
    if platform:
        return platforms.require(platform).machine.is_windows
    torch = catalog.named("torch")
    for voters in ([torch] if torch else [], catalog):
        votes = [vote for vote in map(baseline.is_for_windows, voters) if vote is not None]
        if votes:
            return sum(votes) * 2 > len(votes)
    if install.python:
        return install.python.lower().endswith(".exe")
    names = list(filter(is_library_name, map(os.path.basename, files)))
    # A wheel for any system may well carry a DLL, so only a module or a named file counts.
    is_meant = any(name.lower().endswith(".pyd") for name in names) or install.files
    return bool(is_meant) and sum(map(is_dll_name, names)) * 2 > len(names)


def glibc_search(install: Install, roots: Roots, policy: Policy, launcher: bool) -> Search:
    if launcher:  # A conda prefix's interpreter is locked too, and its RPATH serves every library.
        pythons = (disk.realpath(f"{prefix}/bin/python") for prefix in install.conda_prefixes)
        return GlibcSearch(roots, policy, Host(interpreter=next(pythons, None), is_sealed=True))
    if sys.platform != "linux":
        raise InputError("--no-launcher needs a Linux host for Linux wheels")
    library_path = glibc_host.split_library_path(os.environ.get("LD_LIBRARY_PATH", ""))
    interpreter = install.python and disk.realpath(install.python)
    return GlibcSearch(roots, policy, Host(library_path, interpreter, glibc_host.system_folders))


def windows_search(install: Install, roots: Roots, policy: Policy, launcher: bool) -> Search:
    conda = next((os.path.join(prefix, "python.exe") for prefix in install.conda_prefixes), None)
    if launcher or sys.platform != "win32":
        return WindowsSearch(roots, policy, Host(interpreter=conda, is_sealed=True))
    return WindowsSearch(roots, policy, windows_host.with_interpreter(conda or install.python))
