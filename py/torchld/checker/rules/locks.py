"""Locks that hold too much or too little, though no link shows it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from torchld import disk
from torchld.binaries.names import folded, is_dll_name
from torchld.checker.faults import Fault
from torchld.checker.fixes import Advice, LockChange, MatchFramework, MeetRequirements
from torchld.checker.requirements import Requirements, pin_of
from torchld.checker.scopes import Scope
from torchld.checker.systems.interface import SystemRules
from torchld.inputs.catalog import Catalog, NamedFile
from torchld.inputs.distributions import Distribution
from torchld.inputs.native_files import NativeFiles
from torchld.loader.search import Search


def other_copies(path: str, search: Search, catalog: Catalog, system: SystemRules) -> list[str]:
    """The files that other distributions offer under this one's name."""
    owner = catalog.owner(path)
    return [
        other
        for other in search.roots.libraries.get(folded(os.path.basename(path)), ())
        if (its := catalog.owner(other)) and not (owner and its.name == owner.name)
        if not catalog.is_shadowed(its) and disk.isfile(other) and system.clashes(path, other)
    ]


def rivals(
    scopes: Sequence[Scope],
    search: Search,
    catalog: Catalog,
    files: NativeFiles,
    system: SystemRules,
    known: Sequence[Fault],
) -> list[Fault]:
    """Two wheels that own one path, or that offer one library. One fault for each pair."""
    done = {fault.library for fault in known if fault.code == "missing-symbol"}
    used = {need.provider: True for scope in scopes for need in scope.needs if need.provider}
    paths = {**used, **dict.fromkeys(files.paths)}
    found: dict[frozenset[Distribution], Fault | None] = {}
    for path in sorted(paths, key=lambda each: folded(os.path.basename(each)) not in done):
        claimants, name = catalog.claimants(path), folded(os.path.basename(path))
        copies = other_copies(path, search, catalog, system) if path in used else []
        if len(claimants) > 1:
            kind, loser = "overwritten-file", claimants[1]
        elif claimants and copies and (other := catalog.owner(copies[0])):
            kind, loser = (
                "duplicate-library/dll" if is_dll_name(name) else "duplicate-library",
                other,
            )
        else:
            continue
        fix = f"Keep only one of {claimants[0].name} and {loser.name}, and install it afresh."
        fault = Fault(kind, "warning", (Advice(fix),), catalog.file(path), None, {"other": loser})
        found.setdefault(frozenset((claimants[0], loser)), None if name in done else fault)
    return list(filter(None, found.values()))


def unmet_requirements(
    catalog: Catalog, files: NativeFiles, requirements: Requirements, known: Sequence[Fault]
) -> list[Fault]:
    """Those of wheels with native files, less those that another fault's fix already names."""
    fixes = [fix for fault in known if fault.severity != "note" for fix in fault.fixes]
    named: set[str | None] = {p for fix in fixes if isinstance(fix, LockChange) for p in fix.pins}
    for fix in fixes:
        named.update((fix.pin, fix.framework_pin) if isinstance(fix, MatchFramework) else ())
    found = []
    # Conda solves by its own metadata, which may differ from what the wheel asked for.
    for owner in (each for each in catalog if files.of(each) and each.installer != "conda"):
        unmet = {}
        for requirement in requirements.of(owner):
            other, pin = catalog.named(requirement.name), pin_of(requirement)
            if pin not in named and not (other and other.satisfies(requirement)):
                unmet[pin] = f"{pin} ({f'you have {other.version}' if other else 'absent'})"
        if unmet:
            fix, facts = MeetRequirements(tuple(unmet)), {"unmet": ", ".join(unmet.values())}
            file = NamedFile("", owner)
            found.append(Fault("unmet-requirement", "warning", (fix,), file, None, facts))
    return found
