"""Findings about symbols that nothing in a file's scope offers, grouped by who should have."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torchld.binaries.elf_symbols import Reference, Symbols
from torchld.checker import knowledge
from torchld.checker.findings import Finding, Severity, worst
from torchld.checker.inventory import Inventory
from torchld.checker.rules import host, libraries, requirements, torch_builds, windows
from torchld.checker.scopes import Scope
from torchld.inputs.distributions import Distribution
from torchld.loader.roots import folded

_TORCH = "torch"  # Stands for all of torch's libraries where a culprit is named.
_SHORTEST_FAMILY_PREFIX = 4


@dataclass
class _Gap:
    """What the files of one distribution fail to get from one library."""

    severity: Severity
    scope: Scope
    needers: list[str] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)


def missing(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    gaps: dict[tuple[str | None, Distribution | str | None], _Gap] = {}
    for scope in scopes:
        for path in scope.new:
            if not inventory.is_judged(path) and path in inventory.policy.host:
                continue
            faults = (
                _unresolved_imports(inventory, scope, path)
                if inventory.is_windows
                else ((*fault, scope.severity) for fault in _unresolved(inventory, scope, path))
            )
            for culprit, name, severity in faults:
                # A library that is too old is one cause, however many packages it fails.
                is_shared_cause = culprit not in (None, _TORCH)
                package = None if is_shared_cause else inventory.catalog.owner(path) or path
                gap = gaps.setdefault((culprit, package), _Gap(severity, scope))
                gap.severity = worst(gap.severity, severity)
                gap.needers.append(path)
                gap.names.append(name)
    for (culprit, package), gap in gaps.items():
        # Symbols that no library is blamed for go with torch's, if the package lacks those too.
        if culprit is not None or (_TORCH, package) not in gaps:
            yield from _finding(inventory, culprit, gap)


def underlinked(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    """Libraries that load together with their user, but not ahead of it."""
    for scope in scopes:
        pending = set(scope.new)
        for link, members in scope.preloads:
            for path in filter(pending.__contains__, members):
                pending.remove(path)
                if names := _borrowed_at_load(inventory, scope, members, path):
                    why = f"{inventory.name(path)} takes {min(names)} from a file it does not link"
                    yield libraries.cannot_preload(inventory, scope, link, why)


def _borrowed_at_load(
    inventory: Inventory, scope: Scope, members: tuple[str, ...], path: str
) -> list[str]:
    symbols, unread = inventory.symbols(path), _unread_libraries(inventory, scope)
    if symbols is None:
        return []
    borrowed = set(_out_of_scope(inventory, replace(scope, members=members), symbols, unread))
    borrowed = {each for each in borrowed if not knowledge.host_supplies(each.name, unread)}
    if borrowed:
        borrowed -= set(_out_of_scope(inventory, scope, symbols, unread))
    at_load = (each for each in borrowed if each.version or each.name in symbols.bound_at_load)
    return [each.name.decode(errors="replace") for each in at_load]


def _unresolved_imports(
    inventory: Inventory, scope: Scope, path: str
) -> Iterator[tuple[str | None, bytes, Severity]]:
    is_torchs = inventory.name(path).startswith("torch/")
    for dll, name, severity in windows.unresolved(inventory, scope, path):
        yield _TORCH if dll in inventory.policy.torch and not is_torchs else dll, name, severity


def _unresolved(
    inventory: Inventory, scope: Scope, path: str
) -> Iterator[tuple[str | None, bytes]]:
    """Each symbol or version that a file will not get, with the library that is to blame."""
    symbols = inventory.symbols(path)
    if symbols is None:
        return
    unread = _unread_libraries(inventory, scope)
    references = _out_of_scope(inventory, scope, symbols, unread)
    named = {each.version for each in references}
    for version in symbols.needed_versions.values():
        provider = scope.loaded.get(version.library)
        theirs = inventory.symbols(provider) if provider else None
        offered = theirs.defined_versions.values() if theirs else ()
        if offered and version.name not in offered and version not in named:
            yield provider, os.fsencode(f"version {version.name}")
    unknown = [name for name in unread if not knowledge.exports_are_known(name)]
    is_torch_unknown = any(name in inventory.policy.torch for name in unknown)
    for reference in references:
        if reference.version:
            yield scope.loaded.get(reference.version.library), reference.name
        elif scope.after_torch and torch_builds.is_torch_symbol(reference.name):
            if not is_torch_unknown:
                yield _TORCH, reference.name
        elif not (
            unknown
            or knowledge.host_supplies(reference.name, unread)
            or _own_supplier(inventory, scope, path, reference)
        ):
            yield _likeliest_source(inventory, scope, path, reference.name), reference.name


def _unread_libraries(inventory: Inventory, scope: Scope) -> set[str]:
    """The libraries in a scope whose symbols are not at hand: missing, damaged, or the host's."""
    headers = filter(None, map(inventory.search.header, scope.members))
    return {
        name
        for header in headers
        for name in header.needed
        if name not in scope.loaded or not inventory.symbols(scope.loaded[name])
    }


def _out_of_scope(
    inventory: Inventory, scope: Scope, symbols: Symbols, unread: set[str]
) -> list[Reference]:
    references = [
        each for each in symbols.references if not (each.version and each.version.library in unread)
    ]
    for table in filter(None, map(inventory.symbols, (*scope.members, *scope.shared))):
        if references and table is not symbols:
            references = table.lacking(references)
    return references


