"""Finds the native files that a program carries but never uses, so an image can leave them out."""

from __future__ import annotations

import os
from collections.abc import Iterator

from torchld.graph.build import Graph
from torchld.graph.roles import Role
from torchld.runtime.formats.names import is_library_name
from torchld.sources.distributions import Distribution


def find_builds_for_other_releases(graph: Graph) -> Iterator[str]:
    """Yield each of a package's alternative builds that cannot load with the locked torch or CUDA.

    bitsandbytes, for example, has one library for each release of CUDA, and loads only one.
    """
    policy = graph.search.policy
    for scope in graph.scopes:
        lacks_cuda = any(
            need.is_missing and need.link.name in policy.cuda for need in scope.dependencies
        )
        unresolved = graph.unresolved.get(scope.root, ())
        lacks_symbols = any(not symbol.is_assumed for symbol in unresolved)
        cannot_load = lacks_cuda or (scope.framework and lacks_symbols)
        if cannot_load and graph.usages.most_important_usage([scope.root]).variants:
            yield scope.root


def find_unreferenced_libraries(graph: Graph, answers: dict[str, bool]) -> list[str]:
    """Return the libraries that nothing refers to.

    No file links or opens such a library. Its name occurs neither in its own wheel, nor in a wheel
    that requires that one.

    `answers` caches whether a wheel names a library, and gets each new answer. A caller can keep it
    for as long as the wheels stay the same. It holds nothing about the user's own projects.
    """
    candidates = {  # For each library, the wheels that might load it.
        path: [owner, *graph.requirements.dependents(owner)]
        for path, owner in _find_unlinked_libraries(graph)
    }
    for wheel in graph.catalog:  # Go wheel by wheel, so that each wheel's Python is read once.
        known = {} if wheel.is_from_a_folder else answers
        for path in [path for path, wheels in candidates.items() if wheel in wheels]:
            question = f"{wheel} {graph.catalog.display_name(path)}"
            if question not in known:
                known[question] = _mentions_library(graph, wheel, path)
            if known[question]:
                del candidates[path]
    usages = {path: graph.usages.direct_usage(path) for path in candidates}
    return [path for path, usage in usages.items() if usage.role > Role.USED and not usage.variants]


def _mentions_library(graph: Graph, wheel: Distribution, library: str) -> bool:
    """Tell whether a wheel's Python or native code contains the name of a library."""
    term = _search_term(os.path.basename(library))
    for path in graph.files.owned_by(wheel):
        may_open_it = graph.binding.opens_libraries(path) and path != library
        if may_open_it and graph.strings.contains(path, term):
            return True
    return graph.packages.mentions(wheel, term)


def _find_unlinked_libraries(graph: Graph) -> Iterator[tuple[str, Distribution]]:
    """Yield each library that no file links or is known to open, with its wheel."""
    needed = {need.link.name for scope in graph.scopes for need in scope.dependencies}
    needed.update(name for path in graph.files.paths for name in graph.search.needed(path))
    for path, header in graph.files.headers.items():
        name = os.path.basename(path)
        owner = graph.catalog.find_owner(path)
        is_library = is_library_name(name) and not graph.binding.is_extension(path)
        if owner and is_library and needed.isdisjoint([name, header.soname]):
            yield path, owner


def _search_term(file_name: str) -> str:
    """Return the part of a library's name that any code which opens the library must contain.

    Code often builds a plugin's name from a prefix, as in `nvshmem_transport_%s`. So a name with
    several underscores loses its last part.
    """
    stem = file_name.partition(".so")[0].removeprefix("lib")
    if stem.count("_") > 1:
        return stem.rpartition("_")[0] + "_"
    return stem


def measure_unused_image_cuda(graph: Graph) -> int:
    """Return the size in bytes of the image's own CUDA libraries, if the program loads none.

    The result is 0 if the program loads any of them, or if the target is not an image.
    """
    host = graph.target.host
    policy = graph.search.policy
    used = (path for scope in graph.scopes for path in scope.host_files)
    if not (host and host.root) or any(path in policy.cuda for path in used):
        return 0
    total = 0
    for folder, _, names in os.walk(host.root):
        for name in names:
            path = f"{folder}/{name}"
            if path in policy.cuda and path not in policy.driver and not os.path.islink(path):
                total += os.path.getsize(path)
    return total
