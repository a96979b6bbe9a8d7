"""Works out how a native file comes to be loaded, and so what the user loses if it does not load.

The evidence is the policy and the settings, what the real imports have shown, and the Python source
of the file's package. The report chooses a finding's severity from the result.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from torchld.graph import cuda_plugins
from torchld.graph.imports.guards import Reach
from torchld.graph.imports.modules import module_name_from_path
from torchld.graph.imports.packages import Packages
from torchld.graph.imports.program import ProgramImports
from torchld.graph.imports.trace import TracedLoad
from torchld.graph.observed import Observed
from torchld.graph.requirements import TargetRequirements
from torchld.graph.roles import Role
from torchld.graph.scopes import Scope, find_linked_framework
from torchld.graph.systems.interface import Binding
from torchld.runtime.formats.names import is_extension_name
from torchld.runtime.model import policy
from torchld.runtime.model.search import Search
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution
from torchld.sources.native_files import NativeFiles

_ROLE_BY_REACH = {
    Reach.CERTAIN: Role.IMPORTED,
    Reach.MAYBE: Role.USED,
    Reach.LAZY: Role.OPTIONAL,
    Reach.GUARDED: Role.OPTIONAL,
}


class Variants(NamedTuple):
    """Alternative builds of one file, such as one for each CUDA. Their package loads one."""

    paths: tuple[str, ...]
    role: Role  # The role of whichever build the package chooses.


class Usage(NamedTuple):
    """How much a file matters, and why."""

    role: Role
    why_optional: str = ""  # A sentence for the report, if the role is OPTIONAL.
    is_listed: bool = False  # The settings or the policy list the file as optional.
    variants: Variants | None = None  # Set if the file is one of several alternative builds.


class Usages:
    """Works out a file's `Usage` only on demand, since that may mean reading a package's source."""

    def __init__(
        self,
        scopes: Sequence[Scope],
        search: Search,
        catalog: Catalog,
        files: NativeFiles,
        requirements: TargetRequirements,
        packages: Packages,
        binding: Binding,
        program: ProgramImports,
        observed: Observed | None = None,
    ) -> None:
        self._scopes = scopes
        self._search = search
        self._catalog = catalog
        self._files = files
        self._requirements = requirements
        self._packages = packages
        self._binding = binding
        self._program = program
        self._observed = observed or Observed()
        self.direct_usage = cache(self._direct_usage)

    def with_observed(
        self, scopes: Sequence[Scope], program: ProgramImports, observed: Observed
    ) -> Usages:
        """Return a new instance that takes the real imports into account."""
        return Usages(
            scopes,
            self._search,
            self._catalog,
            self._files,
            self._requirements,
            self._packages,
            self._binding,
            program,
            observed,
        )

    def most_important_usage(self, paths: Iterable[str]) -> Usage:
        """Return the most important usage among these files and all the files that need them."""
        affected = self.with_dependents(paths)
        names = map(self._search.roots.relative, affected)
        if any(map(self._search.policy.is_required, names)):
            return Usage(Role.REQUIRED)  # This answer needs no Python source to be read.
        usages = [self.direct_usage(path) for path in affected]
        # A library that nothing loads directly is there for the files that link it.
        known = [usage for usage in usages if usage.role != Role.UNKNOWN]
        return min(
            known or usages, key=lambda usage: (usage.role, usage.is_listed, bool(usage.variants))
        )

    def with_dependents(self, paths: Iterable[str]) -> list[str]:
        """Return the files, and all files that link or open one of them, directly or not."""
        found = list(paths)
        seen = set(found)
        for path in found:
            new = [other for other in self._dependents.get(path, ()) if other not in seen]
            seen.update(new)
            found += new
        return found

    @cached_property
    def _dependents(self) -> dict[str, dict[str, None]]:
        """For each library, the files that need it directly, as an ordered set."""
        dependents: dict[str, dict[str, None]] = {}
        for dependent, library in self._dependency_pairs():
            dependents.setdefault(library, {})[dependent] = None
        return dependents

    def _dependency_pairs(self) -> Iterator[tuple[str, str]]:
        """Yield each file together with each library that it cannot do without."""
        for scope in self._scopes:
            for path in scope.new_members:
                for name in self._search.needed(path):
                    if library := scope.loaded.get(name):
                        yield path, library
                for copy in self._files.hwcaps_copies.get(path, ()):
                    yield path, copy
            for link, provider, _, _ in scope.dependencies:
                if link.by_name and provider and not self._is_dispensable(link.needed_by, provider):
                    yield link.needed_by, provider

    def _is_dispensable(self, opener: str, library: str) -> bool:
        """Tell whether a library that is opened by name is delay-loaded, or declared optional."""
        header = self._search.header(opener)
        if header and os.path.basename(library).lower() in header.delayed:
            return True
        return self._catalog.display_name(library) in self._search.policy.optional_by_user

    def _direct_usage(self, path: str) -> Usage:
        """Return a file's own usage, without regard to the files that link it.

        What a real import has shown takes precedence over what the package's Python suggests.
        """
        usage = self._predict(path)
        observed = self._observed
        owner = self._find_wheel(path)
        is_declared_optional = (
            self._catalog.display_name(path) in self._search.policy.optional_by_user
        )
        if usage.role == Role.REQUIRED or is_declared_optional:
            return usage
        if path in observed.fatal_files:
            return Usage(Role.IMPORTED)
        if path in observed.tolerated_failures and owner:
            if usage.variants:
                role = max(usage.variants.role, Role.USED)
                return usage._replace(variants=usage.variants._replace(role=role))
            if usage.is_listed or find_linked_framework(self._search, path):
                return usage
            return Usage(Role.OPTIONAL, f"{owner.name} goes on without it if it does not load.")
        if usage.role > Role.IMPORTED and owner and self._is_imported_by_program(path, owner):
            return Usage(Role.IMPORTED)
        if usage.role == Role.UNKNOWN and path in observed.fully_bound:
            return Usage(Role.USED)
        return usage

    def _is_imported_by_program(self, path: str, owner: Distribution) -> bool:
        """Tell whether a module that the program imports is sure to load the file."""
        results = self._observed.results
        modules = [imported.module for imported in self._program.imports]
        if path not in self._observed.mapped:
            # The file was never loaded, so a module whose import has worked does not need it.
            modules = [name for name in modules if name not in results or results[name].failure]
        if self._is_described_by_policy(owner):
            return module_name_from_path(self._catalog.display_name(path)) in modules
        return self._packages.is_loaded_by(modules, path, owner)

    def _is_described_by_policy(self, wheel: Distribution) -> bool:
        """Tell whether a wheel is a framework, or only holds libraries for a framework.

        The policy says which of their files a framework loads. Tracing its Python takes seconds.
        """
        locked = (
            self._catalog.find_distribution(known.package)
            for known in self._search.policy.frameworks
        )
        frameworks = [framework for framework in locked if framework]
        if wheel in frameworks:
            return True
        is_required = any(self._requirements.requires(framework, wheel) for framework in frameworks)
        return is_required and not any(map(self._binding.is_extension, self._files.owned_by(wheel)))

    def _predict(self, path: str) -> Usage:
        """Predict a file's usage from the policy and from its package's Python."""
        name = self._search.roots.relative(path)
        active_policy = self._search.policy
        if active_policy.is_optional(name):
            if name in active_policy.optional_by_user:
                return Usage(Role.OPTIONAL, "The settings list it as optional.", is_listed=True)
            variants = self._variants_listed_in_policy(name)
            return Usage(Role.OPTIONAL, policy.why_optional(name), not variants, variants)
        header = self._search.header(path)
        owner = self._find_wheel(path)
        if active_policy.is_required(name) or (owner and self._is_broken_plugin_file(path, owner)):
            return Usage(Role.REQUIRED)
        if header and header.is_program and not is_extension_name(path):
            return Usage(Role.UNKNOWN)

        # A framework's own Python is not traced: it is vast, and the policy says what it loads.
        traced_wheel = None if active_policy.framework_holding(name) else owner
        if traced_wheel and (load := self._packages.find_load(path, traced_wheel)):
            return self._predict_from_load(path, traced_wheel, load)
        is_module = self._binding.is_extension(path)
        # A file that links a framework tends to fail late, with an error about something else.
        if find_linked_framework(self._search, path) and (
            is_module or path not in self._dependents
        ):
            return Usage(Role.REQUIRED)
        if (
            traced_wheel
            and is_module
            and self._packages.is_imported_by_dependents(path, traced_wheel)
        ):
            return Usage(Role.IMPORTED)
        return Usage(Role.USED if is_module or self._is_delay_loaded(path) else Role.UNKNOWN)

    def _predict_from_load(self, path: str, owner: Distribution, load: TracedLoad) -> Usage:
        """Predict the usage of a file that its package's Python was seen to load."""
        if load.variants:
            why = f"It is one of {len(load.variants)} builds that {owner.name} chooses among."
            return Usage(
                Role.OPTIONAL,
                why,
                variants=Variants(load.variants, _ROLE_BY_REACH[load.reach]),
            )
        reach = load.reach
        if reach == Reach.CERTAIN and self._was_imported_without(path, owner):
            reach = Reach.MAYBE
        # A file that links a framework tends to fail late, with an error about something else.
        if framework := find_linked_framework(self._search, path):
            locked = self._catalog.find_distribution(framework.package)
            is_for_another_release = locked and self._requirements.unmet_by(locked, owner)
            if reach <= Reach.MAYBE or is_for_another_release:
                return Usage(Role.REQUIRED)
            if reach == Reach.GUARDED:
                return Usage(Role.USED)  # The import goes on, but without the file's operators.
        if reach == Reach.CERTAIN:
            return Usage(Role.IMPORTED)
        if reach == Reach.MAYBE:
            is_imported = self._packages.is_imported_by_dependents(path, owner)
            return Usage(Role.IMPORTED if is_imported else Role.USED)
        if reach == Reach.LAZY:
            return Usage(Role.USED)
        return Usage(Role.OPTIONAL, f"{owner.name} goes on without it if it does not load.")

    def _was_imported_without(self, path: str, owner: Distribution) -> bool:
        """Tell whether a wheel was really imported, and did not load the file."""
        return owner in self._observed.imported_wheels and path not in self._observed.mapped

    def _variants_listed_in_policy(self, name: str) -> Variants | None:
        """Return the alternatives that a file is among, if the policy's `variants` list it."""
        for patterns in self._search.policy.variants:
            if name in patterns:
                paths = [
                    path
                    for path in self._files.headers
                    if self._catalog.display_name(path) in patterns
                ]
                return Variants(tuple(paths), Role.IMPORTED)
        return None

    def _find_wheel(self, path: str) -> Distribution | None:
        """Return the wheel whose Python may load a file.

        For a file of a conda package, that is the dist-info of the same name.
        """
        owner = self._catalog.find_owner(path)
        return self._catalog.find_distribution(owner.name) if owner and owner.is_conda else owner

    def _is_delay_loaded(self, path: str) -> bool:
        """Tell whether a file that is in use loads this library only when it first needs it."""
        needs = (need for scope in self._scopes for need in scope.dependencies if need.link.by_name)
        return any(need.provider == path and need.role == Role.USED for need in needs)

    def _is_broken_plugin_file(self, path: str, owner: Distribution) -> bool:
        """Tell whether a file links CUDA, and belongs to a CUDA plugin that cannot use the GPU."""
        broken = cuda_plugins.files_without_cuda(owner, self._scopes, self._search, self._files)
        return path in broken
