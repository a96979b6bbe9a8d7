"""Finds libraries that are missing (`missing-library`) or that need the launcher (`repaired`).

A library can be missed in three ways: a file links it, native code opens it by name, or a wheel's
RECORD lists it. `causes.py` explains each case, and `blame.py` says who should have supplied it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from torchld.graph import cuda_plugins, knowledge
from torchld.graph.build import Graph
from torchld.graph.requirements import required_projects
from torchld.graph.roles import Role
from torchld.graph.scopes import Scope, dependency_role
from torchld.rules import blame, causes
from torchld.rules.faults import Blame, Fault, Mitigation
from torchld.rules.fixes import Advice, Restore
from torchld.runtime.formats.names import fold_case, library_stem
from torchld.runtime.model.links import Link
from torchld.runtime.model.requirements import is_system_package
from torchld.sources.catalog import NamedFile
from torchld.sources.distributions import Distribution

_OR_FROM_HOST = Advice("If every host has CUDA, list its libraries under `host-libraries` instead.")


def find_faults(graph: Graph) -> Iterator[Fault]:
    yield from _missing_dependencies(graph)
    yield from _pruned_libraries(graph)
    yield from _missing_opened_libraries(graph)
    yield from _repaired_libraries(graph)


def _missing_dependencies(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each file that needs a library which the graph could not resolve.

    The loader stops at the first such file, and so the graph records only that one. The other files
    that link the same library are reported too, since they would fail next.
    """
    for scope in graph.scopes:
        for need in scope.dependencies:
            if not need.is_missing:
                continue
            link = need.link
            yield _missing_dependency(graph, scope, link)
            for path in scope.new_members:
                if path != link.needed_by and link.name in graph.search.needed(path):
                    other_link = link._replace(chain=(path,), by_name=False)
                    yield _missing_dependency(graph, scope, other_link)


def _missing_dependency(graph: Graph, scope: Scope, link: Link) -> Fault:
    """Return the fault for one file that does not get one library."""
    cause = causes.explain_missing_library(graph, link, scope.framework)
    blamed = blame.blame_for_library(graph, link)
    header = graph.search.header(link.needed_by)

    # A locked library is missing only if there is no launcher. If it is a package's helper program
    # that needs the library, the user's program may well do without that helper.
    is_for_helper = link.locked_path and _is_program(graph, scope.root)
    role = dependency_role(graph.search, link)
    mitigations = Mitigation.AFTER_IMPORT.when(is_for_helper or role == Role.USED)
    mitigations |= Mitigation.HAS_FALLBACK.when(role == Role.OPTIONAL)
    if blamed is Blame.NOBODY and blame.find_wheel_with_same_copy(graph, link):
        has_failed = any(failure.name == link.name for failure in graph.observed.failures.values())
        mitigations |= Mitigation.ANOTHER_COPY_LOADS.when(not (has_failed or link.locked_path))

    # If the library is only guessed to come from a lost wheel, the finding about that wheel wins.
    _, lost = blame.find_lost_requirements_for_library(graph, link)
    return Fault(
        "missing-library/opened" if link.by_name else "missing-library",
        cause.fixes,
        graph.catalog.named_file(scope.root if is_for_helper else link.needed_by),
        needed_library=header.spelling(link.name) if header else link.name,
        facts={"cause": cause.text},
        group=causes.group_for_library(link.name, cause.fixes, blamed),
        blame=blamed,
        affected_files=(link.needed_by,),
        mitigations=mitigations,
        dedupe_keys=() if blamed is Blame.PROMISE else required_projects(lost),
        searched=_searched_places(graph, link),
    )


def _is_program(graph: Graph, path: str) -> bool:
    header = graph.search.header(path)
    return bool(header and header.is_program)


def _searched_places(graph: Graph, link: Link) -> tuple[str, ...]:
    """Describe the places in which a library was looked for, in order."""
    search = graph.search
    target = graph.target
    steps = list(search.steps(link.chain, link.name))
    folders = dict.fromkeys(step.folder for step in steps)
    if target.inspects_host_files and not target.has_launcher:
        return tuple(folders)
    searched = []
    for folder in folders:
        if place := search.roots.enclosing(folder):
            searched.append(place.relative or ".")
    root_count = len(search.roots.folders)
    searched.append("the import root" if root_count == 1 else f"all {root_count} import roots")
    if target.host:
        host = target.host.noun
        searched += [f"the {step.source} of {host}" for step in steps if not step.is_rpath]
    else:
        searched.append(f"the {target.platform} baseline")
    return tuple(dict.fromkeys(searched))


