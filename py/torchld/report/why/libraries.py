"""Explains a library: who needs it, which copy they get, and each place that was tried."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

from torchld.graph.build import Graph
from torchld.graph.scopes import Dependency, Scope
from torchld.report.why.findings import Explanation, format_list
from torchld.runtime.formats.names import fold_case, library_stem
from torchld.runtime.model.links import Link
from torchld.runtime.model.search import Search
from torchld.sources.catalog import Catalog
from torchld.targets.target import Target


def explain_library(graph: Graph, library: str, *, is_exact: bool = False) -> list[Explanation]:
    """Explain a library that some file needs. Unless `is_exact`, "cudnn" finds libcudnn.so.9."""
    needs = [(scope, need) for scope in graph.scopes for need in scope.dependencies]
    matches = [(scope, need) for scope, need in needs if need.link.name == fold_case(library)]
    if not (matches or is_exact):
        matches = [(scope, need) for scope, need in needs if _is_short_for(library, need.link.name)]
    return explain_needs(graph, matches)


def explain_needs(graph: Graph, needs: Iterable[tuple[Scope, Dependency]]) -> list[Explanation]:
    """Return one explanation for each library, and for each different file that provides it.

    Most libraries get one explanation, however many files need them.
    """
    outcomes: dict[tuple[str, str | None], tuple[Scope, Dependency]] = {}
    for scope, need in needs:
        outcomes.setdefault((need.link.name, need.provider), (scope, need))
    scopes_by_root = {scope.root: scope for scope in graph.scopes}
    return [
        Explanation(
            list(_describe_need(graph, scopes_by_root, scope, need)),
            shows_a_cause=provider is None,
            libraries=[name],
            files=[provider] if provider else [],
        )
        for (name, provider), (scope, need) in outcomes.items()
    ]


def explain_opened_by_python(graph: Graph, library: str) -> list[Explanation]:
    """Explain a library that no native file needs, if the Python of some wheel names it."""
    wheels = [wheel for wheel in graph.catalog if graph.packages.mentions(wheel, library)]
    if not wheels:
        return []
    explanation = explain_unknown_library(graph, library)
    lines = [*explanation.lines, *format_list("Named in the Python code of:", wheels)]
    return [explanation._replace(lines=lines)]


def explain_unknown_library(graph: Graph, library: str) -> Explanation:
    """Explain a library that no wheel has, and that no native file needs."""
    lines = [
        f"{library} is in no wheel, and no native file links it",
        "Whatever opens it by its name must get it from the host.",
    ]
    other_versions = [
        graph.catalog.named_file(path)
        for name in graph.files.find_other_versions(library)
        for path in _locked_copies(graph, name)
    ]
    lines += format_list("The wheels have it in another version:", other_versions)
    lines += _driver_note(graph, library)
    return Explanation(lines, shows_a_cause=True, libraries=[library])


def _locked_copies(graph: Graph, library: str) -> Sequence[str]:
    return graph.search.roots.libraries.get(library, ())


def _driver_note(graph: Graph, library: str) -> list[str]:
    """Return a line that says so if a library is part of NVIDIA's driver, and else no line."""
    return ["It comes with the NVIDIA driver."] if library in graph.search.policy.driver else []


def _is_short_for(short_name: str, library: str) -> bool:
    """Tell whether a name such as "cudnn" or "libcudnn.so" stands for one like libcudnn.so.9."""
    short = _simplify(short_name)
    full = _simplify(library)
    return full.startswith(f"{short}.") or short in (full, library_stem(library))


def _simplify(name: str) -> str:
    return os.path.basename(name).lower().removeprefix("lib")


def _describe_need(
    graph: Graph, scopes_by_root: dict[str, Scope], scope: Scope, need: Dependency
) -> Iterator[str]:
    """Yield the lines that explain how one file's need for a library is met, or is not."""
    link = need.link
    catalog = graph.catalog
    host = graph.target.host
    if need.provider:
        whose = "the host's " if need.provider in scope.host_files else ""
        yield f"{link.name} is {whose}{catalog.named_file(need.provider)}"
        yield f"  at {need.provider}"
    else:
        if need.is_missing:
            yield f"{link.name} is missing"
        elif host and not link.loader_path:
            yield f"{link.name} is left to the host, and {host.noun} lacks it"
        else:
            yield f"{link.name} is left to the host"
        yield from _driver_note(graph, link.name)
    yield "Needed through:"
    for depth, step in enumerate(_describe_chain(catalog, scopes_by_root, scope, link)):
        yield f"  {'  ' * depth}{step}"
    yield "Tried, in order:"
    for line in _describe_search(graph.search, graph.target, need):
        yield f"  {line}"
    for path in _locked_copies(graph, link.name):
        if path != need.provider:
            kind = "A private" if graph.search.sharing.is_private(path) else "Another"
            yield f"{kind} copy, not used here: {catalog.named_file(path)}"


def _describe_chain(
    catalog: Catalog, scopes_by_root: dict[str, Scope], scope: Scope, link: Link
) -> list[str]:
    """Return the steps that lead from the file that the program loads down to the library."""
    root, *linked = reversed(link.chain)
    if scope.opened_by:
        opener = scopes_by_root[scope.opened_by.chain[-1]]
        steps = _describe_chain(catalog, scopes_by_root, opener, scope.opened_by)
    else:
        steps = [str(catalog.named_file(root))]
    steps += [f"links {catalog.named_file(path)}" for path in linked]
    steps.append(f"{'opens' if link.by_name else 'links'} {link.name}")
    return steps


def _describe_search(search: Search, target: Target, need: Dependency) -> Iterator[str]:
    """Yield the folders that the loader tries for a library, and then those of the launcher."""
    link = need.link
    current_source = None
    tried = set()
    for step in search.steps(link.chain, link.name):
        if step.folder in tried:
            continue
        tried.add(step.folder)
        if step.source != current_source:
            current_source = step.source
            yield f"{step.source}:"
        is_found = search.path_in(step.folder, link.name) == link.loader_path
        yield f"  {'found' if is_found else 'no   '} {step.folder}"
        if is_found and not (target.has_launcher and link.needs_repair):
            return
    if target.supplies(link.name):
        yield "the host, which may supply it"
    elif target.has_launcher:
        yield "the launcher, in the same folders under every import root:"
        for folder in dict.fromkeys(search.locked_folders(link.chain)):
            if search.path_in(folder, link.name) == need.provider:
                yield f"  found {folder}"
                return
            if folder not in tried:
                yield f"  no    {folder}"
        yield "the launcher, by file name in every import root:"
        yield f"  found {os.path.dirname(need.provider)}" if need.provider else "  no"
