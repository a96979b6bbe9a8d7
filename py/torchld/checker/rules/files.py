"""Findings about the files themselves: damaged, for another target, or installed twice."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from torchld import disk, platforms
from torchld.checker.findings import Finding, Severity, worst
from torchld.checker.inventory import Inventory
from torchld.checker.rules import requirements
from torchld.checker.scopes import Scope, severity_of
from torchld.inputs.distributions import Distribution
from torchld.loader.roots import folded
from torchld.targets import baseline

_LINKER_SCRIPT = re.compile(rb"\s*(/\*.*?\*/\s*)*(INPUT|GROUP|OUTPUT_FORMAT)\s*\(", re.DOTALL)
_GLIBC_TOKEN = re.compile(r"\$(\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)\b)")
_OTHER_SYSTEMS = (b"MZ", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"\0asm")


def _severities(scopes: Sequence[Scope]) -> dict[str, Severity]:
    return {path: scope.severity for scope in scopes for path in scope.new}


def damaged(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    used = _severities(scopes)
    for path in dict.fromkeys([*inventory.files, *used]):
        cause = inventory.damaged.get(path)
        if not inventory.search.header(path):
            cause = _look_closer(path, inventory.search.unloadable[path], is_used=path in used)
        if cause:
            owner = inventory.catalog.owner(path)
            fix = f"Reinstall `{owner.pin}`." if owner else "Build or copy it again."
            yield inventory.finding(
                "damaged-library",
                worst("warning", used.get(path) or severity_of(inventory, path)),
                f"{inventory.describe(path)} cannot be loaded: {cause}.",
                "Run `git lfs pull`." if "LFS" in cause else fix,
                about=path,
            )


def unreadable(inventory: Inventory) -> Iterator[Finding]:
    """What keeps the check from seeing all that it should, other than a library."""
    for distribution in inventory.catalog:
        if damage := distribution.damage:
            file = f"{os.path.basename(distribution.location)}/{damage[0]}"
            yield Finding(
                "damaged-metadata",
                "warning",
                f"{file} cannot be used: {damage[1]}.",
                f"Reinstall `{distribution.pin}`.",
                distribution=distribution.name,
            )
    for folder, cause in inventory.roots.unreadable.items():
        name = inventory.name(folder) or folder
        text = f"The folder {name} was not checked: {cause.lower()}."
        yield Finding("unreadable-folder", "warning", text, "Make it readable.", library=name)


def unreachable(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    """glibc replaces these words in a path even if they are part of a folder's name."""
    for scope in () if inventory.is_windows else scopes:
        for path in scope.new:
            if token := _GLIBC_TOKEN.search(path):
                text = f"glibc cannot open {path}: it replaces the {token[0]} in that path."
                fix = "Rename the folder."
                yield inventory.finding("unreadable-folder", scope.severity, text, fix, about=path)
                return


def _look_closer(path: str, cause: str, *, is_used: bool) -> str | None:
    if os.path.islink(disk.noted(path)) and not disk.exists(path):
        return "it is a broken symlink"
    if not (disk.isfile(path) and os.access(path, os.R_OK)):
        return cause
    with open(path, "rb") as file:
        start = file.read(1024)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer"
    if _LINKER_SCRIPT.match(start):
        return "it is a linker script" if is_used else None
    is_other_format = start.startswith(_OTHER_SYSTEMS) and cause.startswith("it is not a")
    return None if is_other_format and not is_used else cause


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
    for paths in strays.values():
        severity = worst(*(severity_of(inventory, path) for path in paths))
        path = next(path for path in paths if severity_of(inventory, path) == severity)
        yield inventory.finding(
            "wrong-architecture",
            severity,
            f"{inventory.describe(path)} is for {platforms.machine_name(machines[path])},"
            f" not {inventory.baseline}.",
            f"Lock or build it for {inventory.baseline}.",
            about=path,
        )


def for_another_system(inventory: Inventory) -> Iterator[Finding]:
    """Wheels for Windows among wheels for Linux, or the reverse. Others may carry files of both."""
    seen: set[Distribution | str] = set()
    for path in inventory.foreign_files:
        owner = inventory.catalog.owner(path)
        if owner is None:
            is_stray = path in inventory.install.files and not inventory.files
        else:
            is_stray = baseline.is_for_windows(owner) == (not inventory.is_windows)
        if is_stray and (owner or path) not in seen and not inventory.catalog.is_shadowed(owner):
            seen.add(owner or path)
            names = (
                [owner.name, *(r.name for r in requirements.of(inventory, owner))] if owner else []
            )
            yield inventory.finding(
                "wrong-architecture",
                "error" if "torch" in names else "warning",
                f"{inventory.describe(path)} is for"
                f" {'Linux' if inventory.is_windows else 'Windows'}, not {inventory.baseline}.",
                f"Lock or build it for {inventory.baseline}.",
                about=path,
            )


def for_another_python(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    wanted = inventory.python_abi
    seen: set[Distribution | str] = set()
    for path, severity in _severities(scopes).items():
        abis = inventory.python_abis_of(path)
        owner = inventory.catalog.owner(path)
        if wanted and abis and wanted not in abis and (owner or path) not in seen:
            seen.add(owner or path)
            yield inventory.finding(
                "python-abi",
                severity,
                f"{inventory.describe(path)} is for Python {_dotted(min(abis))},"
                f" not {_dotted(wanted)}.",
                f"Lock or build it for Python {_dotted(wanted)}.",
                about=path,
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
        dict.fromkeys(providers + inventory.files),
        key=lambda p: folded(os.path.basename(p)) not in done,
    ):
        claimants, name = inventory.catalog.claimants(path), os.path.basename(path)
        copies = inventory.other_copies(path) if path in used else []
        if len(claimants) > 1:
            code, (winner, loser) = "overwritten-file", claimants[:2]
            text = f"{winner} overwrote {inventory.name(path)}, which {loser} also owns."
        elif claimants and copies and (other := inventory.catalog.owner(copies[0])):
            code, winner, loser = "duplicate-library", claimants[0], other
            text = f"{winner} and {loser} both offer {name}. The copy of {winner.name} wins."
            if inventory.is_windows:
                text = f"{winner} and {loser} have different DLLs named {name}."
                text += " The one that loads first serves both."
        else:
            continue
        fix = f"Keep only one of {winner.name} and {loser.name}, and install it afresh."
        finding = Finding(code, "warning", text, fix, library=name, distribution=winner.name)
        found.setdefault(frozenset((winner, loser)), None if folded(name) in done else finding)
    return list(filter(None, found.values()))