def _pruned_libraries(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each native file that a wheel's RECORD lists, and that is gone.

    Such a file is a broken promise, whether anything is seen to load it or not.
    """
    for owner in graph.catalog:
        if not owner.missing_libraries:
            continue
        if is_system_package(owner.location) or graph.catalog.is_from_conda(owner):
            continue  # Its packagers may have moved the file into another package.
        for relative_path, full_path in zip(owner.missing_libraries, owner.missing_library_paths):
            name = fold_case(os.path.basename(relative_path))
            # A file for another system, such as a DLL in a wheel for Linux, is never loaded.
            is_foreign = not graph.target.system.is_library_name(name)
            # A fault with no affected file is graded as if a required file were lost. So the path
            # is given only for an optional or excluded file, whose loss may matter less.
            is_excused = (
                graph.search.policy.is_optional(relative_path)
                or relative_path in owner.excluded.files
            )
            yield Fault(
                "missing-library/pruned",
                (Restore((owner.pin,)),),
                NamedFile("", owner),
                needed_library=name,
                facts={"path": relative_path},
                group=name,
                blame=Blame.NOBODY if is_foreign else Blame.PROMISE,
                affected_files=(full_path,) if is_excused else (),
                mitigations=Mitigation.NOT_USED.when(is_foreign),
            )


def _missing_opened_libraries(graph: Graph) -> Iterator[Fault]:
    """Yield a fault for each missing library that native code seems to open by name.

    No header lists such a library. The evidence is in the file's embedded strings, in its RPATH,
    and in the extras of its wheel.
    """
    reported = set()
    for scope in graph.scopes:
        for path in scope.new_locked_members:
            if not _should_scan_strings(graph, path):
                continue
            owner = graph.catalog.find_owner(path)
            for library, blamed, mitigation in _unavailable_names(graph, scope, path, owner):
                if (owner, library) not in reported:
                    reported.add((owner, library))
                    yield _missing_opened_library(graph, path, library, blamed, mitigation)


def _missing_opened_library(
    graph: Graph, path: str, library: str, blamed: Blame, mitigation: Mitigation | None
) -> Fault:
    link = Link((path,), library, None, None, by_name=True)
    cause = causes.explain_missing_library(graph, link, None)
    is_essential = mitigation is None
    fixes = cause.fixes
    if is_essential and not graph.target.host:
        fixes += (_OR_FROM_HOST,)
    return Fault(
        "missing-library/opened",
        fixes,
        graph.catalog.named_file(path),
        needed_library=library,
        facts={"cause": cause.text},
        group=causes.group_for_library(library, cause.fixes, blamed),
        blame=blamed,
        affected_files=() if is_essential else (path,),
        mitigations=frozenset([mitigation]) if mitigation else frozenset(),
    )


def _should_scan_strings(graph: Graph, path: str) -> bool:
    """Tell whether a file can open libraries, and only its embedded strings show which ones.

    NVIDIA's and the frameworks' libraries are not scanned. They are huge, and the policy files
    already say what they open.
    """
    policy = graph.search.policy
    name = graph.catalog.display_name(path)
    if name in policy.cuda or policy.framework_holding(name) or policy.is_optional(name):
        return False
    header = graph.search.header(path)
    return bool(header and not header.is_program and graph.binding.opens_libraries(path))


def _unavailable_names(
    graph: Graph, scope: Scope, path: str, owner: Distribution | None
) -> Iterator[tuple[str, Blame, Mitigation | None]]:
    """Yield each library that a file opens and cannot get, with its blame and its mitigation.

    The mitigation is None for a library that a CUDA plugin cannot work without.
    """
    is_library_name = graph.target.system.is_library_name
    names = [fold_case(name) for name in graph.strings.libraries(path) if is_library_name(name)]
    essential = _essential_cuda_libraries(graph, path, owner, names) if owner else []
    for name in essential:
        if _is_unavailable(graph, scope, name):
            yield name, Blame.NOBODY, None
    # Code that names several releases of a library takes whichever it finds. So only the newest is
    # reported, and only if none of them is there.
    settled_stems = {
        library_stem(name) for name in names if not _is_unavailable(graph, scope, name)
    }
    for name in sorted(names, key=knowledge.library_major_version, reverse=True):
        stem = library_stem(name)
        if stem in settled_stems or name in essential:
            continue
        settled_stems.add(stem)
        if _is_in_lost_requirement(graph, name, owner):
            yield name, Blame.PROMISE, Mitigation.AFTER_IMPORT
        elif _has_other_release(graph, name):
            yield name, Blame.NOBODY, Mitigation.AFTER_IMPORT
        elif name in graph.search.policy.cuda:
            yield name, Blame.NOBODY, Mitigation.HAS_FALLBACK


def _is_unavailable(graph: Graph, scope: Scope, name: str) -> bool:
    """Tell whether neither the wheels nor the host supply a library."""
    is_locked = name in scope.loaded or name in graph.search.roots.libraries
    if is_locked or graph.target.supplies(name):
        return False
    if not graph.target.inspects_host_files:
        return True
    return not graph.search.link((scope.root,), name, thorough=False).loader_path


def _essential_cuda_libraries(
    graph: Graph, path: str, owner: Distribution, names: list[str]
) -> list[str]:
    """Return the CUDA libraries that a CUDA plugin opens, and for which its wheel has an extra.

    `names` are the libraries that the file's strings name. A folder in its RPATH counts too.
    """
    if not cuda_plugins.is_plugin(owner):
        return []
    header = graph.search.header(path)
    if not header:
        return []
    cuda = cuda_plugins.cuda_release_in_name(owner) or knowledge.linked_cuda_release([header])
    nvidia_rpaths = [entry for entry in header.rpath + header.runpath if "/nvidia/" in entry]
    essential = []
    for folder, name in knowledge.toolkit_libraries(cuda):
        is_on_rpath = any(
            f"/{folder}/" in entry or f"/cu{cuda}/" in entry for entry in nvidia_rpaths
        )
        if (name in names or is_on_rpath) and graph.requirements.find_extra_providing(
            name, owner, cuda
        ):
            essential.append(name)
    return essential


def _has_other_release(graph: Graph, name: str) -> bool:
    """Tell whether another major release of a library is locked, for any wheel to use."""
    sharing = graph.search.sharing
    return any(
        knowledge.library_major_version(other) not in (0, knowledge.library_major_version(name))
        and any(map(sharing.is_shared, sharing.copies(other)))
        for other in graph.files.find_other_versions(name)
    )


def _is_in_lost_requirement(graph: Graph, name: str, owner: Distribution | None) -> bool:
    """Tell whether a library comes with a requirement of `owner` that is not locked."""
    cuda = knowledge.cuda_release(name)
    found = graph.requirements.find_requirement_providing(name, owner, cuda, graph.search.policy)
    if not found:
        return False
    requirement, requirer = found
    return requirer == owner and not graph.catalog.find_distribution(requirement.name)


def _repaired_libraries(graph: Graph) -> Iterator[Fault]:
    """Yield one `repaired` fault for each library that only the launcher finds."""
    reported = set()
    for link in repaired_links(graph):
        if link.name not in reported:
            reported.add(link.name)
            facts = {"locked": graph.catalog.named_file(str(link.locked_path))}
            file = graph.catalog.named_file(link.needed_by)
            yield Fault("repaired", (), file, needed_library=link.name, facts=facts)


def repaired_links(graph: Graph) -> Iterator[Link]:
    """Yield the links that the launcher resolves and the loader alone would not.

    Files that the program is not seen to use are left out.
    """
    if not graph.target.has_launcher:
        return
    for scope in graph.scopes:
        if scope.role > Role.USED:
            continue
        for need in scope.dependencies:
            link = need.link
            is_served = link.needs_repair and link not in scope.plan.unreachable
            if is_served and graph.binding.needs_launcher(link):
                yield link
