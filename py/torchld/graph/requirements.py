"""Reads the wheels' own metadata for what should have been locked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld.graph import knowledge
from torchld.runtime.formats.names import library_stem
from torchld.runtime.model.policy import Policy
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution

_SHORT_WORD = 6  # Such as "python" and "nvidia", which tell nothing.


def pin_of(requirement: Requirement) -> str:
    """A requirement as one would write it in a requirements file, without its marker."""
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}{requirement.specifier}"


class Extra(NamedTuple):
    pin: str  # As `name[extra]`.
    project: str  # The one in it that has the library.


class Requirements:
    """Those that apply on the target."""

    def __init__(self, catalog: Catalog, markers: Mapping[str, str]) -> None:
        self._catalog, self._markers = catalog, markers
        # What a distribution asks for, also through the extras of others that it names.
        self.of = cache(self._of)
        self.closure = cache(self._closure)

    def absent(self, distribution: Distribution) -> list[Requirement]:
        return [each for each in self.of(distribution) if not self._catalog.named(each.name)]

    def unmet_by(self, installed: Distribution, asker: Distribution) -> Requirement | None:
        """The asker's requirement that this release does not satisfy, if it has one."""
        about = (r for r in self.of(asker) if canonicalize_name(r.name) == installed.name)
        return next((each for each in about if not installed.satisfies(each)), None)

    def extra_for(self, library: str, needer: Distribution, cuda: int | None) -> Extra | None:
        """The needer's smallest extra that would bring in a library."""
        shipper = knowledge.shipper(library)

        def ships(each: Requirement) -> bool:
            if shipper:
                return shipper.comes_with(each, cuda)
            return _is_named_for(each.name, library) and not self._catalog.named(each.name)

        found = [
            (len(added), Extra(f"{needer.name}[{extra}]", each.name))
            for extra in needer.extras
            if (added := self.of_extra(needer, extra))
            for each in filter(ships, added)
        ]
        return min(found)[1] if found else None

    def for_library(
        self, library: str, needer: Distribution | None, cuda: int | None, policy: Policy
    ) -> tuple[Requirement, Distribution] | None:
        """The requirement that would bring in a library, and whose it is. The tightest wins.

        A name is only a hint, so of two projects that are named for it, an absent one comes first.
        """
        shipper, framework = knowledge.shipper(library), policy.framework_shipping(library)

        def ships(requirement: Requirement, asker: Distribution) -> bool:
            name = canonicalize_name(requirement.name)
            if framework:
                return name == framework.package
            if shipper:
                if shipper.extra in requirement.extras:  # As of cuda-toolkit, if that is absent.
                    return self._catalog.named(name) is None
                # Another wheel may ask for this library of another CUDA release.
                return shipper.is_named(name, None if asker == needer else cuda)
            return _is_named_for(name, library)

        frameworks = (self._catalog.named(each.package) for each in policy.frameworks)
        below = self.closure(needer) if needer and not (shipper or framework) else []
        askers = [needer, *frameworks, *self._catalog] if shipper else [needer, *below]
        found = [(r, asker) for asker in askers if asker for r in self.of(asker) if ships(r, asker)]
        absent = [each for each in found if not (shipper or self._catalog.named(each[0].name))]
        return min(absent or found, key=lambda x: "==" not in str(x[0].specifier), default=None)

    def dependents(self, distribution: Distribution) -> list[Distribution]:
        """Those that require it, directly or not."""
        return _reached(distribution, lambda each: self._askers.get(each.name, ()))

    def _closure(self, asker: Distribution) -> list[Distribution]:
        """The locked ones that it requires, directly or not."""
        return _reached(asker, self.locked)

    def requires(self, asker: Distribution | None, other: Distribution | None) -> bool:
        return bool(asker and other and other in self.closure(asker))

    def locked(self, asker: Distribution) -> list[Distribution]:
        return list(
            dict.fromkeys(filter(None, (self._catalog.named(r.name) for r in self.of(asker))))
        )

    def of_extra(self, asker: Distribution, extra: str) -> list[Requirement]:
        """What an extra adds."""
        return [each for each in self.of(asker, extra) if each not in self.of(asker)]

    @cached_property
    def _askers(self) -> dict[str, list[Distribution]]:
        askers: dict[str, list[Distribution]] = {}
        for asker in self._catalog:
            for each in self.locked(asker):
                askers.setdefault(each.name, []).append(asker)
        return askers

    def _of(self, asker: Distribution, own_extra: str = "") -> list[Requirement]:
        found, entries = [], [(asker, own_extra)]
        for distribution, extra in entries:
            for requirement in distribution.requirements(extra):
                if _applies(requirement, {**self._markers, "extra": extra}):
                    found.append(requirement)
                    if other := self._catalog.named(requirement.name):
                        extras = ((other, each) for each in sorted(requirement.extras))
                        entries += [entry for entry in extras if entry not in entries]
        return found


def _reached(
    start: Distribution, step: Callable[[Distribution], Iterable[Distribution]]
) -> list[Distribution]:
    found, seen = [start], {start}
    for each in found:
        found += (new := [other for other in dict.fromkeys(step(each)) if other not in seen])
        seen.update(new)
    return found[1:]


def _is_named_for(project: str, library: str) -> bool:
    """As mkl is for libmkl_core, and cmeel-octomap for liboctomap and liboctomath."""
    name, stem = canonicalize_name(project), library_stem(library).replace("_", "-")
    if f"-{stem}-" in f"-{name}-" or f"-lib{stem}-" in f"-{name}-" or stem.startswith(f"{name}-"):
        return True
    return any(len(word) > _SHORT_WORD and stem.startswith(word[:-1]) for word in name.split("-"))


def _applies(requirement: Requirement, markers: dict[str, str]) -> bool:
    try:
        return requirement.marker is None or requirement.marker.evaluate(markers)
    except (ValueError, KeyError, RecursionError):
        return False
