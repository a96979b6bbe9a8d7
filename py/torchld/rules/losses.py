"""Tells the requirements that a lock has lost from those that were left out on purpose."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld.graph.build import Graph
from torchld.rules import blame
from torchld.runtime.model import folders
from torchld.runtime.model.links import Link
from torchld.runtime.model.policy import HostLibraries
from torchld.sources import overrides
from torchld.sources.distributions import Distribution
from torchld.sources.install import Override
from torchld.targets import known_hosts

# `pip freeze` and pip-compile leave these out of a lock.
_NEVER_LOCKED = ("pip", "setuptools", "wheel", "distribute", "argparse", "wsgiref")


def undeclared(graph: Graph, owner: Distribution) -> list[Requirement]:
    """Return the absent requirements of a wheel that the user has not accounted for."""
    absent = graph.requirements.absent(owner)
    if not absent or any(not name for name, _ in graph.install.unchecked):
        return []  # A source that the lock does not name, such as `-e .`, may be any project.
    declared = {*_NEVER_LOCKED, *(name for each in graph.catalog for name in each.excluded.wheels)}
    declared.update(x.project for x in _overrides(graph) if x.asker in ("*", owner.name))
    if "*" in declared:
        return []
    lost = [each for each in absent if canonicalize_name(each.name) not in declared]
    return _without_the_hosts(graph, owner, lost)


def behind(graph: Graph, link: Link) -> tuple[Distribution | None, list[Requirement]]:
    """Return the undeclared losses that may have a missing library, and the wheel that has them.

    This is for a library that no project is known to ship. The losses are those of the needer's
    wheel. If no host is likely to have the library, those of the wheels below it count too.
    """
    policy, name, owner = graph.search.policy, link.name, graph.catalog.owner(link.needer)
    is_known = name in policy.host or policy.shipper(name) or policy.framework_shipping(name)
    if owner and not (is_known or link.locked_path or blame.is_vendored(name)):
        below = [] if known_hosts.is_usual(name) else graph.requirements.closure(owner)
        for asker in (owner, *below):
            if lost := [x for x in undeclared(graph, asker) if not _nvidia_libraries(graph, x)]:
                return asker, lost
    return None, []


def _overrides(graph: Graph) -> Iterator[Override]:
    yield from graph.install.overrides
    for prefix in filter(None, map(folders.data_base, graph.install.roots)):
        if folders.is_prefix(prefix):
            yield from overrides.from_venv(prefix)


def _without_the_hosts(
    graph: Graph, owner: Distribution, lost: list[Requirement]
) -> list[Requirement]:
    """Drop each project that `host-libraries` names, by its name or by one of its libraries."""
    search = graph.search
    globs = (*search.policy.host_libraries.globs, *graph.target.users_libraries.globs)
    if not (lost and globs):
        return lost
    allowed = HostLibraries(globs)
    taken = [
        (path, name)
        for path in graph.files.of(owner)
        for name in search.needed(path)
        if name in allowed and name not in search.roots.libraries
    ]
    supplied = {
        each.project
        for each in search.requirements.lost(owner.location)
        if each.project in allowed or any(search.losses.ships(each, name) for _, name in taken)
    }

    def is_supplied(requirement: Requirement) -> bool:
        return canonicalize_name(requirement.name) in supplied or any(
            f"{glob.rstrip('.*')}.so.0" in allowed
            or any(fnmatchcase(x.lower(), glob) for x in globs)
            for glob in _nvidia_libraries(graph, requirement)
        )

    rest = [each for each in lost if not is_supplied(each)]
    # An RPATH that leads nowhere shows that the library used to come from a wheel.
    is_replaced = any(search.dead_ends(path) for path, _ in taken)
    return [] if is_replaced and len(lost) == 1 else rest


def _nvidia_libraries(graph: Graph, requirement: Requirement) -> list[str]:
    """Return globs, in lower case, for the libraries of NVIDIA's that a requirement brings in."""
    project = canonicalize_name(requirement.name)
    return [
        glob
        for glob, shipper in graph.search.policy.shippers.items()
        if shipper.is_named(project) or shipper.extra in requirement.extras
    ]
