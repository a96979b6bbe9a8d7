"""Builds the `Graph` of an install on one target. The rules and the reports read that graph."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from torchld.formats.elf_symbols import Symbols
from torchld.formats.pe_symbols import DllSymbols
from torchld.graph import start
from torchld.graph.file_contents import EmbeddedStrings, SymbolTables
from torchld.graph.framework_builds import FrameworkBuilds
from torchld.graph.gpu_builds import GpuBuild, read_gpu_builds
from torchld.graph.imports.packages import Packages
from torchld.graph.imports.program import ProgramImports
from torchld.graph.observed import Observed, StartResult
from torchld.graph.requirements import TargetRequirements
from torchld.graph.roles import Role
from torchld.graph.scopes import Scope, assign_header_roles, plan_scopes
from torchld.graph.systems.glibc import GlibcBinding, read_interpreter_symbols
from torchld.graph.systems.interface import Binding, UnresolvedSymbol
from torchld.graph.systems.windows import WindowsBinding
from torchld.graph.usage import Usages
from torchld.graph.without_launcher import WithoutLauncher
from torchld.runtime.model import windows
from torchld.runtime.model.links import SearchPath
from torchld.runtime.model.policy import HostLibraries, Policy
from torchld.runtime.model.search import Search
from torchld.runtime.model.settings import LaunchSettings
from torchld.runtime.model.walk import soname
from torchld.settings import Settings
from torchld.sources import editables, native_files
from torchld.sources.catalog import Catalog
from torchld.sources.install import Install
from torchld.targets import choice
from torchld.targets.real_hosts import RealHost
from torchld.targets.target import Target

MissingSymbols = Mapping[str, Sequence[UnresolvedSymbol]]


@dataclass(frozen=True)
class SymbolCache:
    """The symbol tables that were read so far. Checks with files in common may share them."""

    elf: SymbolTables[Symbols] = field(default_factory=lambda: SymbolTables(Symbols))
    pe: SymbolTables[DllSymbols] = field(default_factory=lambda: SymbolTables(DllSymbols))


@dataclass(frozen=True)
class Graph:
    """Everything that a check knows about one install on one target.

    Libraries are resolved while the graph is built, and symbols when they are first needed. The
    Python source of packages is read only when a rule asks about it.
    """

    install: Install  # What is checked.
    target: Target  # Where it will run.
    catalog: Catalog  # The installed distributions, and which of them owns each file.
    files: native_files.NativeFiles  # The native files that are checked.
    requirements: TargetRequirements
    frameworks: FrameworkBuilds
    search: Search  # Finds libraries as the target's loader and the launcher would.
    binding: Binding  # Resolves symbols as the target's loader would.
    # How much each file matters to the program, judged by its header and the policy alone.
    header_roles: Mapping[str, Role]
    scopes: Sequence[Scope]  # The simulated loads. Together they cover every loadable file.
    resolve_symbols: Callable[[], MissingSymbols]  # It does its work only at the first call.
    gpu_builds: Sequence[GpuBuild]
    unreadable_gpu_code: Sequence[str]  # The paths of the files whose GPU code cannot be read.
    packages: Packages  # Answers questions about the Python source of distributions.
    strings: EmbeddedStrings
    usages: Usages  # Tells how much each file matters.
    without_launcher: WithoutLauncher  # Tells which libraries a package finds by its own means.
    start_obstacles: Sequence[start.StartObstacle]  # Empty unless the target is an image.
    program: ProgramImports  # What the user's own code imports.
    observed: Observed  # What happened in the sandbox. Empty until `with_observed` adds it.

    @property
    def unresolved(self) -> MissingSymbols:
        """The missing symbols, by the path of the file that needs them."""
        return self.resolve_symbols()


def build_graph(
    install: Install,
    host: RealHost | None,
    settings: Settings,
    tables: SymbolCache,
    *,
    launch: LaunchSettings | None,
) -> Graph:
    """Read an install's binaries, and resolve all their libraries.

    `launch` holds the settings that the program's launcher gets. If it is None, the program runs
    under plain Python, and is checked against this machine unless a `host` is given.
    """
    install = editables.add_editable_projects(install)
    roots = install.all_roots()
    policy = settings.policy()
    if launch:
        policy = policy._replace(host_libraries=HostLibraries(launch.host_libraries))
    catalog = Catalog(roots, dict.fromkeys(install.conda_prefixes))
    inspects_host_files = bool(host) or launch is None
    # A program that was built without the launcher can still start it, if torchld is locked.
    if install.has_launcher is False and not catalog.find_distribution("torchld"):
        launch = None

    # Choose the system, the files to check and the target.
    paths = native_files.find_candidates(install, roots, catalog)
    system = choice.choose_system(install, settings.platform, catalog, policy, paths)
    search = system.search(
        roots,
        policy,
        choice.build_host(system, install, policy, host, inspects_host_files=inspects_host_files),
    )
    files = native_files.select(paths, system, search, catalog)
    target = choice.build_target(
        system,
        install,
        settings,
        catalog,
        files,
        search,
        host,
        has_launcher=bool(launch),
        inspects_host_files=inspects_host_files,
    )
    search = search.with_host(search.host._replace(markers=target.markers))
    if launch and not search.can_add_folders:
        # Search the folders that the launcher would put on the search path at the start.
        plan = system.plan_start(search, launch.strategy)
        search_path = SearchPath.from_folders((*plan.private, *plan.exported))
        search = search.with_search_path(search_path._replace(has_all_shared=plan.has_all_shared))

    requirements = TargetRequirements(catalog, search.requirements)
    packages = Packages(roots, catalog, files, requirements, target)
    strings = EmbeddedStrings()
    binding: Binding
    if system is windows.SYSTEM:
        binding = WindowsBinding(search, catalog, target, tables.pe)
    else:
        python = read_interpreter_symbols(install.python, search, tables.elf)
        binding = GlibcBinding(
            search, catalog, files, target, tables.elf, packages, strings, requirements, python
        )

    # Resolve the libraries.
    header_roles = assign_header_roles(search, files, binding.is_extension)
    without_launcher = WithoutLauncher(install, search, catalog, packages, files, requirements)
    scopes = plan_scopes(search, files, target, header_roles, without_launcher)

    program = ProgramImports(install, settings.imports, roots, catalog, packages.modules)
    builds, unreadable_gpu_code = read_gpu_builds(search, catalog, files, target)
    usages = Usages(scopes, search, catalog, files, requirements, packages, binding, program)
    start_obstacles: Sequence[start.StartObstacle] = ()
    if host and host.root:
        start_obstacles = list(start.find_obstacles(host, install, search))
    return Graph(
        install=install,
        target=target,
        catalog=catalog,
        files=files,
        requirements=requirements,
        frameworks=FrameworkBuilds(catalog, files, requirements),
        search=search,
        binding=binding,
        header_roles=header_roles,
        scopes=scopes,
        resolve_symbols=cache(lambda: _find_missing_symbols(scopes, binding, policy)),
        gpu_builds=builds,
        unreadable_gpu_code=unreadable_gpu_code,
        packages=packages,
        strings=strings,
        usages=usages,
        without_launcher=without_launcher,
        start_obstacles=start_obstacles,
        program=program,
        observed=Observed(),
    )


def _find_missing_symbols(
    scopes: Sequence[Scope], binding: Binding, policy: Policy
) -> MissingSymbols:
    """Resolve the symbols of every file, other than those of the host's own runtime libraries."""
    unresolved = {}
    for scope in scopes:
        for path in scope.new_members:
            if path in scope.host_files and path in policy.host:
                continue
            if missing_symbols := list(binding.unresolved(scope, path)):
                unresolved[path] = missing_symbols
    return unresolved


