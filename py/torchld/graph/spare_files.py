"""Finds the native files that a program carries and has no use for."""

from __future__ import annotations

import os
from collections.abc import Iterator

from torchld.graph.build import Graph
from torchld.graph.roles import Role
from torchld.runtime.formats.names import is_library_name
from torchld.sources.distributions import Distribution


def for_other_releases(graph: Graph) -> Iterator[str]:
    """Those of a package's several builds that do not load with the locked torch or CUDA."""
    policy = graph.search.policy
    for scope in graph.scopes:
        lacks_cuda = any(x.is_missing and x.link.name in policy.cuda for x in scope.needs)
        lacks_symbols = any(not x.is_assumed for x in graph.unresolved.get(scope.root, ()))
        is_misfit = lacks_cuda or (scope.framework and lacks_symbols)
        if is_misfit and graph.usages.of([scope.root]).builds:
            yield scope.root


def never_named(graph: Graph, answers: dict[str, bool]) -> list[str]:
    """No file links or opens them, and neither their wheel nor one that requires it names them.

    `answers` says whether a wheel names a library, and gets each new answer. A caller can keep it
    while the wheels stay the same. It has nothing about the user's own projects.
    """
    users = {
        path: [owner, *graph.requirements.dependents(owner)] for path, owner in _unlinked(graph)
    }
    for user in graph.catalog:  # So that the Python of each is read once.
        known = {} if user.is_from_a_folder else answers
        for path in [each for each in users if user in users[each]]:
            if (question := f"{user} {graph.catalog.name(path)}") not in known:
                known[question] = _names(graph, user, path)
            if known[question]:
                del users[path]
    usages = {path: graph.usages.own(path) for path in users}
    return [path for path, usage in usages.items() if usage.role > Role.USED and not usage.builds]


def _names(graph: Graph, user: Distribution, library: str) -> bool:
    """Tell whether a wheel's Python or native code has the name of a library."""
    clue = _clue(os.path.basename(library))
    openers = (x for x in graph.files.of(user) if graph.binding.opens_libraries(x))
    is_opened = any(each != library and graph.strings.has(each, clue) for each in openers)
    return is_opened or graph.packages.mentions(user, clue)


def _unlinked(graph: Graph) -> Iterator[tuple[str, Distribution]]:
    asked = {need.link.name for scope in graph.scopes for need in scope.needs}
    asked.update(name for path in graph.files.paths for name in graph.search.needed(path))
    for path, header in graph.files.headers.items():
        name, owner = os.path.basename(path), graph.catalog.owner(path)
        is_library = is_library_name(name) and not graph.binding.is_extension(path)
        if owner and is_library and asked.isdisjoint([name, header.soname]):
            yield path, owner


def _clue(name: str) -> str:
    """A plugin's name is often built from its start, as in `nvshmem_transport_%s`."""
    stem = name.partition(".so")[0].removeprefix("lib")
    return stem.rpartition("_")[0] + "_" if stem.count("_") > 1 else stem


def cuda_of_the_image(graph: Graph) -> int:
    """The bytes of its libraries of CUDA, if the program takes none of them."""
    host, policy = graph.target.host, graph.search.policy
    taken = (path for scope in graph.scopes for path in scope.host_files)
    if not (host and host.root) or any(path in policy.cuda for path in taken):
        return 0
    paths = (f"{top}/{name}" for top, _, names in os.walk(host.root) for name in names)
    found = (x for x in paths if x in policy.cuda and x not in policy.driver)
    return sum(os.path.getsize(path) for path in found if not os.path.islink(path))
