"""Finds wheels that collide with each other, and locked projects that have no usable wheel."""

from __future__ import annotations

import os
from collections.abc import Iterator

from torchld.graph.build import Graph
from torchld.rules.faults import Fault, Mitigation
from torchld.rules.fixes import Advice, Waive
from torchld.runtime import disk
from torchld.runtime.formats.names import fold_case, is_dll_name, is_library_name
from torchld.sources import editables
from torchld.sources.catalog import NamedFile
from torchld.sources.distributions import Distribution


def find_faults(graph: Graph) -> Iterator[Fault]:
    yield from _uninstallable_projects(graph)
    yield from _colliding_wheels(graph)
    yield from _duplicate_distributions(graph)
    yield from _unchecked_projects(graph)


def find_competing_copies(graph: Graph, path: str) -> list[str]:
    """Return the libraries of other projects that have this file's name and would clash with it."""
    catalog = graph.catalog
    owner = catalog.find_owner(path)
    copies = []
    for other in graph.search.roots.libraries.get(fold_case(os.path.basename(path)), ()):
        other_owner = catalog.find_owner(other)
        if not other_owner or (owner and other_owner.name == owner.name):
            continue
        if catalog.is_shadowed(other_owner) or not disk.isfile(other):
            continue
        if graph.binding.duplicates_conflict(path, other):
            copies.append(other)
    return copies


def _colliding_wheels(graph: Graph) -> Iterator[Fault]:
    """Yield one fault for each pair of wheels that own the same path, or ship the same library."""
    catalog = graph.catalog
    providers = (need.provider for scope in graph.scopes for need in scope.dependencies)
    needed = dict.fromkeys(path for path in providers if path)
    collisions_by_pair: dict[frozenset[Distribution], list[tuple[str, str, Distribution]]] = {}
    # The libraries that are needed come first, so that the finding names one of those.
    for path in dict.fromkeys([*needed, *graph.files.paths]):
        owners = catalog.claimants(path)
        copies = find_competing_copies(graph, path) if path in needed else []
        if len(owners) > 1:
            kind = "overwritten-file"
            loser = owners[1]
        elif owners and copies and (other_owner := catalog.find_owner(copies[0])):
            kind = "duplicate-library/dll" if is_dll_name(path) else "duplicate-library"
            loser = other_owner
        else:
            continue
        pair = frozenset((owners[0], loser))
        collisions_by_pair.setdefault(pair, []).append((path, kind, loser))
    for collisions in collisions_by_pair.values():
        path, kind, loser = collisions[0]
        winner = catalog.claimants(path)[0]
        fix = Advice(f"Keep only one of {winner.name} and {loser.name}, and install it again.")
        names = tuple(fold_case(os.path.basename(other)) for other, _, _ in collisions)
        yield Fault(
            kind, (fix,), catalog.named_file(path), facts={"other": loser}, dedupe_keys=names
        )


def _duplicate_distributions(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each project that has two different builds on the import path.

    This looks only at wheels that each have a folder of their own, since it is normal for a venv to
    hide a package of the system.
    """
    frameworks = [framework.package for framework in graph.search.policy.frameworks]

    def library_names(wheel: Distribution) -> set[str]:
        files = graph.search.roots.listing(os.path.dirname(wheel.location)).files
        return set(filter(is_library_name, map(os.path.basename, files)))

    for hidden in graph.catalog.shadowed():
        first = graph.catalog.find_distribution(hidden.name)
        if not (
            first and first.has_own_root and hidden.has_own_root and graph.files.owned_by(first)
        ):
            continue
        if first.version != hidden.version or library_names(first) != library_names(hidden):
            fix = f"Depend on just one {first.name}. In Bazel, take all wheels from one hub."
            yield Fault(
                "duplicate-distribution",
                (Advice(fix),),
                NamedFile("", first),
                facts={"other": hidden},
                mitigations=Mitigation.NOT_USED.when(first.name not in frameworks),
            )


def _unchecked_projects(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each project that would have to be built before it could be checked."""
    for name, why in graph.install.unchecked:
        owner = graph.catalog.find_distribution(name)
        if owner is not None and owner.tags:
            continue  # Another PATH argument has its wheel.
        fixes = (
            Advice("Build its wheel, and pass that wheel to the check as another PATH argument."),
            Waive("not-checked", owner.name if owner else "", "it is pure Python"),
        )
        yield Fault("not-checked", fixes, NamedFile("", owner), facts={"why": why})
    for owner in filter(editables.has_unknown_finder, graph.catalog):
        fix = Advice(
            "Pass the native files of its build to the check as more PATH arguments, or check its"
            " wheel."
        )
        facts = {"why": f"{owner} is an editable install that is built as it is imported"}
        yield Fault("not-checked", (fix,), NamedFile("", owner), facts=facts)


def _uninstallable_projects(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each project, or whole lock, that cannot be installed on the target."""
    for name, why in graph.install.uninstallable:
        owner = graph.catalog.find_distribution(name)
        if owner is None:
            fix = Advice(
                "Lock again for this target, or choose another with --python and --platform."
            )
            yield Fault("cannot-install", (fix,), facts={"why": why})
        elif not owner.tags:  # Otherwise another PATH argument has its wheel.
            text = f"Lock a release of {name} that has a wheel for this target."
            fixes = (
                Advice(text, newer=(name,), older=(name,)),
                Waive("cannot-install", name, "you build it from source"),
            )
            yield Fault("cannot-install", fixes, NamedFile("", owner), facts={"why": why})
