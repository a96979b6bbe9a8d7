"""Simulates the load of every native file, to find out which libraries are missing.

A file is judged in the scope of whatever loads it, never alone. It may rely on the RPATH of the
file that links it, on that file's symbols, or on what a framework's import has loaded before.
Each load is planned by `plan_load`, which the launcher uses too.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from torchld.graph.roles import Role
from torchld.graph.without_launcher import WithoutLauncher
from torchld.runtime import disk
from torchld.runtime.formats.names import fold_case
from torchld.runtime.model.links import Link
from torchld.runtime.model.load import LoadPlan, ProcessState, find_linked_frameworks, plan_load
from torchld.runtime.model.policy import Framework
from torchld.runtime.model.search import Search
from torchld.runtime.model.walk import lookup_scope
from torchld.sources.native_files import NativeFiles
from torchld.targets.target import Target

if TYPE_CHECKING:
    from torchld.runtime.model.load import ProcessKind


class Dependency(NamedTuple):
    """One library that one file needs, and the file that provides it."""

    link: Link
    provider: str | None  # None if the library is missing, or is left to the host.
    role: Role  # How much the library matters, judged by headers and the policy alone.
    is_missing: bool


@dataclass(frozen=True)
class Scope:
    """The files that are loaded together by one `dlopen`, or as one helper program."""

    plan: LoadPlan
    role: Role  # How much the root matters, judged by headers and the policy alone.
    opened_by: Link | None  # The request for the root, if native code opens it by name.
    framework: Framework | None  # The framework that has been imported before this load.
    # The plan's dependencies. One that is opened by name is here only if a new member opens it.
    dependencies: tuple[Dependency, ...]
    loaded: Mapping[str, str]  # The files in the process after the load, by each of their names.
    members: tuple[str, ...]  # The root, and all that it links directly or not.
    # The files that were loaded earlier, and whose symbols are global.
    global_files: tuple[str, ...]
    # The members that no earlier scope has. They are judged in this scope.
    new_members: tuple[str, ...]
    host_files: frozenset[str]  # The members and providers that belong to the host.

    @property
    def root(self) -> str:
        """The file that is opened or run."""
        return self.plan.file

    @property
    def new_locked_members(self) -> list[str]:
        """The files that are judged in this scope, without the host's."""
        return [path for path in self.new_members if path not in self.host_files]


def assign_header_roles(
    search: Search, files: NativeFiles, is_extension: Callable[[str], bool]
) -> dict[str, Role]:
    """Return a first estimate of each file's role, from its header and the policy alone.

    These roles decide the order of the loads. `usage` works out the final ones, for which it also
    reads how a package's Python reaches the file.
    """

    def estimate_role(path: str) -> Role:
        name = search.roots.relative(path)
        header = files.headers.get(path)
        if search.policy.is_optional(name):
            return Role.UNKNOWN
        if search.policy.is_required(name):
            return Role.REQUIRED
        if find_linked_framework(search, path):
            return Role.UNKNOWN if header and header.is_program else Role.REQUIRED
        return Role.USED if is_extension(path) else Role.UNKNOWN

    return {path: estimate_role(path) for path in files.paths}


def find_linked_framework(search: Search, path: str) -> Framework | None:
    """Return the first framework whose libraries a file links, if there is one."""
    for framework, _ in find_linked_frameworks(search, path, ProcessState().loaded):
        return framework
    return None


def dependency_role(search: Search, link: Link) -> Role:
    """Return how much a library matters to the file that needs it.

    A library is required if the file links it, or if the policy says by its exact name that the
    file opens it. One that matches only a glob in the policy may be absent.
    """
    dependent = search.roots.relative(link.needed_by)
    if not link.by_name or link.name in map(fold_case, search.policy.opened_by(dependent)):
        return Role.REQUIRED
    # On Windows, developers mark a DLL for delayed loading if only some features need it.
    return Role.USED if _is_delay_loaded(search, link) else Role.OPTIONAL


def _is_delay_loaded(search: Search, link: Link) -> bool:
    header = search.header(link.needed_by)
    return bool(header and link.name in header.delayed)


