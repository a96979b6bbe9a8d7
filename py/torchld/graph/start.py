"""Finds what an image lacks on the way to a program's first import."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from torchld.formats.elf_symbols import Symbols
from torchld.graph.symbol_tables import SymbolTables
from torchld.runtime import disk
from torchld.runtime.formats import elf
from torchld.runtime.formats.file import Unloadable, parse
from torchld.runtime.model.search import Search
from torchld.runtime.model.walk import walk
from torchld.sources.install import Install
from torchld.targets import start
from torchld.targets.real_hosts import RealHost


class Gap(NamedTuple):
    kind: str  # "program", "mode", "loader", "library", "version" or "package".
    name: str  # Of what is lacking.
    needer: str
    module: str = ""  # If only this module of the standard library needs it.


def gaps(
    host: RealHost, install: Install, search: Search, tables: SymbolTables[Symbols]
) -> Iterator[Gap]:
    programs = list(start.programs(host, install))
    if not any(each.command.is_python and each.path for each in programs):
        libc = host.locate(f"{host.libc.folder}/libc.so.6")  # It names the usual loader.
        yield from _of_loader(host, install, libc, "every program")
    for command, path, asker in programs:
        if path is None:
            yield Gap("program", command.name, asker or "the program")
            continue
        if not (command.is_zip or start.is_executable(path)):
            yield Gap("mode", command.name, asker or "the program")
        real, name = disk.realpath(path), os.path.basename(command.name)
        own = search.on(search.host._replace(interpreter=real, search_path=None))
        yield from _of_loader(host, install, real, name)
        yield from _of_libraries(own, tables, real, name)
        if command.is_python and (folder := start.standard_library(host, install, path)):
            yield from _of_modules(own, tables, folder, name)


def _of_loader(host: RealHost, install: Install, path: str, name: str) -> Iterator[Gap]:
    with contextlib.suppress(Unloadable):
        if loader := parse(path, elf.loader):
            found = start.locate(host, install, loader)
            if not (found and start.is_executable(found)):
                yield Gap("mode" if found else "loader", loader, name)


def _of_libraries(
    search: Search, tables: SymbolTables[Symbols], path: str, name: str
) -> Iterator[Gap]:
    """The loader itself is there before any search."""

    def loader(library: str) -> str | None:
        return library if library.startswith(("ld-linux", "ld64.so")) else None

    links = list(walk(search, path, loader, lambda link: link.loader_path, thorough=False))
    found = {link.name: link.loader_path for link in links if link.loader_path}
    yield from (Gap("library", link.name, name) for link in links if not link.loader_path)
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
    search: Search, tables: SymbolTables[Symbols], folder: str, python: str
) -> Iterator[Gap]:
    if not os.path.isfile(f"{folder}/ctypes/__init__.py"):  # As with Debian's python3-minimal.
        yield Gap("package", "ctypes", python, "ctypes")
    for name in sorted(disk.listdir(f"{folder}/lib-dynload")):
        for gap in _of_libraries(search, tables, f"{folder}/lib-dynload/{name}", python):
            yield gap._replace(module=name.partition(".")[0])
