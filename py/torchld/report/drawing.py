"""`torchld graph`: the libraries that matter, boxed by distribution, with faults in red."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchld.graph.build import Graph
from torchld.graph.roles import Role
from torchld.report.grade import Graded
from torchld.report.text import printable
from torchld.runtime.formats.names import folded

_RED, _PALE_RED = "#c00000", "#ffe0e0"


@dataclass(frozen=True)
class _Drawing:
    boxes: dict[str, dict[str, str]]  # Title, then node, then label. The title "" is no box.
    edges: list[tuple[str, str, bool]]  # From, to, and whether it is opened by name.
    faults: set[str]


def render(graph: Graph, findings: Sequence[Graded], style: str) -> str:
    drawing = _build(graph, findings)
    return "\n".join(_dot(drawing) if style == "dot" else _mermaid(drawing)) + "\n"


def _build(graph: Graph, findings: Sequence[Graded]) -> _Drawing:
    """Draws the required files, and others only where something is wrong or nothing is required."""
    scopes, search, catalog = graph.scopes, graph.search, graph.catalog
    shown_findings = [each for each in findings if each.severity != "note"]
    faults = [each.fault for each in shown_findings]
    needers = {name for f in faults for name in (f.needed_by, *f.also_needed_by)}
    blamed = {folded(x or "") for f in shown_findings for x in (f.fault.library, *f.also_missing)}
    broken_needers = {f.needed_by for f in faults if f.library is None}
    level = Role.REQUIRED if any(scope.role == Role.REQUIRED for scope in scopes) else Role.USED
    shown = [
        scope
        for scope in scopes
        if scope.role == level
        or any(catalog.name(p) in needers or _key(p) in blamed for p in scope.new)
    ]
    targets: dict[str, dict[str, bool]] = {}
    for scope in shown:
        lacking = {need.link.name for need in scope.needs if need.is_missing}
        for path in scope.new_locked:
            names = [name for name in search.needed(path) if name not in search.policy.host]
            linked = (
                scope.loaded.get(name) or name
                for name in names
                if name in scope.loaded or name in lacking
            )
            targets[path] = dict.fromkeys(linked, False)
        for need in scope.needs:
            is_lost = need.role <= Role.USED and need.is_missing
            if need.link.by_name and (need.provider or is_lost):
                opened = targets.setdefault(need.link.needer, {})
                opened.setdefault(need.provider or need.link.name, True)
    paths = dict.fromkeys([*targets, *(target for each in targets.values() for target in each)])
    ids = {path: f"n{number}" for number, path in enumerate(paths)}
    red = {path for path in paths if _key(path) in blamed or catalog.name(path) in broken_needers}
    namesakes = Counter(map(os.path.basename, paths))
    hosts = {path for scope in shown for path in scope.host_files}
    boxes: dict[str, dict[str, str]] = {}
    for path, node in ids.items():
        is_there, label = os.path.isabs(path), os.path.basename(path)
        if namesakes[label] > 1:
            label = catalog.name(path)
        owner = catalog.owner(path) if is_there else None
        title = str(owner) if owner else "host" if path in hosts else ""
        boxes.setdefault(title, {})[node] = label if is_there else f"{label} (missing)"
    edges = [
        (ids[source], ids[target], by_name)
        for source, each in targets.items()
        for target, by_name in each.items()
        if target in red or not _is_implied(targets, source, target)
    ]
    return _Drawing(boxes, edges, {ids[path] for path in red})


def _key(path: str) -> str:
    return folded(os.path.basename(path))


def _is_implied(targets: dict[str, dict[str, bool]], source: str, target: str) -> bool:
    """Whether a longer way of links leads there too. Such edges would bury the picture."""
    pending = [
        other for other, by_name in targets[source].items() if other != target and not by_name
    ]
    seen = {source, *pending}
    while pending:
        for other, by_name in targets.get(pending.pop(), {}).items():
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
            fault = f', color=red, fontcolor="{_RED}", fillcolor="{_PALE_RED}"'
            yield f"    {node} [label={quote(label)}{fault if node in drawing.faults else ''}];"
        if title:
            yield "  }"
    for source, target, by_name in drawing.edges:
        looks = ["style=dashed"] * by_name + ["color=red"] * (target in drawing.faults)
        yield f"  {source} -> {target} [{', '.join(looks)}];"
    yield "}"


def _mermaid(drawing: _Drawing) -> Iterator[str]:
    def quote(text: str) -> str:
        safe = (c if c.isalnum() or c in " ._-+()" else f"#{ord(c)};" for c in printable(text))
        return f'["{"".join(safe)}"]'

    yield "flowchart LR"
    for number, (title, nodes) in enumerate(drawing.boxes.items()):
        if title:
            yield f"  subgraph d{number}{quote(title)}"
        yield from (f"    {node}{quote(label)}" for node, label in nodes.items())
        if title:
            yield "  end"
    for source, target, by_name in drawing.edges:
        yield f"  {source} {'-.->' if by_name else '-->'} {target}"
    for node in sorted(drawing.faults):
        yield f"  style {node} stroke:red,color:{_RED},fill:{_PALE_RED}"
