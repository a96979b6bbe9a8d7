"""Finds host libraries that are loaded in place of locked ones, or that supply CUDA."""

from __future__ import annotations

import os
from collections.abc import Iterator

from torchld.graph.build import Graph
from torchld.graph.roles import Role
from torchld.rules.faults import Fault, Mitigation
from torchld.rules.fixes import Advice, Fix, UseLauncher
from torchld.runtime.model.links import Link
from torchld.runtime.model.search import Search


def find_faults(graph: Graph) -> Iterator[Fault]:
    yield from _found_by_search(graph)
    yield from _found_in_ld_preload(graph)


def _found_by_search(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each locked or CUDA library for which the loader finds the host's copy."""
    search = graph.search
    target = graph.target
    for scope in graph.scopes:
        for need in scope.dependencies:
            link = need.link
            if need.provider not in scope.host_files:
                continue
            if link.locked_path in scope.host_files:
                continue  # One of the host's libraries finds another through its own RUNPATH.
            is_cuda = link.name in search.policy.cuda and link.name not in target.declared_libraries
            if not (link.locked_path or is_cuda):
                continue
            route, fix = describe_route(search, link)
            mitigations = frozenset([Mitigation.ANOTHER_COPY_LOADS])
            # A user who names a host, and locks no such library, has chosen the host's copy.
            mitigations |= Mitigation.DECLARED.when(target.host and not link.locked_path)
            mitigations |= Mitigation.NOT_USED.when(scope.role > Role.USED)
            locked = graph.catalog.named_file(link.locked_path) if link.locked_path else None
            yield Fault(
                "host-library" if link.locked_path else "host-library/unlocked",
                (fix,),
                graph.catalog.named_file(link.needed_by),
                needed_library=link.name,
                facts={"route": route, "locked": locked},
                group=link.name,
                mitigations=mitigations,
                dedupe_keys=(link.name,),
            )


def _found_in_ld_preload(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each locked library whose name a file in LD_PRELOAD has taken."""
    search = graph.search
    target = graph.target
    if not target.preloads:
        return
    for scope in graph.scopes:
        needs = ((path, name) for path in scope.new_locked_members for name in search.needed(path))
        for path, name in needs:
            loaded = scope.loaded.get(name)
            if not (loaded and loaded in scope.host_files and loaded in target.preloads):
                continue
            locked = search.link((path,), name, thorough=True).locked_path
            if not locked:
                continue
            route, fix = describe_preload_route(loaded)
            launcher_refuses = target.has_launcher and search.sharing.must_be_used(locked)
            yield Fault(
                "host-library",
                (fix,),
                graph.catalog.named_file(path),
                needed_library=name,
                facts={"route": route, "locked": graph.catalog.named_file(locked)},
                group=name,
                affected_files=(path,),
                mitigations=Mitigation.ANOTHER_COPY_LOADS.when(not launcher_refuses),
                dedupe_keys=(name,),
            )


def describe_preload_route(path: str) -> tuple[str, Fix]:
    """Return a phrase that names a host file in LD_PRELOAD, and the fix that keeps it out."""
    fix = Advice(f"Take {path} out of LD_PRELOAD.")
    return f"the host's {path}, reached through LD_PRELOAD", fix


def describe_route(search: Search, link: Link) -> tuple[str, Fix]:
    """Return a phrase that says how the loader gets to a host file, and the fix that stops it."""
    folder = os.path.dirname(str(link.loader_path))
    steps = search.steps(link.chain, link.name)
    source = next((step.source for step in steps if step.folder == folder), "its path")
    is_on_library_path = source == "LD_LIBRARY_PATH"
    fix: Fix
    if link.locked_path:
        fix = UseLauncher(or_drop_folder=folder if is_on_library_path else None)
    elif is_on_library_path:
        fix = Advice(f"Take {folder} off LD_LIBRARY_PATH.")
    else:
        fix = Advice("Lock a wheel that has it, or update the host.")
    return f"the host's {link.loader_path}, reached through {source}", fix
