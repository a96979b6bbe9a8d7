"""The C API of the checked interpreter, as its own file or its libpython exports it."""

from __future__ import annotations

from torchld.formats.elf_symbols import Symbols
from torchld.graph.symbol_tables import SymbolTables
from torchld.runtime import disk
from torchld.runtime.model.glibc import host
from torchld.runtime.model.search import Search


def exports(python: str | None, search: Search, tables: SymbolTables[Symbols]) -> Symbols | None:
    """None if there is no interpreter, or if it is only a script that starts one."""
    if python is None:
        return None
    program = disk.realpath(python)
    names = [name for name in search.needed(program) if name.startswith("libpython")]
    on_host, expand = search, search.host.expand
    if search.host.is_sealed or not expand:
        on_host = search.on(host.this_machine("", program)._replace(expand=expand))
    libraries = (on_host.link((program,), name, thorough=False).loader_path for name in names)
    candidates = filter(None, map(tables.of, filter(None, (program, *libraries))))
    return next((each for each in candidates if each.defines(b"Py_Initialize")), None)