def _own_supplier(inventory: Inventory, scope: Scope, path: str, wanted: Reference) -> str | None:
    """Packages often open a library of their own RTLD_GLOBAL first, which headers do not show."""
    owner = inventory.catalog.owner(path)
    siblings = inventory.files_of(owner) if owner and scope.severity != "error" else []
    return next(
        (f for f in siblings if (t := inventory.symbols(f)) and not t.lacking([wanted])), None
    )


def assumed_global(inventory: Inventory, scope: Scope) -> list[str]:
    """The libraries that the root's package is taken to have opened RTLD_GLOBAL before it."""
    symbols, unread = inventory.symbols(scope.root), _unread_libraries(inventory, scope)
    suppliers = (
        _own_supplier(inventory, scope, scope.root, reference)
        for reference in (_out_of_scope(inventory, scope, symbols, unread) if symbols else ())
        if not knowledge.host_supplies(reference.name, unread)
    )
    return list(dict.fromkeys(filter(None, suppliers)))


def _likeliest_source(inventory: Inventory, scope: Scope, path: str, name: bytes) -> str | None:
    """The linked library with the most names of this one's family, as `nccl` is."""
    header = inventory.search.header(path)
    linked = [scope.loaded[n] for n in (header.needed if header else ()) if n in scope.loaded]
    linked = [each for each in linked if not inventory.is_from_host(os.path.basename(each))]
    # A mangled name's family is its namespace, which follows a prefix that all such names share.
    family = name[: _SHORTEST_FAMILY_PREFIX * (2 if name.startswith(b"_Z") else 1)]
    counts = {
        each: sum(defined.startswith(family) for defined in table.definitions)
        + os.fsencode(os.path.basename(each)).removeprefix(b"lib").startswith(family)
        for each in linked
        if (table := inventory.symbols(each))
    }
    best = max(counts, key=counts.__getitem__, default=None)
    if best is None or not (counts[best] or len(counts) == 1):
        return None
    is_torchs = best in inventory.policy.torch and not inventory.name(path).startswith("torch/")
    return _TORCH if is_torchs else best


def _finding(inventory: Inventory, culprit: str | None, gap: _Gap) -> Iterator[Finding]:
    needer, *others = dict.fromkeys(gap.needers)
    owner = inventory.catalog.owner(needer)
    names = list(dict.fromkeys(name.decode(errors="replace") for name in gap.names))
    what = names[0] if len(names) == 1 else f"{len(names)} symbols, such as {names[0]},"
    text = f"{inventory.describe(needer)} needs {what}"
    code, library = "missing-symbol", None
    if culprit == _TORCH:
        if torch_builds.cuda_mismatch(inventory, needer, "") and _lacks_library(inventory, gap):
            return  # The missing CUDA library has told this story.
        code = "torch-mismatch"
        text += f" that {inventory.catalog.named('torch') or 'torch'} does not have."
        text += torch_builds.built_for(inventory, owner) or " It was built for another torch."
        abi, fix = _abi_mismatch(inventory, gap), torch_builds.fix(inventory, owner)
        if abi is not None:
            text += f" It uses the other C++ ABI: this torch has _GLIBCXX_USE_CXX11_ABI={abi}."
            fix = fix if owner else f"{fix[:-1]}, with `-D_GLIBCXX_USE_CXX11_ABI={abi}`."
    elif culprit:
        names_of = (name for name, path in gap.scope.loaded.items() if path == culprit)
        library = next(names_of, folded(os.path.basename(culprit)))
        cause, fix = _why_lacking(inventory, gap.scope, culprit)
        text += f" that {cause}"
    else:
        text += " that nothing in its scope defines."
        fix = f"Take another release of {owner.name}." if owner else "Link it with their library."
    yield inventory.finding(
        code,
        gap.severity,
        text,
        fix,
        library=library,
        needer=needer,
        also_needed_by=tuple(map(inventory.name, others)),
        symbols=tuple(names),
    )


def _lacks_library(inventory: Inventory, gap: _Gap) -> bool:
    return any(not n.provider and n.link.name in inventory.policy.cuda for n in gap.scope.needs)


def _abi_mismatch(inventory: Inventory, gap: _Gap) -> int | None:
    """Torch's `_GLIBCXX_USE_CXX11_ABI`, if the missing names show that the file has the other."""
    if inventory.is_windows:
        return None
    torchs = [path for path in gap.scope.members if path in inventory.policy.torch]
    torch_is_new = torch_builds.cxx11_abi(filter(None, map(inventory.symbols, torchs)))
    file_is_new = any(b"cxx11" in name for name in gap.names)
    file_is_old = not file_is_new and any(b"Ss" in name for name in gap.names)  # std::string
    return torch_is_new if (file_is_old if torch_is_new else file_is_new) else None


def _why_lacking(inventory: Inventory, scope: Scope, library: str) -> tuple[str, str]:
    if not inventory.is_judged(library):
        return host.lacks_symbols(inventory, scope, library)
    text = f"{inventory.describe(library)} does not have."
    claimants = inventory.catalog.claimants(library)
    if len(claimants) > 1:
        winner, loser = claimants[:2]
        return (
            f"{text} {winner} overwrote the copy from {loser}.",
            f"Remove {winner.name} from your requirements, then reinstall `{loser.pin}`.",
        )
    if claimants and (broken := requirements.broken_by(inventory, claimants[0])):
        requirement, asker = broken
        text += f" {asker} requires {requirement.name}{requirement.specifier}."
        return text, requirements.repin(requirement)
    for other in inventory.other_copies(library):
        text += f" It hides {inventory.describe(other)}."
        return text, f"Remove {claimants[0].name if claimants else library} from your requirements."
    name = claimants[0].name if claimants else os.path.basename(library)
    return text, f"Take the release of {name} that it was built against."
