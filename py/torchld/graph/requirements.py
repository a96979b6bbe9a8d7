"""Tells which distribution requires which on the target, and in what range of versions.

The runtime decides which requirements apply and which wheels are lost, so the launcher and the
check agree on that. This module adds the version ranges, which need the `packaging` library.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchld.graph import knowledge
from torchld.runtime.model import requirements
from torchld.runtime.model.policy import Policy
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution


def format_requirement(requirement: Requirement) -> str:
    """Return a requirement as one would write it in a requirements file, without its marker."""
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}{requirement.specifier}"


def required_projects(required: Iterable[Requirement]) -> tuple[str, ...]:
    """Return the normalised project names of requirements, in order and without duplicates."""
    return tuple(dict.fromkeys(canonicalize_name(requirement.name) for requirement in required))


class ProvidingExtra(NamedTuple):
    """An extra that would install a missing library."""

    pin: str  # As `name[extra]`.
    project: str  # The project in the extra that has the library.


class TargetRequirements:
    """The requirements of the installed distributions that apply on the target.

    `installed` is the runtime's account of them, which the launcher uses too.
    """

    def __init__(self, catalog: Catalog, installed: requirements.InstalledRequirements) -> None:
        self._catalog = catalog
        self._installed = installed
        self.declared_by = cache(self._declared_by)
        self.not_installed = cache(self._absent)
        self.all_dependencies = cache(self._closure)

    def _declared_by(self, distribution: Distribution) -> list[Requirement]:
        """Return what a distribution requires, also through extras that it asks of others."""
        return _parse_requirements(self._installed.required_by(distribution.location))

    def _absent(self, distribution: Distribution) -> list[Requirement]:
        """Return a distribution's requirements that are not installed, even as conda packages."""
        lost = self._installed.missing_for(distribution.location)
        if not lost or self._catalog.is_from_conda(distribution):
            return []
        conda_packages = self._catalog.conda_packages
        return _parse_requirements(
            requirement for requirement in lost if requirement.project not in conda_packages
        )

    def mismatched(self, dependent: Distribution) -> list[tuple[Requirement, Distribution]]:
        """Return each requirement that the installed release does not satisfy, with that release.

        A distribution that conda or the system's package manager has installed is trusted.
        """
        mismatches = []
        for requirement in self.declared_by(dependent):
            installed = self._catalog.find_distribution(requirement.name)
            if installed and not installed.satisfies(requirement):
                mismatches.append((requirement, installed))
        if mismatches and requirements.is_system_package(dependent.location):
            return []
        return mismatches

    def unmet_by(self, installed: Distribution, dependent: Distribution) -> Requirement | None:
        """Return the requirement of `dependent` that `installed` does not satisfy, if any."""
        for requirement in self.declared_by(dependent):
            is_for_installed = canonicalize_name(requirement.name) == installed.name
            if is_for_installed and not installed.satisfies(requirement):
                return requirement
        return None

    def find_extra_providing(
        self, library: str, dependent: Distribution, cuda: int | None
    ) -> ProvidingExtra | None:
        """Return the smallest extra of `dependent` that would install a library that it needs.

        If no project is known to ship the library, look for an extra with another part of
        `dependent`. That is a project which is not installed, and is pinned to the same version.
        """
        known_project = knowledge.find_project_shipping(library)

        def provides_library(requirement: Requirement) -> bool:
            if known_project:
                return known_project.is_installed_by(requirement, cuda)
            has_same_version = str(requirement.specifier) == f"=={dependent.version}"
            return has_same_version and not self._catalog.find_distribution(requirement.name)

        candidates = []  # Each with the number of requirements that the extra adds.
        for extra in dependent.extras:
            added = _parse_requirements(self._installed.required_by(dependent.location, extra))
            for requirement in added:
                if provides_library(requirement):
                    pin = f"{dependent.name}[{extra}]"
                    candidates.append((len(added), ProvidingExtra(pin, requirement.name)))
        return min(candidates)[1] if candidates else None

    def find_requirement_providing(
        self, library: str, dependent: Distribution | None, cuda: int | None, policy: Policy
    ) -> tuple[Requirement, Distribution] | None:
        """Return the requirement that should install a library of NVIDIA's or of a framework.

        `dependent` is the distribution that needs the library. The result also has the distribution
        that declares the requirement, which may be another. An exact pin wins over a range.
        """
        known_project = knowledge.find_project_shipping(library)
        framework = policy.framework_shipping(library)

        def provides_library(requirement: Requirement, declarer: Distribution) -> bool:
            name = canonicalize_name(requirement.name)
            if not known_project:
                return bool(framework and name == framework.package)
            if known_project.extra in requirement.extras:
                # A requirement such as `cuda-toolkit[cublas]` counts only if it is not installed.
                return self._catalog.find_distribution(name) is None
            # Another wheel may require this library for another release of CUDA.
            return known_project.is_named(name, None if declarer == dependent else cuda)

        declarers = [dependent]
        if known_project:
            declarers += [
                self._catalog.find_distribution(known.package) for known in policy.frameworks
            ]
            declarers += self._catalog
        candidates = [
            (requirement, declarer)
            for declarer in declarers
            if declarer
            for requirement in self.declared_by(declarer)
            if provides_library(requirement, declarer)
        ]
        for requirement, declarer in candidates:
            if "==" in str(requirement.specifier):
                return requirement, declarer
        return candidates[0] if candidates else None

    def dependents(self, distribution: Distribution) -> list[Distribution]:
        """Return the distributions that require this one, directly or not."""
        return _find_reachable(
            distribution, lambda current: self._direct_dependents.get(current.name, ())
        )

    def _closure(self, distribution: Distribution) -> list[Distribution]:
        """Return the installed distributions that this one requires, directly or not."""
        return _find_reachable(distribution, self.direct_dependencies)

    def requires(self, dependent: Distribution | None, other: Distribution | None) -> bool:
        """Tell whether `dependent` requires `other`, directly or not."""
        return bool(dependent and other and other in self.all_dependencies(dependent))

    def direct_dependencies(self, distribution: Distribution) -> list[Distribution]:
        """Return the installed distributions that this one requires directly."""
        found = (
            self._catalog.find_distribution(requirement.name)
            for requirement in self.declared_by(distribution)
        )
        return [dependency for dependency in dict.fromkeys(found) if dependency]

    @cached_property
    def _direct_dependents(self) -> dict[str, list[Distribution]]:
        """For each project's name, the distributions that require that project directly."""
        dependents: dict[str, list[Distribution]] = {}
        for distribution in self._catalog:
            for dependency in self.direct_dependencies(distribution):
                dependents.setdefault(dependency.name, []).append(distribution)
        return dependents


def _parse_requirements(unparsed: Iterable[requirements.Requirement]) -> list[Requirement]:
    """Parse the runtime's requirements with their version ranges.

    Some old wheels have invalid ranges. Such a requirement counts as one on any version.
    """
    parsed = []
    for requirement in unparsed:
        for text in (" ".join(requirement.text.split()), requirement.project):
            with contextlib.suppress(InvalidRequirement, RecursionError):
                parsed.append(Requirement(text))
                break
    return parsed


def _find_reachable(
    start: Distribution, neighbours: Callable[[Distribution], Iterable[Distribution]]
) -> list[Distribution]:
    """Return the other distributions that `start` leads to, in breadth-first order."""
    queue = [start]
    seen = {start}
    for current in queue:
        for neighbour in neighbours(current):
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
    return queue[1:]
