"""Finds symbols that a file needs, and that none of the files loaded with it defines.

The code of the fault depends on who should have had the symbols: a framework (such as
`torch-mismatch`), the interpreter (`python-abi`), or any other library (`missing-symbol`).
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torchld.graph.build import Graph
from torchld.graph.requirements import format_requirement
from torchld.graph.scopes import Scope
from torchld.graph.systems.interface import INTERPRETER, UnresolvedSymbol
from torchld.rules import host
from torchld.rules.blame import blame_for_symbols, lost_requirements
from torchld.rules.faults import Blame, Fault, Mitigation
from torchld.rules.fixes import (
    AddRequirements,
    Advice,
    ChangePins,
    Fix,
    RemoveRequirement,
    UseLauncher,
    fix_for_framework_mismatch,
    project_names,
)
from torchld.rules.locks import find_competing_copies
from torchld.runtime.formats.names import fold_case
from torchld.runtime.model.policy import Framework

_RELEASE_IN_SYMBOL = re.compile(rb"_(\d\d)_(\d)$")  # As in __nvJitLinkComplete_12_4.


@dataclass
class _MissingSymbols:
    """The symbols that one file fails to get from one library, or from a framework."""

    scope: Scope
    path: str  # The file that needs the symbols.
    framework: Framework | None
    library: str | None  # None if a framework should have them, or if no library can be named.
    symbols: list[UnresolvedSymbol] = field(default_factory=list)

    @property
    def names(self) -> list[bytes]:
        return [symbol.name for symbol in self.symbols]


def find_faults(graph: Graph) -> Iterator[Fault]:
    groups = _group_missing_symbols(graph)
    built_for_other_framework = {
        _owner_or_path(graph, missing) for missing in groups if missing.framework
    }
    for missing in groups:
        if missing.framework:
            yield from _framework_mismatch(graph, missing, missing.framework)
        elif missing.library == INTERPRETER:
            owner = graph.catalog.find_owner(missing.path)
            text = f"Take a build of {owner.name if owner else 'it'} for this Python."
            fix = Advice(text, newer=project_names(owner))
            yield _make_fault(graph, missing, "python-abi/symbols", fix)
        elif missing.library in missing.scope.host_files:
            yield _missing_in_host_library(graph, missing, str(missing.library))
        elif missing.library:
            yield _missing_in_locked_library(graph, missing, missing.library)
        # No library can be named. If the wheel was built for another release of its framework,
        # these symbols are most likely the framework's too, and that fault already covers them.
        elif _owner_or_path(graph, missing) not in built_for_other_framework:
            kind = "missing-symbol/anywhere"
            yield _make_fault(graph, missing, kind, _fix_for_unknown_library(graph, missing.path))


def _group_missing_symbols(graph: Graph) -> list[_MissingSymbols]:
    """Group the unresolved symbols by the file that needs them, and by who should have them."""
    groups: dict[tuple[str, bool, str | None], _MissingSymbols] = {}
    for scope in graph.scopes:
        for path in scope.new_members:
            for symbol in graph.unresolved.get(path, ()):
                if symbol.is_unchecked or symbol.is_assumed:
                    continue
                if symbol.is_framework_symbol:
                    framework = scope.framework
                else:
                    framework = _framework_to_blame(graph, path, symbol.library)
                library = None if framework else symbol.library
                key = (path, bool(framework), library)
                if key not in groups:
                    groups[key] = _MissingSymbols(scope, path, framework, library)
                groups[key].symbols.append(symbol)
    return list(groups.values())


def _framework_to_blame(graph: Graph, path: str, library: str | None) -> Framework | None:
    """Return the framework that ships a library, unless the file at `path` is part of it too.

    To the files outside a framework, all of its libraries count as one.
    """
    policy = graph.search.policy
    framework = policy.framework_shipping(library or "")
    if framework == policy.framework_holding(graph.catalog.display_name(path)):
        return None
    return framework


def _fix_for_unknown_library(graph: Graph, path: str) -> Fix:
    """Return the fix for symbols that no particular library is expected to have."""
    owner = graph.catalog.find_owner(path)
    if owner is None:
        return Advice("Link it against the library that defines the missing symbols.")
    if lost := lost_requirements(graph, owner):
        return AddRequirements(tuple(dict.fromkeys(map(format_requirement, lost))))
    own_project = project_names(owner)
    return Advice(f"Take another release of {owner.name}.", newer=own_project, older=own_project)


def _owner_or_path(graph: Graph, missing: _MissingSymbols) -> object:
    return graph.catalog.find_owner(missing.path) or missing.path


def _make_fault(
    graph: Graph,
    missing: _MissingSymbols,
    kind: str,
    fix: Fix,
    library_name: str = "",
    **facts: object,
) -> Fault:
    are_all_delayed = all(symbol.is_delayed for symbol in missing.symbols)
    return Fault(
        kind,
        (fix,),
        graph.catalog.named_file(missing.path),
        needed_library=library_name,
        facts=facts,
        # A library that is too old is one cause, however many packages it breaks.
        group=missing.library if library_name else _owner_or_path(graph, missing),
        affected_files=(missing.path,),
        mitigations=Mitigation.AFTER_IMPORT.when(are_all_delayed),
        symbols=tuple(dict.fromkeys(name.decode(errors="replace") for name in missing.names)),
    )


def _framework_mismatch(
    graph: Graph, missing: _MissingSymbols, framework: Framework
) -> Iterator[Fault]:
    """Yield the fault for a file that was built for another release or C++ ABI of a framework."""
    builds = graph.frameworks
    name = framework.package
    unmet = (need.link.name for need in missing.scope.dependencies if not need.provider)
    lacks_cuda = any(library in graph.search.policy.cuda for library in unmet)
    if lacks_cuda and builds.describe_cuda_mismatch(framework, missing.path):
        return  # The fault for the missing CUDA library already says that the builds differ.
    owner = graph.catalog.find_owner(missing.path)
    cause = (
        builds.describe_release_mismatch(framework, owner) or f" It was built for another {name}."
    )
    compiler_flag = ""
    abi = graph.binding.other_cxx_abi(missing.scope, missing.names)
    if abi is not None:
        cause += f" It uses the other C++ ABI: this {name} has _GLIBCXX_USE_CXX11_ABI={abi}."
        compiler_flag = f"-D_GLIBCXX_USE_CXX11_ABI={abi}"
    fix = fix_for_framework_mismatch(builds.find_matching_pins(framework, owner), compiler_flag)
    locked = graph.catalog.find_distribution(name)
    kind = f"{name}-mismatch/framework"
    fault = _make_fault(graph, missing, kind, fix, framework=locked or name, cause=cause)
    yield replace(fault, blame=blame_for_symbols(graph, missing.path, locked), dedupe_keys=(fix,))


def _name_in_scope(scope: Scope, library: str) -> str:
    """Return the name by which the file at the path `library` was asked for."""
    names = (name for name, path in scope.loaded.items() if path == library)
    return next(names, fold_case(os.path.basename(library)))


def _missing_in_locked_library(graph: Graph, missing: _MissingSymbols, library: str) -> Fault:
    cause, fix = _explain_locked_library(graph, missing, library)
    provider = graph.catalog.named_file(library)
    name = _name_in_scope(missing.scope, library)
    fault = _make_fault(graph, missing, "missing-symbol", fix, name, provider=provider, cause=cause)
    # A plugin may take its symbols from whatever opens it, so its library may only be a guess. That
    # is not so for an extension module, which Python opens.
    is_guess = all(symbol.is_guess for symbol in missing.symbols)
    if is_guess and not graph.binding.is_extension(missing.path):
        return fault
    for owner in graph.catalog.claimants(library):
        if blame_for_symbols(graph, missing.path, owner) is Blame.PROMISE:
            return replace(fault, blame=Blame.PROMISE, group=provider.owner)
    return fault


def _missing_in_host_library(graph: Graph, missing: _MissingSymbols, library: str) -> Fault:
    link = next(
        (need.link for need in missing.scope.dependencies if need.provider == library), None
    )
    if library in graph.target.preloads:
        route, fix = host.describe_preload_route(library)
        provider = f"{route},"
    elif link:
        route, fix = host.describe_route(graph.search, link)
        provider = f"{route},"
    else:
        fix = UseLauncher()
        provider = f"the host's {library}"
    cause = ""
    if link and link.locked_path:
        cause = f" It hides {graph.catalog.named_file(link.locked_path)}."
    name = _name_in_scope(missing.scope, library)
    return _make_fault(graph, missing, "missing-symbol", fix, name, provider=provider, cause=cause)


def _explain_locked_library(
    graph: Graph, missing: _MissingSymbols, library: str
) -> tuple[str, Fix]:
    """Return a sentence on why a locked library lacks the symbols (or ""), and the fix."""
    owners = graph.catalog.claimants(library)
    if len(owners) > 1:
        winner, loser = owners[:2]
        text = f" {winner} overwrote the copy from {loser}."
        return text, RemoveRequirement(winner.name, then_reinstall=loser.pin)
    owner = owners[0] if owners else None
    if owner:
        for requirer in graph.catalog:
            if unmet := graph.requirements.unmet_by(owner, requirer):
                text = f" {requirer} requires {unmet.name}{unmet.specifier}."
                return text, ChangePins((format_requirement(unmet),))
    name = owner.name if owner else os.path.basename(library)
    if copies := find_competing_copies(graph, library):
        return f" It hides {graph.catalog.named_file(copies[0])}.", RemoveRequirement(name)
    for symbol in missing.names:
        match = _RELEASE_IN_SYMBOL.search(symbol)
        if match and owner and owner.version.startswith(f"{match[1].decode()}."):
            release = b".".join(match.groups()).decode()
            text = f" The symbol was added in release {release}."
            return text, ChangePins((f"{name}>={release}",))
    both = project_names(owner, graph.catalog.find_owner(missing.path))
    text = f"Take the release of {name} that it was built against."
    return "", Advice(text, newer=both, older=both)
