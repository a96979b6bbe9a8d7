"""Finds packages that ship several builds of a library, none of which loads (`no-variant-loads`).

torchcodec, for example, has one build for each release of FFmpeg, and loads the first that works.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torchld.formats.platforms import version_numbers
from torchld.graph import knowledge
from torchld.graph.build import Graph
from torchld.graph.roles import Role
from torchld.graph.scopes import find_linked_framework
from torchld.rules.blame import blame_for_library
from torchld.rules.faults import Blame, Fault, Mitigation
from torchld.rules.fixes import Advice, MatchFramework, project_names
from torchld.runtime.model.links import Link

# A framework's release in a file's name, as in `x_2.2.1.so` or in `x_torch24-cpu.so`.
_RELEASE_IN_NAME = re.compile(
    r"[a-z_-](\d+)\.(\d+(?:\.\d+)?)\.(?:so|dll)$|torch_?(\d)(\d\d?)(?!\d)"
)
_INSTALL_ON_HOST = Advice(
    "Install the missing libraries on the host, and list them under `host-libraries` in the"
    " settings."
)


def find_faults(graph: Graph) -> Iterator[Fault]:
    yield from _built_for_other_framework_releases(graph)
    missing_links = _missing_links_by_file(graph)
    optional_by_user = graph.search.policy.optional_by_user
    for variants, role in _variant_groups(graph, missing_links):
        if any(graph.catalog.display_name(path) in optional_by_user for path in variants):
            continue
        if fault := _built_for_other_cuda_releases(graph, variants, missing_links):
            yield replace(fault, mitigations=Mitigation.AFTER_IMPORT.when(role >= Role.USED))
        elif role <= Role.USED:
            yield from _all_need_host_libraries(graph, variants, missing_links)


def _missing_links_by_file(graph: Graph) -> dict[str, list[Link]]:
    """Map each file to the missing libraries that it links, directly or through other files."""
    missing_links: dict[str, list[Link]] = {}
    for scope in graph.scopes:
        for need in scope.dependencies:
            if need.is_missing and not need.link.by_name:
                for path in graph.usages.with_dependents([need.link.needed_by]):
                    missing_links.setdefault(path, []).append(need.link)
    return missing_links


def _variant_groups(graph: Graph, paths: Iterable[str]) -> list[tuple[tuple[str, ...], Role]]:
    """Return each group of variants that one of these files belongs to, with the group's role."""
    groups = (graph.usages.direct_usage(path).variants for path in paths)
    return list(dict.fromkeys(group for group in groups if group))


def _all_need_host_libraries(
    graph: Graph, variants: Sequence[str], missing_links: dict[str, list[Link]]
) -> Iterator[Fault]:
    """Yield a fault if every variant lacks a library that only the host could supply."""

    def host_libraries(path: str) -> list[str]:
        links = missing_links.get(path, ())
        return [link.name for link in links if blame_for_library(graph, link) is Blame.HOST]

    if not all(host_libraries(path) for path in variants):
        return
    file = graph.catalog.named_file(variants[-1])
    libraries = list(dict.fromkeys(host_libraries(variants[-1])))
    facts = {
        "package": file.owner or os.path.dirname(file.name),
        "count": len(variants),
        "lacking": ", ".join(libraries),
    }
    yield Fault(
        "no-variant-loads",
        (_INSTALL_ON_HOST,),
        file,
        needed_library=libraries[0],
        facts=facts,
        blame=Blame.HOST,
        dedupe_keys=(libraries[0],),
    )


def _built_for_other_framework_releases(graph: Graph) -> Iterator[Fault]:
    """Yield a fault if variants are named for releases of a framework, and none for the locked one.

    A package chooses among such variants by their names, so it would not try any of them.
    """
    named_for_a_release = (
        path
        for path in graph.files.paths
        if _release_in_name(path) and graph.header_roles[path] == Role.REQUIRED
    )
    for variants, role in _variant_groups(graph, named_for_a_release):
        framework = find_linked_framework(graph.search, variants[-1])
        file = graph.catalog.named_file(variants[-1])
        locked = graph.catalog.find_distribution(framework.package) if framework else None
        releases = sorted(set(map(_release_in_name, variants)), key=version_numbers)
        if not (locked and file.owner and all(releases) and len(releases) > 1):
            continue
        locked_version = version_numbers(locked.version)
        if any(
            locked_version[: len(release)] == release for release in map(version_numbers, releases)
        ):
            continue
        newest = releases[-1]
        framework_pin = f"{locked.name}=={newest}"
        if newest.count(".") < 2:
            framework_pin += ".*"
        mitigations = Mitigation.HAS_FALLBACK.when(role > Role.USED)
        # A later framework may do the variants' job itself. Only a failed import disproves that.
        if role != Role.IMPORTED and locked_version > version_numbers(newest):
            failures = graph.observed.failures.values()
            has_failed = any(file.owner in failure.wheels for failure in failures)
            mitigations |= Mitigation.AFTER_IMPORT.when(not has_failed)
        yield Fault(
            "no-variant-loads/release",
            (MatchFramework(file.owner.name, str(locked), None, framework_pin),),
            file,
            facts={"releases": ", ".join(releases), "locked": locked},
            group=file.owner,
            mitigations=mitigations,
        )


def _release_in_name(path: str) -> str:
    """Return the framework's release that a file is named for, such as "2.4", or else ""."""
    match = _RELEASE_IN_NAME.search(os.path.basename(path))
    return ".".join(filter(None, match.groups())) if match else ""


def _built_for_other_cuda_releases(
    graph: Graph, variants: Sequence[str], missing_links: dict[str, list[Link]]
) -> Fault | None:
    """Return a fault if all the variants that use CUDA are for other releases than the locked one.

    A variant for the CPU may well load, but that is not what the package was locked for.
    """
    cuda_by_variant = {}
    for path in variants:
        if release := knowledge.linked_cuda_release([graph.search.header(path)]):
            cuda_by_variant[path] = release
    locked = knowledge.newest_cuda_release(graph.search.roots.standalone_libraries)
    if not (locked and cuda_by_variant) or locked in cuda_by_variant.values():
        return None
    if not all(path in missing_links for path in cuda_by_variant):
        return None
    newest = max(cuda_by_variant, key=lambda path: cuda_by_variant[path])
    file = graph.catalog.named_file(newest)
    name = file.owner.name if file.owner else "it"
    if cuda_by_variant[newest] < locked:
        text = f"Upgrade {name} to a release that has a build for CUDA {locked}."
    else:
        text = f"Take a release of {name} that has a build for CUDA {locked}."
    facts = {
        "package": file.owner or os.path.dirname(file.name),
        "releases": " and ".join(map(str, sorted(set(cuda_by_variant.values())))),
        "locked": locked,
    }
    own_project = project_names(file.owner)
    return Fault(
        "no-variant-loads/cuda",
        (Advice(text, newer=own_project, older=own_project),),
        file,
        needed_library=missing_links[newest][0].name,
        facts=facts,
    )
