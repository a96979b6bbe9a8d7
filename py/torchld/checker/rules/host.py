"""Findings about the host: what the wheels ask of it, and where its own libraries get in."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchld.checker import knowledge
from torchld.checker.findings import Finding, Severity
from torchld.checker.inventory import Inventory
from torchld.checker.rules import windows
from torchld.checker.scopes import Scope
from torchld.loader.search import Link
from torchld.targets import baseline

_FIRST_GLIBC_TO_REFUSE_EXECUTABLE_STACKS = (2, 41)
_FAMILY = re.compile(r"(GLIBC|GLIBCXX|CXXABI)_([\d.]+)")


class _Demand(NamedTuple):
    family: str
    version: tuple[int, ...]
    library: str
    path: str
    severity: Severity

    def __str__(self) -> str:
        return f"{self.family}_{'.'.join(map(str, self.version))}"


def _demands(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[_Demand]:
    """The symbol versions that locked files need from the host's libraries."""
    for scope in scopes:
        for path in filter(inventory.is_judged, scope.new):
            symbols = inventory.symbols(path)
            for library, name in symbols.needed_versions.values() if symbols else ():
                provider, match = scope.loaded.get(library), _FAMILY.fullmatch(name)
                if match and not (provider and inventory.is_judged(provider)):
                    version = knowledge.numbers(match[2])
                    yield _Demand(match[1], version, library, path, scope.severity)


def minimum(inventory: Inventory, scopes: Sequence[Scope]) -> dict[str, str]:
    """The oldest runtime libraries and driver on which the files that matter will load."""
    scopes = [scope for scope in scopes if scope.severity != "note"]
    newest = {each.family: each for each in sorted(_demands(inventory, scopes))}
    host = {}
    if "GLIBC" in newest:
        host["glibc"] = str(newest["GLIBC"]).removeprefix("GLIBC_")
    if "GLIBCXX" in newest:
        host["libstdc++"] = str(newest["GLIBCXX"])
    if version := windows.vc_runtime(inventory, scopes):
        host["vc_runtime"] = version
    required = (path for scope in scopes if scope.severity == "error" for path in scope.new)
    cuda = inventory.cuda_release(required)
    if cuda and (driver := knowledge.oldest_driver(cuda, is_windows=inventory.is_windows)):
        host["driver"] = driver
    return host


def too_old(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    declared = inventory.baseline
    if not (inventory.launcher or declared.is_declared):
        return  # The real host's libraries have been read, symbol by symbol.
    excess: dict[object, list[_Demand]] = {}
    for demand in _demands(inventory, scopes):
        limit, owner = declared.limit(demand.family), inventory.catalog.owner(demand.path)
        # A file that was built locally never promised to fit the other wheels' tags.
        is_bound = declared.is_declared or (owner and baseline.promised_glibc(owner))
        if limit and demand.version > limit and is_bound:
            excess.setdefault(owner or demand.path, []).append(demand)
    for demands in excess.values():
        first = demands[0]
        newest = {each.family: each for each in sorted(demands) if each.severity == first.severity}
        owner = inventory.catalog.owner(first.path)
        shown = next(iter(newest.values()))
        yield inventory.finding(
            "host-too-old",
            first.severity,
            f"{inventory.describe(shown.path)} needs {', '.join(map(str, newest.values()))},"
            f" which a {declared} host does not have.",
            "If your hosts are newer, say so with `platform` in the settings. If not, take a build"
            f" of {owner.name if owner else 'it'} for an older host.",
            library=shown.library,
            needer=shown.path,
        )


def executable_stacks(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    glibc = inventory.baseline.glibc if inventory.baseline.is_declared else None
    if sys.platform == "linux" and not (inventory.launcher or glibc):
        glibc = knowledge.numbers(os.confstr("CS_GNU_LIBC_VERSION") or "")
    is_refused = bool(glibc and glibc >= _FIRST_GLIBC_TO_REFUSE_EXECUTABLE_STACKS)
    seen = set()
    for scope in scopes:
        for path in filter(inventory.is_judged, scope.new):
            header, owner = inventory.search.header(path), inventory.catalog.owner(path)
            if (
                not header
                or header.is_program
                or not header.executable_stack
                or (owner or path) in seen
            ):
                continue
            seen.add(owner or path)
            severity: Severity = "error" if is_refused and scope.severity == "error" else "warning"
            yield inventory.finding(
                "executable-stack",
                "note" if inventory.is_dispensable(inventory.name(scope.root)) else severity,
                f"{inventory.describe(path)} asks for an executable stack, which glibc refuses"
                " from 2.41 on.",
                f"Take a newer {owner.name}, or run `patchelf --clear-execstack` on the file."
                if owner
                else "Link it with `-z noexecstack`.",
                about=path,
            )


def shadowing(
    inventory: Inventory, scopes: Sequence[Scope], said: Sequence[Finding]
) -> list[Finding]:
    """Without the launcher: the host's libraries that load in place of locked ones."""
    done = {finding.library for finding in said}
    found = []
    for scope in () if inventory.launcher else scopes:
        for link in (need.link for need in scope.needs if need.link.name not in done):
            is_cuda = link.name in inventory.policy.cuda and link.name not in inventory.allowed
            if not link.found or inventory.is_judged(link.found) or not (link.meant or is_cuda):
                continue
            done.add(link.name)
            route, fix = _route(inventory, link)
            instead = (
                f", not {inventory.describe(link.meant)}" if link.meant else "; no wheel has it"
            )
            found.append(
                inventory.finding(
                    "host-library",
                    "note" if scope.severity == "note" else "warning",
                    f"{inventory.describe(link.needer)} takes {route}{instead}.",
                    fix,
                    library=link.name,
                    needer=link.needer,
                )
            )
    return found


def lacks_symbols(inventory: Inventory, scope: Scope, library: str) -> tuple[str, str]:
    """The end of a sentence on a host library that is too old, and the fix."""
    link = next((need.link for need in scope.needs if need.provider == library), None)
    if link is None:
        return f"the host's {library} does not have.", "Start the program with `torchld run`."
    route, fix = _route(inventory, link)
    hidden = f" It hides {inventory.describe(link.meant)}." if link.meant else ""
    return f"{route}, does not have.{hidden}", fix


def _route(inventory: Inventory, link: Link) -> tuple[str, str]:
    folder = os.path.dirname(str(link.found))
    steps = inventory.search.steps(link.chain, link.name)
    source = next((step.source for step in steps if step.folder == folder), "its path")
    remove = f"Take {folder} off LD_LIBRARY_PATH"
    if link.meant:
        fix = f"{remove}, or start" if source == "LD_LIBRARY_PATH" else "Start"
        fix += " the program with `torchld run`."
    else:
        fix = (
            f"{remove}."
            if source == "LD_LIBRARY_PATH"
            else "Lock a wheel that has it, or update the host."
        )
    return f"the host's {link.found}, reached through {source}", fix
