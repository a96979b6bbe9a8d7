"""Findings about the files themselves: damaged, for another target, or installed twice."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from torchld import platforms
from torchld.checker.distributions import Distribution
from torchld.checker.findings import Finding, Severity, worst
from torchld.checker.inventory import Inventory
from torchld.checker.scopes import Scope, severity_of
from torchld.runtime import elf

_LINKER_SCRIPT = re.compile(rb"\s*(/\*.*?\*/\s*)*(INPUT|GROUP|OUTPUT_FORMAT)\s*\(", re.DOTALL)
_OTHER_SYSTEMS = (b"MZ", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"\0asm")


def _severities(scopes: Sequence[Scope]) -> dict[str, Severity]:
    return {path: scope.severity for scope in scopes for path in scope.new}


def damaged(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    used = _severities(scopes)
    for path in dict.fromkeys([*inventory.files, *used]):
        try:
            elf.read(path)
            cause = inventory.damaged.get(path)
        except elf.Unloadable as error:
            cause = _look_closer(path, str(error), is_used=path in used)
        if cause:
            owner = inventory.catalog.owner(path)
            fix = f"Reinstall `{owner.pin}`." if owner else "Build or copy it again."
            yield Finding(
                "damaged-library",
                worst("warning", used.get(path) or severity_of(inventory, path)),
                f"{inventory.describe(path)} cannot be loaded: {cause}.",
                "Run `git lfs pull`." if "LFS" in cause else fix,
                library=os.path.basename(path),
                distribution=owner.name if owner else None,
            )


def _look_closer(path: str, cause: str, *, is_used: bool) -> str | None:
    if os.path.islink(path) and not os.path.exists(path):
        return "it is a broken symlink"
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return cause
    with open(path, "rb") as file:
        start = file.read(1024)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer"
    if _LINKER_SCRIPT.match(start):
        return "it is a linker script" if is_used else None
    return None if start.startswith(_OTHER_SYSTEMS) and not is_used else cause


def for_another_machine(inventory: Inventory) -> Iterator[Finding]:
    machines = {p: h.machine for p in inventory.files if (h := inventory.search.header(p))}
    owner = inventory.catalog.owner
    # Some wheels carry a copy for each machine.
    served = {owner(p) for p, machine in machines.items() if machine == inventory.baseline.machine}
    strays: dict[Distribution | str, list[str]] = {}
    for path, machine in machines.items():
        is_alone = owner(path) is None or owner(path) not in served
        is_required = severity_of(inventory, path) == "error"
        if machine != inventory.baseline.machine and (is_alone or is_required):
            strays.setdefault(owner(path) or path, []).append(path)
    for package, paths in strays.items():
        severity = worst(*(severity_of(inventory, path) for path in paths))
        path = next(path for path in paths if severity_of(inventory, path) == severity)
        yield Finding(
            "wrong-architecture",
            severity,
            f"{inventory.describe(path)} is for {platforms.machine_name(machines[path])},"
            f" not {inventory.baseline}.",
            f"Lock or build it for {inventory.baseline}.",
            library=os.path.basename(path),
            distribution=package.name if isinstance(package, Distribution) else None,
        )


def for_another_python(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    wanted = inventory.python_abi
    seen: set[Distribution | str] = set()
    for path, severity in _severities(scopes).items():
        abis = inventory.python_abis_of(path)
        owner = inventory.catalog.owner(path)
        if wanted and abis and wanted not in abis and (owner or path) not in seen:
            seen.add(owner or path)
            yield Finding(
                "python-abi",
                severity,
                f"{inventory.describe(path)} is for Python {_dotted(min(abis))},"
                f" not {_dotted(wanted)}.",
                f"Lock or build it for Python {_dotted(wanted)}.",
                library=os.path.basename(path),
                distribution=owner.name if owner else None,
            )


def _dotted(abi: str) -> str:
    return f"{abi[0]}.{abi[1:]}"


def rivals(inventory: Inventory, scopes: Sequence[Scope], said: Sequence[Finding]) -> list[Finding]:
    """Two wheels that own one path, or that offer one library. One finding for each pair."""
    done = {finding.library for finding in said if finding.code == "missing-symbol"}
    providers = [need.provider for scope in scopes for need in scope.needs if need.provider]
    found: dict[frozenset[Distribution], Finding | None] = {}
    used = set(providers)
    for path in sorted(
        dict.fromkeys(providers + inventory.files), key=lambda p: os.path.basename(p) not in done
    ):
        claimants, name = inventory.catalog.claimants(path), os.path.basename(path)
        copies = inventory.other_copies(path) if path in used else []
        if len(claimants) > 1:
            code, (winner, loser) = "overwritten-file", claimants[:2]
            text = f"{winner} overwrote {inventory.name(path)}, which {loser} also owns."
        elif claimants and copies and (other := inventory.catalog.owner(copies[0])):
            code, winner, loser = "duplicate-library", claimants[0], other
            text = f"{winner} and {loser} both offer {name}. The copy of {winner.name} wins."
        else:
            continue
        fix = f"Keep only one of {winner.name} and {loser.name}, and install it afresh."
        finding = Finding(code, "warning", text, fix, library=name, distribution=winner.name)
        found.setdefault(frozenset((winner, loser)), None if name in done else finding)
    return list(filter(None, found.values()))
