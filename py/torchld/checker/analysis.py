"""Reads an install into the values that the rules take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torchld.binaries.elf_symbols import Symbols
from torchld.binaries.pe_symbols import DllSymbols
from torchld.checker import gpu_builds, scopes
from torchld.checker.imports.packages import Packages
from torchld.checker.native_texts import NativeTexts
from torchld.checker.requirements import Requirements
from torchld.checker.roles import Roles
from torchld.checker.severities import Severity
from torchld.checker.symbol_tables import SymbolTables
from torchld.checker.systems import interpreter_api
from torchld.checker.systems.glibc import GlibcRules
from torchld.checker.systems.interface import SystemRules
from torchld.checker.systems.windows import WindowsRules
from torchld.inputs import editables, native_files
from torchld.inputs.catalog import Catalog
from torchld.inputs.install import Install
from torchld.runtime.model import windows
from torchld.runtime.model.links import SearchPath
from torchld.runtime.model.policy import HostLibraries
from torchld.runtime.model.search import Search
from torchld.runtime.model.settings import LaunchSettings
from torchld.settings import Settings
from torchld.targets import choice
from torchld.targets.real_hosts import RealHost
from torchld.targets.target import Target


@dataclass(frozen=True)
class Tables:
    """Checks of installs that have files in common may share one."""

    elf: SymbolTables[Symbols] = field(default_factory=lambda: SymbolTables(Symbols))
    pe: SymbolTables[DllSymbols] = field(default_factory=lambda: SymbolTables(DllSymbols))


@dataclass(frozen=True)
class Analysis:
    """No rule gets the whole of it. `rules.faults` hands each the values that it reads."""

    install: Install
    search: Search
    catalog: Catalog
    files: native_files.NativeFiles
    target: Target
    requirements: Requirements
    system: SystemRules
    severities: Mapping[str, Severity]  # By `scopes.importance`.
    scopes: Sequence[scopes.Scope]
    packages: Packages
    texts: NativeTexts
    roles: Roles
    gpu_builds: Sequence[gpu_builds.GpuBuild]


def analyse(
    install: Install,
    host: RealHost | None,
    settings: Settings,
    tables: Tables,
    *,
    launch: LaunchSettings | None,
) -> Analysis:
    """`launch` has the settings that the program's launcher will get, if it has one.

    Without a `host` and without a launcher, this machine's own libraries take part.
    """
    launcher = launch is not None
    install = editables.added_to(install)
    roots, policy = install.all_roots(), settings.policy()
    if launch:
        policy = policy._replace(host_libraries=HostLibraries(launch.host_libraries))
    catalog = Catalog(roots, dict.fromkeys(install.conda_prefixes))
    paths = native_files.candidates(install, roots)
    system = choice.system(install, settings.platform, catalog, policy, paths)
    search = system.search(
        roots, policy, choice.host(system, install, policy, host, has_launcher=launcher)
    )
    files = native_files.select(paths, system, search, catalog)
    target = choice.target(system, install, settings, catalog, files, host, has_launcher=launcher)
    search = search.on(search.host._replace(markers=target.markers))
    if launch and not search.can_add_folders:
        start = system.plan_start(search, launch.strategy)
        listed = SearchPath.of((*start.private, *start.exported))
        search = search.with_search_path(listed._replace(has_all=start.has_all_shared))
    requirements = Requirements(catalog, target.markers)
    packages = Packages(roots, catalog, files, requirements, target)
    texts = NativeTexts()
    rules: SystemRules
    if system is windows.SYSTEM:
        rules = WindowsRules(search, catalog, target, tables.pe, install.unpacked)
    else:
        python = interpreter_api.exports(install.python, search, tables.elf)
        rules = GlibcRules(
            search, catalog, files, target, tables.elf, packages, texts, requirements, python
        )
    severities = scopes.importance(search, files, rules.is_extension)
    loads = scopes.cover(search, files, target, severities)
    roles = Roles(loads, search, catalog, files, requirements, packages, rules)
    values = (install, search, catalog, files, target, requirements, rules, severities, loads)
    return Analysis(
        *values, packages, texts, roles, gpu_builds.read(search, catalog, files, target)
    )