def plan_scopes(
    search: Search,
    files: NativeFiles,
    target: Target,
    roles: Mapping[str, Role],
    without_launcher: WithoutLauncher,
) -> list[Scope]:
    """Return scopes that together cover every file which is built for the target's processor.

    The scopes of the frameworks' imports come first. The others follow in the order of their roles.
    """
    paths = [path for path, header in files.headers.items() if header.machine == target.machine]
    simulator = _LoadSimulator(search, files, target, without_launcher)
    fresh_process = simulator.start_process()

    after_import: dict[str, _SimulatedProcess] = {}  # By the framework's package.
    framework_loads = []
    for framework in search.policy.frameworks:
        process = fresh_process._replace(framework=framework)
        for path in _files_loaded_by_import(search, framework, paths):
            scope, process = simulator.load(path, roles[path], process)
            framework_loads.append((scope, process))
            if search.roots.relative(path) in framework.global_loads:
                process = process._replace(global_files=process.global_files + scope.members)
        after_import[framework.package] = process
    scopes: list[Scope] = []
    for scope, process in framework_loads:
        scopes += simulator.follow_dlopens(scope, process)

    # Within a role, files that nothing links come first. Their scopes then cover their libraries.
    linked_names = {name for path in paths for name in search.needed(path)}
    paths.sort(key=lambda path: (roles[path], os.path.basename(path) in linked_names))
    for path in paths:
        if simulator.is_covered(path):
            continue
        process = fresh_process
        if not files.headers[path].is_program:
            containing = search.policy.framework_holding(search.roots.relative(path))
            if imported_first := containing or find_linked_framework(search, path):
                process = after_import[imported_first.package]
        scope, process = simulator.load(path, roles[path], process)
        scopes += simulator.follow_dlopens(scope, process)
    return scopes


def _files_loaded_by_import(
    search: Search, framework: Framework, paths: list[str]
) -> Iterator[str]:
    """Yield the files that importing a framework opens, in order, as its policy lists them."""
    for glob in framework.loads:
        matches = [path for path in paths if fnmatchcase(search.roots.relative(path), glob)]
        # A glob that ends in ".*" names an extension module, of which Python loads only one build.
        yield from matches[:1] if glob.endswith(".*") else matches


class _SimulatedProcess(NamedTuple):
    """The state of a process between two loads."""

    framework: Framework | None = None  # The framework that has been imported.
    loaded: Mapping[str, str] = {}  # The files in the process, by each of their names.
    global_files: tuple[str, ...] = ()  # The files whose symbols are global.
    prepared: frozenset[str] = frozenset()  # The package folders that earlier plans have prepared.

    def after(self, plan: LoadPlan) -> _SimulatedProcess:
        """Return the state once a plan has been carried out."""
        prepared = self.prepared | {plan.package} if plan.package else self.prepared
        return self._replace(loaded={**self.loaded, **plan.added}, prepared=prepared)


