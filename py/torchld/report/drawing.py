"""Draws the picture for `torchld graph`, in Graphviz's or Mermaid's language.

It shows the libraries that matter, in one box for each distribution, with the faulty ones in red.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchld.graph.build import Graph
from torchld.graph.roles import Role
from torchld.graph.scopes import Scope
from torchld.report.grade import GradedFault
from torchld.report.text import printable
from torchld.runtime.formats.names import fold_case

_RED = "#c00000"
_PALE_RED = "#ffe0e0"

# Maps each file's path to the libraries that it needs. A library is given by its path, or by its
# name if it is missing. Its value is True if the file opens it by name, and False if it links it.
_Needs = dict[str, dict[str, bool]]


@dataclass(frozen=True)
class _Drawing:
    # For each box's title, the label of each node in it. Nodes under the title "" have no box.
    boxes: dict[str, dict[str, str]]
    edges: list[tuple[str, str, bool]]  # From, to, and whether the library is opened by name.
    red_nodes: set[str]


def render(graph: Graph, findings: Sequence[GradedFault], style: str) -> str:
    """Return the source of the picture. `style` is "dot" or "mermaid"."""
    drawing = _build(graph, findings)
    lines = _dot(drawing) if style == "dot" else _mermaid(drawing)
    return "\n".join(lines) + "\n"


def _build(graph: Graph, findings: Sequence[GradedFault]) -> _Drawing:
    """Choose what to draw: the required files, and any others that have something wrong.

    If no file is required, the files that are used take their place.
    """
    catalog = graph.catalog
    affected_files: set[str | None] = set()
    broken_files = set()  # Those with a fault for which no single library is to blame.
    faulty_libraries: set[str] = set()
    for finding in findings:
        if finding.severity == "note":
            continue
        fault = finding.fault
        affected_files.update([fault.needed_by, *fault.also_needed_by])
        faulty_libraries.update(map(fold_case, [fault.library or "", *finding.also_missing]))
        if fault.library is None:
            broken_files.add(fault.needed_by)

    def is_faulty_library(path: str) -> bool:
        return fold_case(os.path.basename(path)) in faulty_libraries

    has_required = any(scope.role == Role.REQUIRED for scope in graph.scopes)
    main_role = Role.REQUIRED if has_required else Role.USED
    scopes = [
        scope
        for scope in graph.scopes
        if scope.role == main_role
        or any(
            catalog.display_name(path) in affected_files or is_faulty_library(path)
            for path in scope.new_members
        )
    ]
    needs = _needs_by_file(graph, scopes)
    paths = dict.fromkeys([*needs, *(path for needed in needs.values() for path in needed)])
    nodes = {path: f"n{number}" for number, path in enumerate(paths)}
    red = {
        path
        for path in paths
        if is_faulty_library(path) or catalog.display_name(path) in broken_files
    }
    edges = [
        (nodes[source], nodes[target], by_name)
        for source, needed in needs.items()
        for target, by_name in needed.items()
        if target in red or not _is_implied(needs, source, target)
    ]
    return _Drawing(_boxes(graph, scopes, nodes), edges, {nodes[path] for path in red})


def _needs_by_file(graph: Graph, scopes: Sequence[Scope]) -> _Needs:
    """Return what the files of these scopes link or open, leaving out the system's libraries."""
    search = graph.search
    needs: _Needs = {}
    for scope in scopes:
        missing = {need.link.name for need in scope.dependencies if need.is_missing}
        for path in scope.new_locked_members:
            needs[path] = {}
            for name in search.needed(path):
                if name not in search.policy.host and (name in scope.loaded or name in missing):
                    needs[path][scope.loaded.get(name) or name] = False
        for need in scope.dependencies:
            is_missed = need.role <= Role.USED and need.is_missing
            if need.link.by_name and (need.provider or is_missed):
                needed = needs.setdefault(need.link.needed_by, {})
                needed.setdefault(need.provider or need.link.name, True)
    return needs


def _boxes(
    graph: Graph, scopes: Sequence[Scope], nodes: dict[str, str]
) -> dict[str, dict[str, str]]:
    """Label each node, and put it into the box of its distribution or of the host.

    `nodes` has the ID of each path's node. The result is the value of `_Drawing.boxes`.
    """
    name_counts = Counter(map(os.path.basename, nodes))
    host_files = {path for scope in scopes for path in scope.host_files}
    boxes: dict[str, dict[str, str]] = {}
    for path, node in nodes.items():
        exists = os.path.isabs(path)  # A missing library has only a name.
        label = os.path.basename(path)
        if name_counts[label] > 1:
            label = graph.catalog.display_name(path)
        if exists and (owner := graph.catalog.find_owner(path)):
            title = str(owner)
        elif path in host_files:
            title = "host"
        else:
            title = ""
        boxes.setdefault(title, {})[node] = label if exists else f"{label} (missing)"
    return boxes


def _is_implied(needs: _Needs, source: str, target: str) -> bool:
    """Tell whether a longer chain of links also leads from `source` to `target`.

    Drawing the direct edges as well would bury the picture.
    """
    pending = [other for other, by_name in needs[source].items() if other != target and not by_name]
    seen = {source, *pending}
    while pending:
        for other, by_name in needs.get(pending.pop(), {}).items():
            if other == target and not by_name:
                return True
            if not by_name and other not in seen:
                seen.add(other)
                pending.append(other)
    return False


def _dot(drawing: _Drawing) -> Iterator[str]:
    def quote(text: str) -> str:
        escaped = printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        return f'"{escaped}"'

    yield "digraph libraries {"
    yield '  graph [rankdir=LR, fontname="sans-serif", fontsize=11, nodesep=0.12, ranksep=0.35];'
    yield '  node [shape=box, fontname="sans-serif", fontsize=11, height=0.25];'
    yield "  node [style=filled, fillcolor=white];"
    yield '  edge [color="#666666", arrowsize=0.7];'
    for number, (title, nodes) in enumerate(drawing.boxes.items()):
        if title:
            yield f"  subgraph cluster_{number} {{"
            yield f'    label={quote(title)}; style="rounded,filled"; color="#e8edf3";'
        for node, label in nodes.items():
            attributes = f"label={quote(label)}"
            if node in drawing.red_nodes:
                attributes += f', color=red, fontcolor="{_RED}", fillcolor="{_PALE_RED}"'
            yield f"    {node} [{attributes}];"
        if title:
            yield "  }"
    for source, target, by_name in drawing.edges:
        styles = []
        if by_name:
            styles.append("style=dashed")
        if target in drawing.red_nodes:
            styles.append("color=red")
        yield f"  {source} -> {target} [{', '.join(styles)}];"
    yield "}"


def _mermaid(drawing: _Drawing) -> Iterator[str]:
    def quote(text: str) -> str:
        escaped = "".join(
            char if char.isalnum() or char in " ._-+()" else f"#{ord(char)};"
            for char in printable(text)
        )
        return f'["{escaped}"]'

    yield "flowchart LR"
    for number, (title, nodes) in enumerate(drawing.boxes.items()):
        if title:
            yield f"  subgraph d{number}{quote(title)}"
        yield from (f"    {node}{quote(label)}" for node, label in nodes.items())
        if title:
            yield "  end"
    for source, target, by_name in drawing.edges:
        yield f"  {source} {'-.->' if by_name else '-->'} {target}"
    for node in sorted(drawing.red_nodes):
        yield f"  style {node} stroke:red,color:{_RED},fill:{_PALE_RED}"
