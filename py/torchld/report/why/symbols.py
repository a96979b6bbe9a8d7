"""Explains a symbol or a symbol version: who needs it, and who has it or should have it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from torchld.graph.build import Graph
from torchld.graph.systems.glibc import GlibcBinding
from torchld.graph.systems.interface import INTERPRETER, UnresolvedSymbol
from torchld.graph.systems.windows import WindowsBinding
from torchld.report.why.findings import Explanation, format_list
from torchld.report.why.mangling import find_matching_symbols

_MAX_OVERLOADS = 5


def explain_symbol(graph: Graph, text: str, preferred: Collection[str] = ()) -> list[Explanation]:
    """Explain a symbol, which may be mangled or not. The `preferred` files are listed first."""
    paths = _all_files(graph, preferred)
    users_by_symbol: dict[bytes, list[str]] = {}
    for path in paths:
        for name in dict.fromkeys(_referenced_symbols(graph, path)):
            users_by_symbol.setdefault(name, []).append(path)
    # ELF tools write a symbol's version after an @. In Microsoft's names, an @ is part of the name.
    unversioned = text if text.startswith("?") else text.partition("@")[0]
    exact = unversioned.encode(errors="replace")
    if exact in users_by_symbol or _defining_files(graph, exact, paths):
        names = [exact]
    else:
        names = find_matching_symbols(unversioned, users_by_symbol)
        if not names:
            names = find_matching_symbols(unversioned, _defined_symbols(graph, paths))
        # If some of the overloads are missing, those are the ones that the user asks about.
        missing = {symbol.name for symbols in graph.unresolved.values() for symbol in symbols}
        names = [name for name in names if name in missing] or names
    found = [
        _explain_exact_symbol(graph, name, users_by_symbol.get(name, []), paths)
        for name in sorted(names)
    ]
    if len(found) > _MAX_OVERLOADS:
        more = f"{len(found) - _MAX_OVERLOADS} more symbols have that name."
        found[_MAX_OVERLOADS:] = [Explanation([f"{more} Give the parameters to choose one."])]
    return found


def explain_version(graph: Graph, name: str, preferred: Collection[str] = ()) -> list[Explanation]:
    """Explain a symbol version, such as GLIBC_2.34. The `preferred` files are listed first."""
    binding = graph.binding
    if not isinstance(binding, GlibcBinding):
        return []
    users_by_library: dict[str, list[str]] = {}
    for path in _all_files(graph, preferred):
        table = binding.tables.read(path)
        if not table:
            continue
        for version in table.needed_versions.values():
            if version.name == name and graph.search.roots.is_locked(path):
                users_by_library.setdefault(version.library, []).append(path)
    found = []
    for library, users in users_by_library.items():
        is_locked = library in graph.search.roots.libraries
        whose = "a wheel's" if is_locked else "the host's"
        lines = [f"{name} is a symbol version that {whose} {library} must have"]
        lines += format_list("Needed by:", map(graph.catalog.named_file, users))
        found.append(Explanation(lines, shows_a_cause=not is_locked, libraries=[library]))
    return found


def _all_files(graph: Graph, preferred: Collection[str]) -> list[str]:
    """Return the wheels' native files and the host's files that they load, `preferred` first."""
    loaded = (path for scope in graph.scopes for path in scope.new_members)
    paths = dict.fromkeys([*loaded, *graph.files.headers])
    return sorted(paths, key=lambda path: path not in preferred)


def _referenced_symbols(graph: Graph, path: str) -> Iterator[bytes]:
    """Yield the names of the symbols that a file takes from other files."""
    binding = graph.binding
    if isinstance(binding, WindowsBinding):
        if dll := binding.tables.read(path):
            for _, names in dll.imports:
                # A DLL can also import by number, and such an import has no name.
                yield from (name for name in names if isinstance(name, bytes))
    elif isinstance(binding, GlibcBinding) and (table := binding.tables.read(path)):
        yield from (reference.name for reference in table.references)


def _defined_symbols(graph: Graph, paths: Sequence[str]) -> set[bytes]:
    """Return the names of all the symbols that these files define."""
    binding = graph.binding
    if isinstance(binding, WindowsBinding):
        dlls = filter(None, map(binding.tables.read, paths))
        return {name for dll in dlls for name in dll.exports if isinstance(name, bytes)}
    assert isinstance(binding, GlibcBinding)
    tables = filter(None, map(binding.tables.read, paths))
    return {name for table in tables for name in table.definitions}


def _defining_files(graph: Graph, symbol: bytes, paths: Sequence[str]) -> list[str]:
    return [path for path in paths if graph.binding.defines(path, os.fsdecode(symbol))]


def _explain_exact_symbol(
    graph: Graph, symbol: bytes, users: Sequence[str], paths: Sequence[str]
) -> Explanation:
    """Explain one symbol. `users` are the files that need it, and `paths` are all the files."""
    name = symbol.decode(errors="replace")
    definers = _defining_files(graph, symbol, paths)
    failures = {
        path: unresolved
        for path in users
        for unresolved in graph.unresolved.get(path, ())
        if unresolved.name == symbol and not (unresolved.is_unchecked or unresolved.is_assumed)
    }

    def list_files(heading: str, files: Iterable[str]) -> list[str]:
        return format_list(heading, (_describe_file(graph, path) for path in files))

    if failures:
        lines = [f"{name} is missing", *list_files("Needed by:", failures)]
        lines += format_list("Expected in:", _expected_providers(graph, failures.values()))
        lines += list_files("Defined by a file that is not used for it:", definers)
        return Explanation(lines, shows_a_cause=True, symbols=[name])

    missing_libraries = []
    other_definers = []
    if definers:
        used = min(definers, key=lambda path: not _is_loaded_with(graph, path, users))
        lines = [f"{name} is defined by {_describe_file(graph, used)}", f"  at {used}"]
        other_definers = [path for path in definers if path != used]
    else:
        # A versioned symbol does not count as unresolved while its whole library is missing.
        missing_libraries = _missing_libraries(graph, users)
        source = "a missing library" if missing_libraries else "the host or from Python"
        lines = [f"{name} is in no wheel, so it must come from {source}"]
    lines += list_files("Needed by:", users) or ["No native file needs it."]
    lines += list_files("Also defined by:", other_definers)
    lines += format_list("Missing libraries of those files:", missing_libraries)
    return Explanation(
        lines, shows_a_cause=bool(missing_libraries), libraries=missing_libraries, symbols=[name]
    )


def _describe_file(graph: Graph, path: str) -> str:
    is_host_file = any(path in scope.host_files for scope in graph.scopes)
    return f"the host's {path}" if is_host_file else str(graph.catalog.named_file(path))


def _expected_providers(graph: Graph, symbols: Iterable[UnresolvedSymbol]) -> Iterator[str]:
    """Name the files that should have had these symbols, where that is known for sure."""
    for symbol in symbols:
        if symbol.library == INTERPRETER:
            yield "the Python interpreter"
        elif symbol.library and not symbol.is_guess:
            yield _describe_file(graph, symbol.library)


def _is_loaded_with(graph: Graph, definer: str, users: Sequence[str]) -> bool:
    """Tell whether the first of the files that need a symbol can get it from `definer`."""
    if not users:
        return False
    scopes = (scope for scope in graph.scopes if users[0] in scope.new_members)
    return any(definer in (*scope.members, *scope.global_files) for scope in scopes)


def _missing_libraries(graph: Graph, paths: Sequence[str]) -> list[str]:
    """Return the names of the missing libraries that these files link."""
    links = (need.link for scope in graph.scopes for need in scope.dependencies if need.is_missing)
    names = (link.name for link in links if not link.by_name and link.needed_by in paths)
    return list(dict.fromkeys(names))
