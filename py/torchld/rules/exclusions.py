"""What a program's layers leave out on purpose is a fault only if an import needs it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from torchld.formats import scripts
from torchld.graph.build import Graph
from torchld.graph.imports.modules import UNIMPORTED_NAMES, name_of
from torchld.graph.roles import Role
from torchld.rules.faults import Blame, Fault
from torchld.rules.fixes import Advice
from torchld.runtime.formats.names import is_extension_name
from torchld.runtime.model.folders import data_base
from torchld.sources.catalog import NamedFile
from torchld.sources.distributions import Distribution
from torchld.sources.install import descend

_KEEP = (Advice("Take it out of `exclude`."),)


def faults(graph: Graph) -> Iterator[Fault]:
    packages = sorted({name for each in graph.catalog for name in each.excluded.packages})
    packages = [name for name in packages if not graph.packages.modules.find(name)]
    gone = list(packages)
    for owner in graph.catalog:
        files = (x for x in owner.excluded.files if x.endswith(".py") or is_extension_name(x))
        modules = list(map(name_of, files))
        gone += modules
        needed = graph.packages.needed_modules(owner, modules)
        needed += [each for each in modules if each in graph.packages.modules.top_names(owner)]
        needed += [name for name in packages if graph.packages.surely_imports(owner, name)]
        yield from (_fault(NamedFile("", owner), name) for name in sorted(needed)[:1])
    for name, path in graph.packages.needed_by_scripts(_own_sources(graph), gone).items():
        yield _fault(graph.catalog.file(path), name)


def _fault(file: NamedFile, module: str) -> Fault:
    facts = {"importer": file.name or file.owner, "module": module}
    return Fault("badly-packed/excluded", _KEEP, file, "", facts, group=module)


def _own_sources(graph: Graph) -> Iterator[str]:
    """Those of a Bazel program's own repository, or of a venv's own projects and loose files."""
    trees = (f"{each.file}.runfiles" for each in graph.install.start if each.file)
    for tree in trees:
        for folder, names, is_wheel in descend(Path(tree, "_main")):
            yield from (f"{folder}/{x}" for x in names if x.endswith(".py") and not is_wheel)
    projects = {name for each in graph.catalog for name in each.excluded.own_projects}
    for root in sorted({Path(x.location).parent for x in graph.catalog if any(x.excluded)}):
        wheels = [x for x in graph.catalog if Path(x.location).parent == root]
        if not any(each.is_alone and not each.recorded for each in wheels):
            yield from _unowned(graph, root, [x for x in wheels if x.name not in projects])


def _unowned(graph: Graph, root: Path, wheels: Sequence[Distribution]) -> Iterator[str]:
    """The modules in an import root, and the scripts of its venv, that are not these wheels'."""
    unlisted = {x for w in wheels if not w.recorded for x in graph.packages.modules.top_names(w)}
    files = set()
    for file in (path.relative_to(root).as_posix() for path in root.rglob("*.py")):
        names = name_of(file).split(".")
        if names[0] not in unlisted and UNIMPORTED_NAMES.isdisjoint(names):
            files.add(file)
    if base := data_base(str(root)):
        programs = (x for x in Path(base, "bin").glob("*") if x.is_file() and not x.is_symlink())
        files |= {os.path.relpath(x, root) for x in programs if _is_python_script(x)}
    for file in sorted(files.difference(*(each.recorded for each in wheels))):
        yield os.path.normpath(root / file)


def _is_python_script(path: Path) -> bool:
    with path.open("rb") as file:
        return scripts.is_python(file.read(4096))


def applied(graph: Graph, found: Sequence[Fault]) -> Iterator[Fault]:
    """The faults of the other rules, with the fix and the cost that an exclusion gives them."""
    wheels = {name for each in graph.catalog for name in each.excluded.wheels}
    for fault in found:
        if fault.code == "missing-library" and fault.library in graph.catalog.excluded_libraries:
            is_needed = _stops_an_import(graph, fault)
        elif fault.code == "unmet-requirement" and wheels.intersection(fault.repeats):
            is_needed = fault.kind != "unmet-requirement"
        else:
            yield fault
            continue
        if is_needed:
            yield replace(fault, fixes=_KEEP, blame=Blame.NOBODY, strikes=(), costs=Role.REQUIRED)
        else:
            fix = Advice("It was left out on purpose, with `exclude`.")
            yield replace(fault, fixes=(fix,), blame=Blame.NOBODY, costs=Role.OPTIONAL)


def _stops_an_import(graph: Graph, fault: Fault) -> bool:
    if fault.kind.endswith("opened"):  # The launcher refuses a file that would open the host's.
        return graph.target.is_read and fault.library in graph.search.host_names
    scopes = (each for each in graph.scopes if not each.opened_by)
    roots = (each.root for each in scopes if not set(fault.strikes).isdisjoint(each.members))
    return any(_is_imported(graph, path) for path in (*fault.strikes, *roots))


def _is_imported(graph: Graph, path: str) -> bool:
    policy, name = graph.search.policy, graph.catalog.name(path)
    if any(fnmatchcase(name, glob) for each in policy.frameworks for glob in each.loads):
        return True
    if graph.search.header(path) and not graph.catalog.owner(path) and is_extension_name(name):
        return True
    # Whatever else the policy requires is loaded at its first use.
    return not policy.is_required(name) and graph.usages.own(path).role <= Role.IMPORTED
