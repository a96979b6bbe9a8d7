"""`torchld why`: who needs a library, which copy they get, and each place that was tried."""

from __future__ import annotations

import os
from collections.abc import Iterator

from torchld.errors import InputError
from torchld.graph.build import Graph
from torchld.graph.scopes import Need, Scope
from torchld.report.text import printable
from torchld.runtime.formats.names import library_stem
from torchld.runtime.model.links import Link
from torchld.runtime.model.search import Search
from torchld.sources.catalog import Catalog
from torchld.targets.target import Target


def render(graph: Graph, library: str) -> str:
    """One explanation for each outcome: most libraries have one, however many files need them."""
    scopes, catalog = graph.scopes, graph.catalog
    needs = [(scope, need) for scope in scopes for need in scope.needs]
    matching = [case for case in needs if case[1].link.name == library] or [
        case
        for case in needs
        if _loosely(case[1].link.name).startswith(_loosely(library) + ".")
        or _loosely(library) in (_loosely(case[1].link.name), library_stem(case[1].link.name))
    ]
    outcomes: dict[tuple[str, str | None], tuple[Scope, Need]] = {}
    for scope, need in matching:
        outcomes.setdefault((need.link.name, need.provider), (scope, need))
    by_root = {scope.root: scope for scope in scopes}
    blocks = [list(_explain(graph, by_root, *case)) for case in outcomes.values()]
    if not blocks:
        copies = [path for path in graph.files.paths if _loosely(path) == _loosely(library)]
        if not copies:
            raise InputError(f"{library}: no file has that name, and none needs it")
        blocks = [[f"Nothing links {catalog.file(path)}." for path in copies]]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks) + "\n"


def _loosely(name: str) -> str:
    return os.path.basename(name).lower().removeprefix("lib")


def _explain(graph: Graph, by_root: dict[str, Scope], scope: Scope, need: Need) -> Iterator[str]:
    link, search, catalog = need.link, graph.search, graph.catalog
    if need.provider:
        whose = "the host's " if need.provider in scope.host_files else ""
        yield f"{link.name} is {whose}{catalog.file(need.provider)}"
        yield f"  at {need.provider}"
    else:
        fate = "missing" if need.is_missing else "left to the host"
        yield f"{link.name} is {fate}"
    yield "Needed through:"
    for depth, step in enumerate(_chain(catalog, by_root, scope, link)):
        yield f"  {'  ' * depth}{step}"
    yield "Tried, in order:"
    yield from (f"  {line}" for line in _tried(search, graph.target, need))
    losers = [p for p in search.roots.libraries.get(link.name, ()) if p != need.provider]
    for path in losers:
        kind = "A private" if search.sharing.is_private(path) else "Another"
        yield f"{kind} copy, not used here: {catalog.file(path)}"


def _chain(catalog: Catalog, by_root: dict[str, Scope], scope: Scope, link: Link) -> list[str]:
    root, *linked = reversed(link.chain)
    if scope.opened_by:
        opener = by_root[scope.opened_by.chain[-1]]
        above = _chain(catalog, by_root, opener, scope.opened_by)
    else:
        above = [str(catalog.file(root))]
    last = f"{'opens' if link.by_name else 'links'} {link.name}"
    return [*above, *(f"links {catalog.file(path)}" for path in linked), last]


def _tried(search: Search, target: Target, need: Need) -> Iterator[str]:
    link, source, seen = need.link, None, set()
    for step in search.steps(link.chain, link.name):
        if step.folder in seen:
            continue
        seen.add(step.folder)
        if step.source != source:
            yield f"{(source := step.source)}:"
        is_hit = search.path_in(step.folder, link.name) == link.loader_path
        yield f"  {'found' if is_hit else 'no   '} {step.folder}"
        if is_hit and not (target.has_launcher and link.needs_repair):
            return
    if target.supplies(link.name):
        yield "the host, which may supply it"
    elif target.has_launcher:
        yield "the launcher, in the same folders under every import root:"
        for folder in dict.fromkeys(search.locked_folders(link.chain)):
            if search.path_in(folder, link.name) == need.provider:
                yield f"  found {folder}"
                return
            if folder not in seen:
                yield f"  no    {folder}"
        yield "the launcher, by file name in every import root:"
        yield f"  found {os.path.dirname(need.provider)}" if need.provider else "  no"
