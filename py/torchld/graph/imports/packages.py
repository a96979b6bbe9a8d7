"""Answers the rules' questions about a distribution's Python source.

A cheap search for a string usually comes first. An import is traced only if that search has a hit.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from torchld.graph.imports import conditions, names
from torchld.graph.imports.guards import Reach
from torchld.graph.imports.modules import Module, Modules, module_name_from_path, read_source
from torchld.graph.imports.trace import Trace, TracedLoad
from torchld.graph.requirements import TargetRequirements
from torchld.runtime.model.roots import Roots
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution
from torchld.sources.native_files import NativeFiles
from torchld.targets.target import Target

# How many bytes of source to read for one import. A limit loses little, since a package tends to
# import its native files and other wheels early.
_BRIEF_BUDGET = 200 << 10
_THOROUGH_BUDGET = 3 << 20
_UNLIMITED_BUDGET = 1 << 40
_MAX_MENTIONS = 30  # How many of the modules that mention a file are traced further.
_IMPORTS_FFI = re.compile(r"(?m)^[ \t]*(from +|import +([\w. ]+, *)*)(ctypes|cffi|_cffi_backend)\b")


class AbsentModule(NamedTuple):
    """A module that is imported, but is not installed."""

    name: str
    importer: Module  # The module that imports it.


class Packages:
    """Searches and traces the Python source of an install's distributions, and caches the work."""

    def __init__(
        self,
        roots: Roots,
        catalog: Catalog,
        files: NativeFiles,
        requirements: TargetRequirements,
        target: Target,
    ) -> None:
        self.modules = Modules(roots, catalog)
        self._roots = roots
        self._files = files
        self._requirements = requirements
        self._platform_values = conditions.platform_values(target.markers)
        self.uses_name = cache(self._uses_name)
        self.uses_ffi = cache(self._uses_ffi)
        self.loads_native_code = cache(self._loads_native_code)
        self._own_trace = cache(self._trace_own_import)
        self._dependents_trace = cache(self._trace_with_dependents)
        self._modules_trace = cache(self._trace_modules)
        self._modules_mentioning = cache(self._find_modules_mentioning)
        self._ctypes_code = cache(self._read_ctypes_code)
        self._lowercase_sources = lru_cache(1)(self._read_lowercase_sources)

    def find_load(self, path: str, owner: Distribution) -> TracedLoad | None:
        """Return how a distribution's Python loads one of its files, or None if that is unseen."""
        module = self._module_name(path)
        if module in self.modules.modules_to_import(owner):
            return TracedLoad(Reach.CERTAIN)
        if os.path.basename(path).startswith("__init__."):
            term = names.stem(module)
        else:
            folder = os.path.dirname(path)
            neighbours = (
                other for other in self._native_paths(owner) if os.path.dirname(other) == folder
            )
            term = names.search_term(path, neighbours)
        if not self._modules_mentioning(owner, term):
            return None
        load = self._find_load_within(path, owner, term, _THOROUGH_BUDGET)
        if load is None or load.variants or load.reach in (Reach.CERTAIN, Reach.GUARDED):
            return load
        if self._own_trace(owner, _THOROUGH_BUDGET).is_cut_short:
            # The source that was not read may load the file more surely.
            return self._find_load_within(path, owner, term, _UNLIMITED_BUDGET)
        return load

    def _find_load_within(
        self, path: str, owner: Distribution, term: str, budget: int
    ) -> TracedLoad | None:
        """Look for a file's load in its wheel's import, and then in the modules that mention it."""
        trace = self._own_trace(owner, budget)
        module = self._module_name(path)
        mentioning_term = self._modules_mentioning(owner, term)
        load = _load_in_trace(trace, path, module, owner)
        if load and load.reach == Reach.CERTAIN:
            return load
        # The modules that have the file's whole name are few, and usually give the answer.
        for candidates in (self._modules_mentioning(owner, names.stem(path)), mentioning_term):
            _trace_later_uses(trace, sorted(candidates, key=len)[:_MAX_MENTIONS])
            if load := _load_in_trace(trace, path, module, owner):
                break
        return load

    def is_imported_as_module(self, path: str, owner: Distribution) -> bool:
        """Tell whether a package loads a file with `import`, rather than as a plain library."""
        module = self._module_name(path)
        if self.modules.modules_to_import(owner) == [module]:
            return True
        name = re.escape(module.rpartition(".")[2].lower().encode())
        statement = re.compile(rb"import\b(?:[\w ,.]*|\s*\([^)]*)\b%s\b|\b%s import" % (name, name))
        sources = (text for text in self._lowercase_sources(owner).values() if name in text)
        if not (any(map(statement.search, sources)) and self.find_load(path, owner)):
            return False
        return module in self._own_trace(owner, _THOROUGH_BUDGET).imports

    def preloads(self, distribution: Distribution, library: str) -> bool:
        """Tell whether a package loads a library through `ctypes`, as torch and RAPIDS do."""
        return f"{library.partition('.so')[0]}.so" in self._ctypes_code(distribution)

    def is_imported_by_dependents(self, path: str, owner: Distribution) -> bool:
        """Tell whether importing a wheel, and the wheels that require it, is sure to load a file.

        The result is False if no wheel requires it.
        """
        if not self._requirements.dependents(owner):
            return False
        load = _load_in_trace(self._dependents_trace(owner), path, self._module_name(path), owner)
        return load == TracedLoad(Reach.CERTAIN)

    def is_loaded_by(self, modules: Sequence[str], path: str, owner: Distribution) -> bool:
        """Tell whether importing these modules is sure to fail if a native file does not load."""
        if not modules:
            return False
        wheels = [owner, *self._requirements.dependents(owner)]
        top_names = frozenset(name for wheel in wheels for name in self.modules.top_names(wheel))
        relevant = tuple(name for name in modules if name.partition(".")[0] in top_names)
        if not relevant:
            return False
        trace = self._modules_trace(relevant, top_names, owner)
        load = _load_in_trace(trace, path, self._module_name(path), owner)
        return load == TracedLoad(Reach.CERTAIN)

    def absent_modules(self, distribution: Distribution) -> list[AbsentModule]:
        """Return the modules that a distribution's code imports, but that are not installed.

        A module counts only if its absence is sure to break the import of the distribution, or of
        a wheel that requires the distribution.
        """
        own_names = self.modules.top_names(distribution)
        return [
            AbsentModule(name, importer)
            for name, (reach, importer) in self._dependents_trace(distribution).absent.items()
            if reach == Reach.CERTAIN and importer.name.partition(".")[0] in own_names
        ]

    def surely_imports(self, distribution: Distribution, module: str) -> bool:
        """Tell whether a distribution's import fails if another wheel's module does not load."""
        if not self.mentions(distribution, module):
            return False
        reach = self._own_trace(distribution, _THOROUGH_BUDGET).imports.get(module)
        return bool(reach and reach.module == Reach.CERTAIN)

    def needed_modules(self, distribution: Distribution, modules: Sequence[str]) -> list[str]:
        """Return those of the modules that a distribution or a dependent needs for its import."""
        wheels = [distribution, *self._requirements.dependents(distribution)]
        if not modules:
            return []
        return _needed_in_trace(self._trace_distributions(wheels, _UNLIMITED_BUDGET), modules)

    def needed_by_scripts(self, paths: Iterable[str], modules: Sequence[str]) -> dict[str, str]:
        """Map each of the modules to the first script that cannot run without it, if any."""
        if not modules:
            return {}
        trace = Trace(self.modules, self._platform_values, (), should_enter=bool)
        scripts: dict[str, str] = {}
        for path in paths:
            trace.run_script(path, _UNLIMITED_BUDGET)
            scripts = dict.fromkeys(_needed_in_trace(trace, modules), path) | scripts
        return scripts

    def mentions(self, distribution: Distribution, text: str) -> bool:
        """Tell whether a text occurs anywhere in a distribution's Python, ignoring case."""
        return bool(self._modules_mentioning(distribution, text.lower()))

    def _uses_name(self, distribution: Distribution, name: str) -> bool:
        """Tell whether the wheel's code uses a name. A comment or a docstring does not count."""
        files = dict(self.modules.walk(distribution))
        for module in self._modules_mentioning(distribution, name.lower()):
            for statement in self.modules.parse(files[module]).body:
                if any(name in vars(node).values() for node in ast.walk(statement)):
                    return True
        return False

    def may_make_global(self, distribution: Distribution) -> bool:
        """Tell quickly whether a wheel may load a file with RTLD_GLOBAL.

        This reads only the likely places: the top-level packages, and those of their direct
        subpackages that hold a native file or are private.
        """
        native_names = [self._module_name(path) for path in self._files.owned_by(distribution)]

        def is_likely(package: str) -> bool:
            if "." not in package:
                return True
            has_native_file = any(name.startswith(f"{package}.") for name in native_names)
            return package.count(".") == 1 and (has_native_file or "._" in package)

        modules = self.modules.walk(distribution, is_likely)
        return any(
            "RTLD_GLOBAL" in read_source(path) for _, path in modules if path.endswith(".py")
        )

    def files_made_global(self, distribution: Distribution) -> list[str]:
        """Return the files that a distribution's import loads with RTLD_GLOBAL."""
        made_global = self._trace_distributions([distribution], _BRIEF_BUDGET).made_global
        return [
            path
            for path in self._files.owned_by(distribution)
            if path in made_global or self._module_name(path) in made_global
        ]

    def _loads_native_code(self, distribution: Distribution) -> bool:
        """Tell whether a wheel has native files, or its Python imports `ctypes` or cffi."""
        return bool(self._native_paths(distribution)) or self.uses_ffi(distribution)

    def _uses_ffi(self, distribution: Distribution) -> bool:
        """Tell whether a wheel's Python imports `ctypes` or cffi."""
        paths = (path for _, path in self.modules.walk(distribution) if path.endswith(".py"))
        sources = (text for text in map(read_source, paths) if "ctypes" in text or "cffi" in text)
        return any(map(_IMPORTS_FFI.search, sources))

    def _module_name(self, path: str) -> str:
        return module_name_from_path(self._roots.relative(path))

    def _native_paths(self, distribution: Distribution) -> list[str]:
        """Return a wheel's native files, including those that were pruned from the install."""
        return [*self._files.owned_by(distribution), *distribution.missing_library_paths]

    def _trace_own_import(self, distribution: Distribution, budget: int) -> Trace:
        return self._trace_distributions([distribution], budget)

    def _trace_with_dependents(self, distribution: Distribution) -> Trace:
        wheels = [distribution, *self._requirements.dependents(distribution)]
        return self._trace_distributions(wheels, _THOROUGH_BUDGET)

    def _trace_distributions(self, distributions: Sequence[Distribution], budget: int) -> Trace:
        """Trace each distribution's import, and look for loads of the first one's native files."""
        first = distributions[0]
        top_names = {name for wheel in distributions for name in self.modules.top_names(wheel)}
        trace = self._new_trace(first, top_names)
        for wheel in distributions:
            share = budget if wheel is first else budget // len(distributions)
            for name in self.modules.modules_to_import(wheel):
                trace.run(name, share)
        return trace

    def _trace_modules(
        self, modules: Sequence[str], top_names: frozenset[str], owner: Distribution
    ) -> Trace:
        """Trace the import of modules, and look for loads of the native files of `owner`."""
        trace = self._new_trace(owner, top_names)
        for name in modules:
            trace.run(name, _THOROUGH_BUDGET)
        return trace

    def _new_trace(self, owner: Distribution, top_names: Collection[str]) -> Trace:
        """Return a trace that watches a wheel's native files, and reads only the given packages."""
        return Trace(
            self.modules,
            self._platform_values,
            self._native_paths(owner),
            lambda module: module.partition(".")[0] in top_names,
        )

    def _read_ctypes_code(self, distribution: Distribution) -> str:
        """Return the joined source of those modules in the top-level packages that use `ctypes`."""
        modules = self.modules.walk(distribution, lambda package: "." not in package)
        sources = (read_source(path) for _, path in modules if path.endswith(".py"))
        return "\n".join(text for text in sources if "ctypes" in text)

    def _find_modules_mentioning(self, distribution: Distribution, term: str) -> list[str]:
        """Return the modules whose source contains a term, which must be in lower case."""
        encoded = os.fsencode(term)
        sources = self._lowercase_sources(distribution)
        return [name for name, text in sources.items() if encoded in text]

    def _read_lowercase_sources(self, distribution: Distribution) -> dict[str, bytes]:
        """Return the source of each of a wheel's modules in lower case, by the module's name."""
        modules = self.modules.walk(distribution)
        return {
            name: read_source(path).encode().lower()
            for name, path in modules
            if path.endswith(".py")
        }


def _trace_later_uses(trace: Trace, modules: Sequence[str]) -> None:
    """Extend a trace with what a user can do after the import: call or import these modules."""
    for name in modules:
        trace.run_functions(name)
    # A module that the package itself never imports is there for the package's users to import.
    for name in [module for module in modules if not trace.has_run(module)]:
        trace.run(name, _BRIEF_BUDGET, Reach.LAZY if name in trace.imports else Reach.MAYBE)
        trace.run_functions(name)


def _needed_in_trace(trace: Trace, modules: Sequence[str]) -> list[str]:
    """Return those of the modules whose absence would surely make the traced import fail."""
    imports = trace.imports
    return [name for name in modules if name in imports and imports[name].absent == Reach.CERTAIN]


def _load_in_trace(trace: Trace, path: str, module: str, owner: Distribution) -> TracedLoad | None:
    """Return the surest way in which a trace loads a file: as a library, or as `module`."""
    loads = []
    if path in trace.loads:
        loads.append(trace.loads[path])
    if reach := trace.imports.get(module):
        loads.append(
            TracedLoad(reach.absent if path in owner.missing_library_paths else reach.module)
        )
    return min(loads, key=TracedLoad.sort_key, default=None)
