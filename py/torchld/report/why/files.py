"""Explains why a native file does not load.

This matters most on Windows, where an error names only the file that has failed, and never the
cause.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from torchld.graph.build import Graph
from torchld.report.why import libraries, symbols
from torchld.report.why.findings import Explanation
from torchld.runtime.model.walk import lookup_scope


def find_by_path(graph: Graph, path: str) -> list[str]:
    """Return the native files that a path on another machine, or a file's name, may stand for."""
    wanted = _split_path(path)
    same_name = [other for other in graph.files.paths if _split_path(other)[-1:] == wanted[-1:]]
    return _most_alike(same_name, wanted, ignored_parts=0)


def find_by_module(graph: Graph, module: str, importer: str = "") -> list[str]:
    """Return the files of an extension module.

    `importer` is the path of a Python file that imports it. Files in its package are preferred.
    """
    wanted = module.split(".")
    found = []
    for path in graph.files.paths:
        *folders, name = graph.catalog.display_name(path).split("/")
        dotted_name = [*folders, name.partition(".")[0]]
        if dotted_name[-len(wanted) :] != wanted:
            continue
        # A file that matches a dotted name need not be an extension module, since some packages
        # load such a file by its path. A single word matches too easily to allow that.
        if len(wanted) > 1 or graph.binding.is_extension(path):
            found.append(path)
    importer_parts = _split_path(importer)
    in_same_package = [
        path
        for path in found
        if graph.catalog.display_name(path).partition("/")[0].lower() in importer_parts
    ]
    return _most_alike(in_same_package, importer_parts, ignored_parts=1) or found


def explain_file(graph: Graph, path: str) -> list[Explanation]:
    """Return a paragraph on the file, and one on each thing that it lacks."""
    own_scope = next((scope for scope in graph.scopes if path in scope.members), None)
    loaded = lookup_scope(graph.search, path, own_scope.loaded.get) if own_scope else (path,)
    outside_wheels = [
        (scope, need)
        for scope in graph.scopes
        for need in scope.dependencies
        if need.link.needed_by in loaded and not (need.provider or need.link.by_name)
    ]
    missing = [(scope, need) for scope, need in outside_wheels if need.is_missing]
    causes = libraries.explain_needs(graph, missing)
    for file in loaded:
        for symbol in graph.unresolved.get(file, ()):
            if not (symbol.is_unchecked or symbol.is_assumed):
                causes += symbols.explain_symbol(
                    graph, symbol.name.decode(errors="replace"), [file]
                )
                break  # One symbol is enough. The finding counts the others.
    lines = [str(graph.catalog.named_file(path)), f"  at {path}"]
    if causes:
        lines.append("It lacks what is shown below.")
    elif own_scope:
        lines.append("No library and no symbol is missing from the wheels for it.")
        if host_libraries := sorted({need.link.name for _, need in outside_wheels}):
            lines.append(f"It leaves these to the host: {', '.join(host_libraries)}")
    return [Explanation(lines, files=loaded, libraries=[os.path.basename(path)]), *causes]


def _split_path(path: str) -> list[str]:
    """Split a Linux or Windows path into its parts, in lower case."""
    return [part for part in re.split(r"[\\/]", path.lower()) if part]


def _most_alike(paths: Sequence[str], wanted: Sequence[str], *, ignored_parts: int) -> list[str]:
    """Return the paths that have the most parts at their ends in common with `wanted`.

    The last `ignored_parts` parts of each path are not compared.
    """

    def count_common_parts(path: str) -> int:
        pairs = list(zip(reversed(_split_path(path)), reversed(wanted)))
        common = 0
        for part, wanted_part in pairs[ignored_parts:]:
            if part != wanted_part:
                break
            common += 1
        return common

    best = max(map(count_common_parts, paths), default=0)
    return [path for path in paths if count_common_parts(path) == best]
