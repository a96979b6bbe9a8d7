"""Finds what an image lacks on the way to a program's first import."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from torchld.formats.elf_symbols import Symbols
from torchld.formats.permissions import EXECUTE, READ
from torchld.graph.symbol_tables import SymbolTables
from torchld.runtime import disk
from torchld.runtime.formats import elf
from torchld.runtime.formats.file import Unloadable, parse
from torchld.runtime.model.search import Search
from torchld.runtime.model.walk import walk
from torchld.sources.install import Install
from torchld.targets import start
from torchld.targets.real_hosts import RealHost
from torchld.targets.users import Barrier


class Gap(NamedTuple):
    kind: str  # "entry", "program", "mode", "loader", "library", "version", "package" or "barrier".
    name: str  # Of what is lacking.
    needer: str
    module: str = ""  # If only this module of the standard library needs it.
    is_default: bool = False  # Only the image's CMD needs it, which `docker run` can replace.
    barrier: Barrier | None = None  # If it is there, but not for the image's user.


def gaps(
    host: RealHost, install: Install, search: Search, tables: SymbolTables[Symbols]
) -> Iterator[Gap]:
    programs = list(start.programs(host, install))
    if not any(each.command.is_python and each.path for each in programs):
        libc = host.locate(f"{host.libc.folder}/libc.so.6")  # It names the usual loader.
        yield from _of_loader(host, install, libc, "every program")
    for program in programs:
        for gap in _of_program(host, install, search, tables, program):
            yield gap._replace(is_default=program.command.field == "CMD")


def _of_program(
    host: RealHost,
    install: Install,
    search: Search,
    tables: SymbolTables[Symbols],
    program: start.Program,
) -> Iterator[Gap]:
    command, path, asker = program
    needer = asker or (f"the image's {command.field}" if command.field else "the program")
    if path is None:
        if os.path.basename(command.name) != "nvidia-smi":  # It is mounted with the driver.
            yield Gap("entry" if command.field and not asker else "program", command.name, needer)
        return
    if command.is_zip or start.is_executable(path):
        yield from _of_user(host, path, start.wanted_of(path))
    else:
        yield Gap("mode", command.name, needer)
    real, name = disk.realpath(path), os.path.basename(command.name)
    own = search.on(search.host._replace(interpreter=real, search_path=None))
    yield from _of_loader(host, install, real, name)
    yield from _of_libraries(host, own, tables, real, name)
    if command.is_python and (folder := start.standard_library(host, install, path)):
        yield from _of_user(host, f"{folder}/os.py", READ)
        yield from _of_modules(host, own, tables, folder, name)


def _of_user(host: RealHost, path: str, wanted: int) -> Iterator[Gap]:
    if barrier := host.user.barrier(path, wanted):
        yield Gap("barrier", path, "", barrier=barrier)


def _of_loader(host: RealHost, install: Install, path: str, name: str) -> Iterator[Gap]:
    with contextlib.suppress(Unloadable):
        if loader := parse(path, elf.loader):
            found = start.locate(host, install, loader)
            if found and start.is_executable(found):
                yield from _of_user(host, found, EXECUTE)
            else:
                yield Gap("mode" if found else "loader", loader, name)


def _of_libraries(
    host: RealHost, search: Search, tables: SymbolTables[Symbols], path: str, name: str
) -> Iterator[Gap]:
    """The loader itself is there before any search, and NVIDIA's driver is mounted."""

    def loader(library: str) -> str | None:
        return library if library.startswith(("ld-linux", "ld64.so")) else None

    links = list(walk(search, path, loader, lambda link: link.loader_path, thorough=False))
    found = {link.name: link.loader_path for link in links if link.loader_path}
    lacking = (link.name for link in links if not link.loader_path)
    yield from (Gap("library", x, name) for x in lacking if x not in search.policy.driver)
    yield from (gap for each in found.values() for gap in _of_user(host, each, READ))
    for symbols in filter(None, map(tables.of, (path, *found.values()))):
        for library, version in symbols.needed_versions.values():
            theirs = tables.of(found[library]) if library in found else None
            if (
                theirs
                and theirs.defined_versions
                and version not in theirs.defined_versions.values()
            ):
                yield Gap("version", f"{version} of {library}", name)
                return


def _of_modules(
    host: RealHost, search: Search, tables: SymbolTables[Symbols], folder: str, python: str
) -> Iterator[Gap]:
    if not os.path.isfile(f"{folder}/ctypes/__init__.py"):  # As with Debian's python3-minimal.
        yield Gap("package", "ctypes", python, "ctypes")
    for name in sorted(disk.listdir(f"{folder}/lib-dynload")):
        path = f"{folder}/lib-dynload/{name}"
        for gap in (
            *_of_user(host, path, READ),
            *_of_libraries(host, search, tables, path, python),
        ):
            yield gap._replace(module=name.partition(".")[0])
