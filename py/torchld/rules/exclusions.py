"""What a program's layers leave out on purpose is a fault only if an import needs it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from torchld.graph.build import Graph
from torchld.graph.imports.modules import UNIMPORTED_NAMES, name_of
from torchld.graph.roles import Role
from torchld.rules.faults import Blame, Fault
from torchld.rules.fixes import Advice
from torchld.runtime.formats.names import is_extension_name
from torchld.sources.catalog import NamedFile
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
    """That of a Bazel program's own repository, or of a venv's own projects and loose modules."""
    trees = (f"{each.file}.runfiles" for each in graph.install.start if each.file)
    for tree in trees:
        for folder, names, is_wheel in descend(Path(tree, "_main")):
            yield from (f"{folder}/{x}" for x in names if x.endswith(".py") and not is_wheel)
    projects = {name for each in graph.catalog for name in each.excluded.own_projects}
    for root in sorted({Path(x.location).parent for x in graph.catalog if any(x.excluded)}):
        wheels = (x for x in graph.catalog if Path(x.location).parent == root)
        records = [each.recorded for each in wheels if each.name not in projects]
        if all(records):  # Without a RECORD, any file may be a wheel's.
            files = {path.relative_to(root).as_posix() for path in root.rglob("*.py")}
            for file in sorted(files.difference(*records)):
                if UNIMPORTED_NAMES.isdisjoint(name_of(file).split(".")):
                    yield str(root / file)


def applied(graph: Graph, found: Sequence[Fault]) -> Iterator[Fault]:
    """The faults of the other rules, with the fix and the cost that an exclusion gives them."""
    wheels = {name for each in graph.catalog for name in each.excluded.wheels}
    for fault in found:
        if fault.code == "missing-library" and fault.library in graph.catalog.excluded_libraries:
            is_needed = _stops_an_import(graph, fault)
        elif fault.code == "unmet-requirement" and wheels.intersection(fault.repeats):
            is_needed = fault.kind not in ("unmet-requirement", "unmet-requirement/doubt")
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
