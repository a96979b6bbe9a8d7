"""What only Windows has: imports that are bound to one DLL each, its C++ runtime, MAX_PATH."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence

from torchld import disk
from torchld.binaries.pe_symbols import Symbol, shown
from torchld.checker import knowledge
from torchld.checker.findings import Finding, Severity, mildest
from torchld.checker.inventory import Inventory
from torchld.checker.scopes import Scope
from torchld.loader.search import Link
from torchld.loader.windows import host

_LONGEST_PATH = 259  # MAX_PATH less the final NUL. LongPathsEnabled does not lift it for DLLs.
_SHORTEST_ROOT = len("C:\\")
_MAX_FORWARDS = 32
_VC_RUNTIME = re.compile(r"(?:vcruntime|msvcp|msvcr|vcomp|concrt|mfc)(1\d)0u?(_\w+)?\.dll")


def unresolved(
    inventory: Inventory, scope: Scope, path: str
) -> Iterator[tuple[str, bytes, Severity]]:
    """Each symbol that a file will not get, with the DLL that is to blame."""
    symbols = inventory.dll_symbols(path)
    providers = {need.link.name: need.provider for need in scope.needs} | dict(scope.loaded)
    for entry, names in symbols.imports if symbols else ():
        severity = mildest(scope.severity, "warning") if entry.is_delayed else scope.severity
        if provider := providers.get(entry.library):
            for name in names:
                if fault := _follow(inventory, scope, provider, name):
                    yield *fault, severity


def _follow(inventory: Inventory, scope: Scope, dll: str, name: Symbol) -> tuple[str, bytes] | None:
    for _ in range(_MAX_FORWARDS):
        symbols = inventory.dll_symbols(dll)
        if symbols is None:
            return None  # It is reported as damaged.
        if name not in symbols.exports:
            return dll, shown(name)
        target = symbols.exports[name]
        if target is None:
            return None
        library = target[0]
        link = inventory.search.link((dll, scope.root), library, thorough=False)
        further = scope.loaded.get(library) or link.found or link.meant
        if further is None:
            lost = shown(name) + os.fsencode(f" (forwarded to {library}, which is missing)")
            return None if inventory.is_from_host(library) else (dll, lost)
        dll, name = further, target[1]
    return dll, shown(name) + b" (forwarded in a circle)"


def vc_runtime(inventory: Inventory, scopes: Sequence[Scope]) -> str | None:
    """The redistributable must be as new as the newest tools that built a file which uses it."""
    newest: dict[int, tuple[int, ...]] = {}
    for scope in scopes:
        for symbols in filter(None, map(inventory.dll_symbols, scope.new)):
            for entry, _ in symbols.imports:
                if match := _VC_RUNTIME.fullmatch(entry.library):
                    major = int(match[1])
                    floor = knowledge.first_vc_runtime(entry.library) or (major, 0)
                    built = symbols.linker_version if symbols.linker_version[0] == major else floor
                    newest[major] = max(newest.get(major, floor), floor, built)
    return " and ".join("{}.{}".format(*v) for v in sorted(newest.values(), reverse=True)) or None


def long_paths(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    seen = set()
    for scope in scopes:
        for path in filter(inventory.is_judged, scope.new):
            least = _SHORTEST_ROOT + _length(inventory.name(path))
            # Where a wheel file is unpacked for the check says nothing, and `\\?\` lifts the limit.
            is_placed = not (inventory.is_unpacked(path) or path.startswith("\\\\?\\"))
            length = _length(path) if is_placed else least
            package = inventory.catalog.owner(path) or path
            if length > _LONGEST_PATH and package not in seen:
                seen.add(package)
                is_certain = sys.platform == "win32" or least > _LONGEST_PATH
                yield inventory.finding(
                    "path-too-long",
                    scope.severity if is_certain else mildest(scope.severity, "warning"),
                    f"The path of {inventory.describe(path)} has {length} characters"
                    f"{' here' if is_placed else ' or more'}, and Windows loads no DLL beyond"
                    f" {_LONGEST_PATH}.",
                    "Install it in a shorter folder. For Bazel, set `--output_user_root=C:/b`.",
                    about=path,
                )


def _length(text: str) -> int:
    return len(text.encode("utf-16-le", errors="surrogatepass")) // 2


def on_path(inventory: Inventory, link: Link) -> str:
    """A sentence for those who have put the DLL's folder on PATH."""
    if link.by_name:
        return ""
    for folder in () if inventory.launcher else host.with_interpreter(None).library_path:
        if disk.isfile(inventory.search.path_in(folder, link.name)):
            return f" It is in {folder}, on PATH, but Python does not look there."
    return " A copy on PATH does not help, since Python does not look there."