def with_observed(graph: Graph, observed: Observed) -> Graph:
    """Return a graph in which what the real imports have shown replaces what was predicted."""
    graph = with_started_main(graph, observed.starts)
    if not observed.results:
        return replace(graph, observed=observed)
    corrected = [_with_observed_providers(graph, scope, observed) for scope in graph.scopes]
    usages = graph.usages.with_observed(corrected, graph.program, observed)
    unresolved = {}
    for path, symbols in graph.unresolved.items():
        if path in observed.mapped and observed.fully_bound.intersection(
            usages.with_dependents([path])
        ):
            # The file has really loaded with all its symbols. But on another processor the loader
            # may take a library from a `glibc-hwcaps` folder, so a symbol that such a copy lacks
            # still counts.
            tuned = {copy for copies in graph.files.hwcaps_copies.values() for copy in copies}
            untested = tuned - observed.mapped
            symbols = [symbol for symbol in symbols if symbol.library in untested]
        if symbols:
            unresolved[path] = symbols
    return replace(
        graph,
        scopes=corrected,
        usages=usages,
        resolve_symbols=lambda: unresolved,
        observed=observed,
    )


def with_started_main(graph: Graph, starts: Sequence[StartResult]) -> Graph:
    """Return a graph whose program includes the script or module that a real start would run.

    This takes the first start whose Python has the program's wheels on its import path.
    """
    for started in starts:
        if started.has_wheels:
            return replace(graph, program=graph.program.with_start(started))
    return graph


def library_name(search: Search, path: str) -> str:
    """Return the name by which a loaded file is asked for: its SONAME, or else its file name."""
    return soname(search, path) or os.path.basename(path)


def _with_observed_providers(graph: Graph, scope: Scope, observed: Observed) -> Scope:
    """Return a scope in which a library is no longer missing if the real import has found it.

    That happens when a package preloads the library, for example. A file of an unrelated wheel
    does not count, since the program may not import that wheel.
    """
    needs = []
    for need in scope.dependencies:
        if need.is_missing and need.link.needed_by in observed.mapped:
            owner = graph.catalog.find_owner(need.link.needed_by)
            related_wheels = [owner, *graph.requirements.all_dependencies(owner)] if owner else []
            for path in observed.mapped:
                if library_name(graph.search, path) != need.link.name:
                    continue
                if graph.catalog.find_owner(path) in related_wheels:
                    need = need._replace(provider=path, is_missing=False)
                elif graph.target.inspects_host_files and not graph.search.roots.is_locked(path):
                    # The host has supplied it, as when a wrapper script sets LD_LIBRARY_PATH.
                    need = need._replace(is_missing=False)
        needs.append(need)
    return replace(scope, dependencies=tuple(needs))
