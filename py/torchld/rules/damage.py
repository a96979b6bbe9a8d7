"""Finds native files, metadata and folders that are damaged or cannot be read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from torchld.graph.build import Graph
from torchld.graph.imports.modules import module_name_from_path
from torchld.graph.roles import Role
from torchld.rules.faults import Blame, Fault
from torchld.rules.fixes import Advice, Fix, Reinstall, project_names
from torchld.runtime import disk
from torchld.runtime.formats.file import Unloadable
from torchld.runtime.formats.names import is_extension_name
from torchld.sources.catalog import NamedFile

_LINKER_SCRIPT = re.compile(rb"\s*(/\*.*?\*/\s*)*(INPUT|GROUP|OUTPUT_FORMAT)\s*\(", re.DOTALL)
# The first bytes of PE, ELF, Mach-O, universal Mach-O and WebAssembly files.
_BINARY_MAGIC = (b"MZ", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"\0asm")
_LFS_POINTER = "it is a Git LFS pointer"


def find_faults(graph: Graph) -> Iterator[Fault]:
    yield from _damaged_libraries(graph)
    yield from _modules_without_init_function(graph)
    yield from _damaged_metadata(graph)
    yield from _unreadable_folders(graph)


def _damaged_libraries(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each native file that the loader would refuse."""
    loaded_roles = {path: scope.role for scope in graph.scopes for path in scope.new_members}
    linked = {need.provider for scope in graph.scopes for need in scope.dependencies}
    for path, role in {**graph.header_roles, **loaded_roles}.items():
        is_loaded = path in loaded_roles
        header = graph.search.header_or_error(path)
        if isinstance(header, Unloadable):
            cause = _diagnose_unloadable(path, str(header), is_used=is_loaded or role <= Role.USED)
        else:
            cause = graph.binding.symbol_table_error(path) if is_loaded else None
            if header.is_refused_by_dlopen and (path in linked or is_extension_name(path)):
                cause = "it is a program, not a library"
        if not cause:
            continue
        file = graph.catalog.named_file(path)
        fix: Fix
        if cause == _LFS_POINTER:
            fix = Advice("Run `git lfs pull`.")
        elif file.owner:
            fix = Reinstall((file.owner.pin,))
        else:
            fix = Advice("Build or copy it again.")
        yield Fault(
            "damaged-library",
            (fix,),
            file,
            facts={"cause": cause},
            blame=Blame.DAMAGE,
            affected_files=(path,),
        )


def _diagnose_unloadable(path: str, header_error: str, *, is_used: bool) -> str | None:
    """Say what is wrong with a file whose header cannot be read, or return None if it is harmless.

    A linker script, or a binary for another system, is harmless as long as nothing loads it.
    """
    if os.path.islink(disk.track(path)) and not disk.exists(path):
        return "it is a broken symlink"
    if not (disk.isfile(path) and os.access(path, os.R_OK)):
        return header_error
    with open(path, "rb") as file:
        start = file.read(1024)
    if start.startswith(b"version https://git-lfs"):
        return _LFS_POINTER
    if _LINKER_SCRIPT.match(start):
        return "it is a linker script" if is_used else None
    is_other_format = start.startswith(_BINARY_MAGIC) and header_error.startswith("it is not a")
    if is_other_format and not is_used:
        return None
    return header_error


def _modules_without_init_function(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each extension module that lacks the function which Python calls.

    Many plain libraries are named like a module, so only a file that Python imports counts.
    """
    for path in (path for scope in graph.scopes for path in scope.new_locked_members):
        file = graph.catalog.named_file(path)
        module = module_name_from_path(file.name).rpartition(".")[2]
        if not (file.owner and is_extension_name(os.path.basename(path)) and module.isascii()):
            continue
        if graph.binding.symbol_table_error(path):
            continue  # That is a fault of its own.
        init_functions = (f"PyInit_{module}", f"PyModExport_{module}")
        if any(graph.binding.defines(path, function) for function in init_functions):
            continue
        if graph.search.header(path) and graph.packages.is_imported_as_module(path, file.owner):
            own_project = project_names(file.owner)
            text = f"Take another release of {file.owner.name}, or build it again."
            cause = f"it has no function {init_functions[0]}, which Python calls to import it"
            yield Fault(
                "damaged-library",
                (Advice(text, newer=own_project, older=own_project),),
                file,
                facts={"cause": cause},
                affected_files=(path,),
            )


def _damaged_metadata(graph: Graph) -> Iterator[Fault]:
    for owner in graph.catalog:
        if owner.metadata_damage:
            name, cause = owner.metadata_damage
            facts = {"path": f"{os.path.basename(owner.location)}/{name}", "cause": cause}
            fix = Reinstall((owner.pin,))
            yield Fault("damaged-metadata", (fix,), NamedFile("", owner), facts=facts)


def _unreadable_folders(graph: Graph) -> Iterator[Fault]:
    for root in dict.fromkeys(map(os.path.abspath, graph.install.roots)):
        for folder, cause in graph.search.roots.listing(root).unreadable.items():
            yield Fault(
                "unreadable-folder",
                (Advice("Make it readable."),),
                needed_library=graph.catalog.display_name(folder) or folder,
                facts={"cause": cause.lower()},
            )
