"""Finds the faults that exist only with glibc's loader.

Those are tokens in paths, libraries that cannot be preloaded, symbol versions that are too new for
the host, and executable stacks.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchld.graph.build import Graph
from torchld.graph.scopes import Scope
from torchld.graph.systems.glibc import GlibcBinding, HostVersionNeed
from torchld.rules.faults import Blame, Fault, Mitigation
from torchld.rules.fixes import Advice, UseEnvStrategy, project_names
from torchld.runtime.model.links import Link
from torchld.runtime.model.walk import lookup_scope, soname
from torchld.targets import known_hosts

_PATH_TOKEN = re.compile(r"\$(\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)\b)")


def find_faults(graph: Graph) -> Iterator[Fault]:
    binding = graph.binding
    if not isinstance(binding, GlibcBinding):
        return
    for scope in graph.scopes:
        yield from _tokens_in_paths(graph, scope)
        yield from _unreachable_by_preload(graph, scope)
        yield from _underlinked_preloads(graph, binding, scope)
    yield from _too_new_for_platform(graph, binding)
    for scope in graph.scopes:
        yield from _too_new_for_real_host(graph, binding, scope)
    yield from _executable_stacks(graph)


def _tokens_in_paths(graph: Graph, scope: Scope) -> Iterator[Fault]:
    """Yield a fault for each file whose path has a token such as `$LIB`.

    glibc replaces such a token even if it is really part of a folder's name.
    """
    for path in scope.new_members:
        if token := _PATH_TOKEN.search(path):
            yield Fault(
                "unreadable-folder/token",
                (Advice("Rename the folder."),),
                graph.catalog.named_file(path),
                facts={"path": path, "token": token[0]},
                group="",  # All such files make one finding.
                affected_files=(path,),
            )


def _unreachable_by_preload(graph: Graph, scope: Scope) -> Iterator[Fault]:
    """Yield a fault for each locked library that the launcher has no way to give to a file.

    There are two causes. The library's SONAME is not the name that the file asks for, and a
    preloaded library is found only by its SONAME. Or else the library and the file need each other,
    so that neither can be loaded first.
    """
    for link in scope.plan.unreachable:
        library = str(link.wanted_path)
        if graph.search.header(library):
            name = soname(graph.search, library)
            kind = "cannot-preload/cycle" if name == link.name else "cannot-preload/soname"
            yield _cannot_preload(graph, scope, link, kind, soname=name or "absent")


def _underlinked_preloads(graph: Graph, binding: GlibcBinding, scope: Scope) -> Iterator[Fault]:
    """Yield a fault for each preload that uses symbols from a file which it does not link.

    Such a library loads together with the file that needs it, but not ahead of that file.
    """
    unchecked = set(scope.new_members)
    for link in scope.plan.preloads:
        # A hidden library is one that glibc would find if the launcher's search path did not have
        # another copy. If its preload fails, the launcher loads it through an RPATH stub instead.
        if link.is_hidden or link.locked_path not in scope.members:
            continue
        preloaded = lookup_scope(graph.search, str(link.locked_path), scope.loaded.get)
        for path in preloaded:
            if path not in unchecked:
                continue
            unchecked.remove(path)
            if symbols := binding.borrowed_at_load(scope, preloaded, path):
                kind = "cannot-preload/underlinked"
                borrower = graph.catalog.display_name(path)
                yield _cannot_preload(graph, scope, link, kind, by=borrower, symbol=min(symbols))


def _cannot_preload(graph: Graph, scope: Scope, link: Link, kind: str, **facts: object) -> Fault:
    facts["locked"] = graph.catalog.named_file(str(link.wanted_path))
    return Fault(
        kind,
        (UseEnvStrategy(),),
        graph.catalog.named_file(link.needed_by),
        needed_library=link.name,
        facts=facts,
        group=link.name,
        affected_files=(link.needed_by, scope.root),
    )


def _too_new_for_platform(graph: Graph, binding: GlibcBinding) -> Iterator[Fault]:
    """Yield a fault for each file that needs a newer symbol version than the platform promises."""
    # For each file, the newest version that is too new in each family, such as GLIBC or GLIBCXX.
    too_new: dict[str, dict[str, HostVersionNeed]] = {}
    for demand in sorted(binding.host_version_needs(graph.scopes)):
        limit = graph.target.newest_version(demand.family, graph.catalog.find_owner(demand.path))
        if limit and demand.version > limit:
            too_new.setdefault(demand.path, {})[demand.family] = demand

    # A wheel's faults become one finding, which names the first file. So start with the file that
    # needs the highest version of glibc, and then of the other families.
    def needed_versions(path: str) -> tuple[tuple[int, ...], list[tuple[str, tuple[int, ...]]]]:
        glibc = too_new[path].get("GLIBC")
        others = [(need.family, need.version) for need in too_new[path].values()]
        return glibc.version if glibc else (), sorted(others, reverse=True)

    for path in sorted(too_new, key=needed_versions, reverse=True):
        file = graph.catalog.named_file(path)
        demands = list(too_new[path].values())
        fix = Advice(
            "If your hosts are newer, say so with `platform` in the settings. If not, take a"
            f" build of {file.owner.name if file.owner else 'it'} for an older host.",
            older=project_names(file.owner),
        )
        versions = ", ".join(demand.name for demand in demands)
        yield Fault(
            "host-too-old",
            (fix,),
            file,
            needed_library=demands[0].library,
            facts={"versions": versions, "platform": graph.target.platform},
            group=file.owner or path,
            blame=Blame.TARGET if graph.target.is_declared else Blame.HOST,
            affected_files=(path,),
        )


def _too_new_for_real_host(graph: Graph, binding: GlibcBinding, scope: Scope) -> Iterator[Fault]:
    """Yield a fault for each symbol version that the library of an image or real host lacks."""
    for path in scope.new_locked_members:
        file = graph.catalog.named_file(path)
        missing = binding.too_new_for_host(scope, path)
        for library in dict.fromkeys(version.library for version in missing):
            names = (version.name for version in missing if version.library == library)
            newest = max(names, key=lambda name: known_hosts.parse_symbol_version(name) or ())
            fix = Advice(
                "Move to a newer release of its Linux distribution, or take a build of"
                f" {file.owner.name if file.owner else 'it'} for an older host.",
                older=project_names(file.owner),
            )
            yield Fault(
                "host-too-old/inspected",
                (fix,),
                file,
                needed_library=library,
                facts={"versions": newest, "host": graph.target.name},
                group=library,
                blame=Blame.TARGET,
                affected_files=(path,),
            )


def _executable_stacks(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each library that asks for an executable stack. glibc 2.41 refuses that."""
    is_refused = graph.target.refuses_executable_stacks
    for path in (path for scope in graph.scopes for path in scope.new_locked_members):
        header = graph.search.header(path)
        if not header or not header.executable_stack or header.is_program:
            continue
        file = graph.catalog.named_file(path)
        if file.owner:
            fix = (
                f"Take a newer {file.owner.name}, or run `patchelf --clear-execstack` on the file."
            )
        else:
            fix = "Link it with `-z noexecstack`."
        yield Fault(
            "executable-stack",
            (Advice(fix, newer=project_names(file.owner)),),
            file,
            group=file.owner or path,
            # Unless the target is known to refuse the file, the real host may still load it.
            blame=Blame.NOBODY if is_refused else Blame.HOST,
            affected_files=(path,),
            mitigations=Mitigation.NOT_ON_THIS_HOST.when(graph.target.host and not is_refused),
        )