class _LoadSimulator:
    """Turns loads into scopes, and remembers which files the scopes have covered so far."""

    def __init__(
        self,
        search: Search,
        files: NativeFiles,
        target: Target,
        without_launcher: WithoutLauncher,
    ) -> None:
        self._search = search
        self._files = files
        self._target = target
        self._without_launcher = without_launcher
        self._covered: set[str] = set()  # Real paths.
        self._realpath = cache(self._find_real_path)
        self._real_folder = cache(disk.realpath)
        self._search_after_import = cache(
            lambda package: search.with_host(search.host._replace(imported=(package,)))
        )

    def start_process(self) -> _SimulatedProcess:
        """Return the process as it starts, with the host's LD_PRELOAD loaded and global."""
        process = _SimulatedProcess()
        for path in self._target.preloads:
            plan = plan_load(self._search, path, ProcessState(process.loaded.get), "plain")
            process = process.after(plan)
            preloaded = lookup_scope(self._search, path, process.loaded.get)
            process = process._replace(global_files=process.global_files + preloaded)
        return process

    def _find_real_path(self, path: str) -> str:
        """Do as `realpath` does, but resolve each folder only once."""
        if os.path.islink(disk.track(path)):
            return disk.realpath(path)
        folder, name = os.path.split(path)
        return os.path.join(self._real_folder(folder), name)

    def is_covered(self, path: str) -> bool:
        """Tell whether an earlier scope has a file, by this path or another."""
        return self._realpath(path) in self._covered

    def follow_dlopens(self, first: Scope, after_first: _SimulatedProcess) -> Iterator[Scope]:
        """Yield a scope, and then one for each library that is opened by name as a result."""
        pending = [(first, after_first)]
        for scope, process in pending:
            yield scope
            for need in scope.dependencies:
                path = need.provider
                if not (need.link.by_name and path) or self.is_covered(path):
                    continue
                role = need.role if _is_delay_loaded(self._search, need.link) else scope.role
                if self._search.roots.relative(path) in self._search.policy.optional_by_user:
                    role = Role.UNKNOWN
                # The library stays loaded, so the next one starts from the new state.
                opened, process = self.load(path, role, process, need.link)
                pending.append((opened, process))

    def load(
        self, root: str, role: Role, before: _SimulatedProcess, opened_by: Link | None = None
    ) -> tuple[Scope, _SimulatedProcess]:
        """Load one file into a process. Return the file's scope, and the process afterwards."""
        search = self._search
        header = search.header(root)
        is_program = bool(header and header.is_program)
        process_kind: ProcessKind = "plain"
        if self._target.has_launcher:
            process_kind = "helper" if is_program else "launcher"
        if before.framework and search.can_add_folders:
            search = self._search_after_import(before.framework.package)

        plan = self._plan(search, root, before, process_kind)
        opened_first: dict[str, str] = {}
        if not is_program:
            for path in self._files_python_opens_first(plan):
                earlier_plan = self._plan(search, path, before, process_kind)
                opened_first |= earlier_plan.added
                before = before.after(earlier_plan)
        if opened_first:
            plan = self._plan(search, root, before, process_kind)
        after = before.after(plan)

        linked = lookup_scope(search, root, after.loaded.get)
        # A file that Python opens first is judged in a scope of its own.
        new = tuple(
            path for path in linked if not (self.is_covered(path) or path in opened_first.values())
        )
        self._covered.update(map(self._realpath, new))
        needs = tuple(
            Dependency(
                link,
                provider,
                max(role, dependency_role(search, link)),
                is_missing=provider is None and not self._is_supplied_by_host(link),
            )
            for link, provider in plan.dependencies
            if not link.by_name or link.needed_by in new
        )
        host_files: frozenset[str] = frozenset()
        if self._target.inspects_host_files:
            used = (*linked, *(need.provider for need in needs))
            host_files = frozenset(path for path in used if path and not self._is_locked(path))
        scope = Scope(
            plan=plan,
            role=role,
            opened_by=opened_by,
            framework=before.framework,
            dependencies=needs,
            loaded=after.loaded,
            members=linked,
            global_files=before.global_files,
            new_members=new,
            host_files=host_files,
        )
        return scope, after

    def _plan(
        self, search: Search, root: str, before: _SimulatedProcess, process_kind: ProcessKind
    ) -> LoadPlan:
        state = ProcessState(
            before.loaded.get, before.prepared, self._without_launcher.loads_without_launcher
        )
        return plan_load(search, root, state, process_kind, exact=True)

    def _files_python_opens_first(self, plan: LoadPlan) -> list[str]:
        """Return the files that Python must have opened first for a plan to get its libraries.

        Each has the name of a missing library as its SONAME, but has another file name.
        """
        paths = []
        for link, provider in plan.dependencies:
            if provider or link.locked_path or link.by_name or self._is_supplied_by_host(link):
                continue
            path = self._without_launcher.find_by_soname(link)
            if path and path != plan.file:
                paths.append(path)
        return paths

    def _is_supplied_by_host(self, link: Link) -> bool:
        """Tell whether the host supplies a library, and the launcher allows the host's copy.

        The launcher may refuse that copy if its settings differ from the check's.
        """
        if not self._target.supplies(link.name):
            return False
        return not (self._target.has_launcher and self._search.is_refused(link))

    def _is_locked(self, path: str) -> bool:
        return path in self._files.headers or self._search.roots.is_locked(path)
