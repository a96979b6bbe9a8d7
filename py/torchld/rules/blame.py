"""Decides from the wheels' metadata who should have supplied a missing library or symbol.

A wheel *promises* a library if its RECORD lists the file, or if one of its requirements is known to
ship it. A requirement is *lost* if the lock does not have it, and the user has not said that it was
left out on purpose.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld.graph import knowledge
from torchld.graph.build import Graph
from torchld.graph.requirements import required_projects
from torchld.rules.faults import Blame
from torchld.runtime.formats.names import fold_case
from torchld.runtime.model import folders
from torchld.runtime.model.links import Link
from torchld.runtime.model.policy import HostLibraries
from torchld.sources import overrides
from torchld.sources.distributions import Distribution
from torchld.sources.install import Override
from torchld.targets import known_hosts

# auditwheel, delvewheel and torchvision put such a hash into the name of each library they copy.
_VENDOR_HASH = re.compile(r"[-.][0-9a-f]{8}([0-9a-f]{24})?[-.]")
# `pip freeze` and pip-compile leave these projects out of a lock.
_NEVER_LOCKED = ("pip", "setuptools", "wheel", "distribute", "argparse", "wsgiref")


def blame_for_library(graph: Graph, link: Link) -> Blame:
    """Decide who should have supplied the library that a link does not get."""
    if link.locked_path or link.untrusted:
        return Blame.NOBODY  # The library is locked, but the file cannot reach it.
    if _is_promised(graph, link):
        return Blame.PROMISE
    if find_wheel_with_same_copy(graph, link):
        return Blame.NOBODY
    if is_vendored(link.name) or belongs_in_own_wheel(graph, link):
        return Blame.VENDOR
    policy = graph.search.policy
    comes_from_wheels = link.name in policy.cuda or policy.framework_shipping(link.name)
    if graph.target.inspects_host_files or comes_from_wheels or _comes_from_conda(graph, link):
        return Blame.NOBODY
    if link.by_name:
        host_may_have_it = known_hosts.is_commonly_packaged(link.name)
    else:
        host_may_have_it = known_hosts.may_be_linked(link.name)
    return Blame.HOST if host_may_have_it else Blame.NOBODY


def blame_for_symbols(graph: Graph, path: str, provider: Distribution | None) -> Blame:
    """Decide who is to blame if the distribution `provider` lacks symbols that a file needs."""
    is_required = graph.requirements.requires(graph.catalog.find_owner(path), provider)
    return Blame.PROMISE if is_required else Blame.NOBODY


def is_vendored(library: str) -> bool:
    """Tell whether a name has a hash, as `libblas-86127935.so.3` does. No host has such a file."""
    has_hash = _VENDOR_HASH.search(library.partition(".so")[0] + ".")
    return bool(has_hash) and not known_hosts.is_commonly_packaged(library)


def find_wheel_with_same_copy(graph: Graph, link: Link) -> Distribution | None:
    """Return a required wheel that has its own copy of a missing library with a hashed name.

    The loader does not search for a library that is loaded already. So the file works if that wheel
    is imported first, as NumPy is before SciPy.
    """
    owner = graph.catalog.find_owner(link.needed_by)
    if not (owner and is_vendored(link.name)):
        return None
    for wheel in graph.requirements.all_dependencies(owner):
        if link.name in map(os.path.basename, graph.files.owned_by(wheel)):
            return wheel
    return None


def find_pruned_wheel(graph: Graph, link: Link) -> Distribution | None:
    """Return the wheel whose RECORD lists the library, although the file is gone.

    The wheel of the file that needs the library is tried first, and then those that it requires.
    """
    owner = graph.catalog.find_owner(link.needed_by)
    for wheel in (owner, *graph.catalog):
        if not (wheel and wheel.missing_libraries):
            continue
        is_gone = any(
            fold_case(os.path.basename(path)) == link.name for path in wheel.missing_libraries
        )
        if is_gone and (owner in (None, wheel) or graph.requirements.requires(owner, wheel)):
            return wheel
    return None


def find_wheel_with_other_version(graph: Graph, link: Link) -> Distribution | None:
    """Return a required wheel that has the library, but only under another version number.

    CUDA's libraries are left out. One wheel often has a plugin for each release of CUDA, so another
    version of such a library is no sign of a wrong wheel.
    """
    if link.name in graph.search.policy.cuda:
        return None
    owner = graph.catalog.find_owner(link.needed_by)
    for name in graph.files.find_other_versions(link.name):
        for path in graph.search.sharing.copies(name):
            wheel = graph.catalog.find_owner(path)
            if graph.requirements.requires(owner, wheel):
                return wheel
    return None


def find_requirement_for_library(
    graph: Graph, link: Link, cuda: int | None
) -> tuple[Requirement, Distribution] | None:
    """Return the requirement that is known to bring in a library, and the wheel that has it."""
    owner = graph.catalog.find_owner(link.needed_by)
    requirements = graph.requirements
    if known := requirements.find_requirement_providing(
        link.name, owner, cuda, graph.search.policy
    ):
        return known
    loss = graph.search.find_loss(link)
    if loss and loss.kind == "wheel":
        for requirer in graph.catalog:
            if requirer.location != loss.promised_by:
                continue
            for requirement in requirements.not_installed(requirer):
                if required_projects([requirement]) == (loss.project,):
                    return requirement, requirer
    if owner and (provider := find_wheel_with_other_version(graph, link)):
        for requirer in (owner, *requirements.all_dependencies(owner)):
            if unmet := requirements.unmet_by(provider, requirer):
                return unmet, requirer
    return None


def belongs_in_own_wheel(graph: Graph, link: Link) -> bool:
    """Tell whether a manylinux wheel was meant to ship a library, even if hosts package it too.

    There are four signs. The wheel has no native file left, it has the same library under a longer
    version number, it has another library of the same release, or the library is named after the
    wheel's project.
    """
    owner = graph.catalog.find_owner(link.needed_by)
    if not (owner and owner.promised_glibc) or link.name in graph.search.policy.host:
        return False
    own_files = graph.files.owned_by(owner)
    if not own_files:
        return link.name not in graph.search.policy.cuda
    if link.by_name:
        return False
    own_names = [os.path.basename(path) for path in own_files]
    return (
        any(name.startswith(f"{link.name}.") for name in own_names)
        or any(_are_from_one_release(name, link.name) for name in own_names)
        or link.name.lower().startswith(f"lib{owner.name}.")
    )


def _are_from_one_release(one: str, other: str) -> bool:
    """Tell whether two libraries evidently belong together, as libpdf.so.2.6 and libpdfcpp.so.2.6.

    Their names start with the same three letters after `lib`, and they have the same version. A
    version of only one number is too common to show anything.
    """
    one_stem, _, version = one.partition(".so.")
    other_stem, _, other_version = other.partition(".so.")
    return "." in version and version == other_version and one_stem[:6] == other_stem[:6]


def _comes_from_conda(graph: Graph, link: Link) -> bool:
    """Tell whether a conda package was built against conda's copy of a library, not a host's."""
    owner = graph.catalog.find_owner(link.needed_by)
    is_known = knowledge.find_conda_package_shipping(link.name) or graph.files.find_other_versions(
        link.name
    )
    return bool(owner and owner.is_conda and is_known)


def _is_promised(graph: Graph, link: Link) -> bool:
    """Tell whether a RECORD, or a requirement that the lock does not meet, promises the library."""
    loss = graph.search.find_loss(link)
    if loss and loss.kind != "release":
        return True
    if find_pruned_wheel(graph, link) or find_wheel_with_other_version(graph, link):
        return True
    owner = graph.catalog.find_owner(link.needed_by)
    cuda = knowledge.cuda_release(link.name)
    known = graph.requirements.find_requirement_providing(
        link.name, owner, cuda, graph.search.policy
    )
    if not known:
        return False
    requirement, requirer = known
    installed = graph.catalog.find_distribution(requirement.name)
    is_own_requirement = requirer == owner or graph.requirements.requires(owner, requirer)
    return is_own_requirement and not (installed and installed.satisfies(requirement))


def lost_requirements(graph: Graph, owner: Distribution) -> list[Requirement]:
    """Return the requirements of a wheel that are not locked, and not left out on purpose.

    The user can leave a requirement out with `exclude`, with an override in the lock, or by listing
    its libraries under `host-libraries`.
    """
    absent = graph.requirements.not_installed(owner)
    if not absent:
        return []
    if any(not name for name, _ in graph.install.unchecked):
        return []  # A lock's entry with no project name, such as `-e .`, may be any project.
    declared = set(_NEVER_LOCKED)
    for wheel in graph.catalog:
        declared.update(wheel.excluded.wheels)
    for override in _overrides(graph):
        if override.required_by in ("*", owner.name):
            declared.add(override.project)
    if "*" in declared:
        return []
    lost = [
        requirement for requirement in absent if canonicalize_name(requirement.name) not in declared
    ]
    return _drop_supplied_by_host(graph, owner, lost)


def find_lost_requirements_for_library(
    graph: Graph, link: Link
) -> tuple[Distribution | None, list[Requirement]]:
    """Return a wheel, and those of its lost requirements that may have had a missing library.

    This is a guess, for a library that no project is known to ship. The first candidate is the
    wheel of the file that needs the library. If no host is likely to have the library, the wheels
    that this wheel requires are candidates too. With no guess, the result is `(None, [])`.
    """
    policy = graph.search.policy
    library = link.name
    owner = graph.catalog.find_owner(link.needed_by)
    is_known = (
        library in policy.host
        or policy.project_shipping(library)
        or policy.framework_shipping(library)
    )
    if not owner or is_known or link.locked_path or is_vendored(library):
        return None, []
    candidates = [owner]
    if not known_hosts.is_commonly_packaged(library):
        candidates += graph.requirements.all_dependencies(owner)
    for requirer in candidates:
        # The libraries in NVIDIA's wheels are all known, so such a wheel cannot have this one.
        lost = [
            requirement
            for requirement in lost_requirements(graph, requirer)
            if not _nvidia_library_globs(graph, requirement)
        ]
        if lost:
            return requirer, lost
    return None, []


def _overrides(graph: Graph) -> Iterator[Override]:
    """Yield the overrides of the lock, and those that were recorded for any venv in the install."""
    yield from graph.install.overrides
    for root in graph.install.roots:
        prefix = folders.wheel_data_folder(root)
        if prefix and folders.is_prefix(prefix):
            yield from overrides.from_venv(prefix)


def _drop_supplied_by_host(
    graph: Graph, owner: Distribution, lost: list[Requirement]
) -> list[Requirement]:
    """Drop each project that `host-libraries` names, by its name or by one of its libraries."""
    search = graph.search
    user_globs = (*search.policy.host_libraries.globs, *graph.target.declared_libraries.globs)
    if not (lost and user_globs):
        return lost
    allowed = HostLibraries(user_globs)
    host_links = [
        (path, library)
        for path in graph.files.owned_by(owner)
        for library in search.needed(path)
        if library in allowed and library not in search.roots.libraries
    ]
    supplied_projects = {
        loss.project
        for loss in search.requirements.missing_for(owner.location)
        if loss.project in allowed
        or any(search.losses.ships(loss, library) for _, library in host_links)
    }

    def is_supplied(requirement: Requirement) -> bool:
        if canonicalize_name(requirement.name) in supplied_projects:
            return True
        for glob in _nvidia_library_globs(graph, requirement):
            sample_name = f"{glob.rstrip('.*')}.so.0"
            if sample_name in allowed:
                return True
            if any(fnmatchcase(user_glob.lower(), glob) for user_glob in user_globs):
                return True
        return False

    # An RPATH that leads nowhere shows that the host's library used to come from a wheel. If only
    # one wheel is lost, it must be that one.
    if len(lost) == 1 and any(search.dead_rpath_entries(path) for path, _ in host_links):
        return []
    return [requirement for requirement in lost if not is_supplied(requirement)]


def _nvidia_library_globs(graph: Graph, requirement: Requirement) -> list[str]:
    """Return globs, in lower case, for the NVIDIA libraries that a requirement brings in."""
    project = canonicalize_name(requirement.name)
    return [
        glob
        for glob, shipper in graph.search.policy.shippers.items()
        if shipper.is_named(project) or shipper.extra in requirement.extras
    ]
