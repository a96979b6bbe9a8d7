"""Turns scopes into findings: one for each cause, with its fix. Each module has one kind."""

from __future__ import annotations

from collections.abc import Sequence

from torchld.checker.findings import Finding
from torchld.checker.inventory import Inventory
from torchld.checker.rules import files, host, libraries, requirements, symbols, windows
from torchld.checker.scopes import Scope


def findings(inventory: Inventory, scopes: Sequence[Scope]) -> list[Finding]:
    found = [
        *libraries.missing(inventory, scopes),
        *symbols.missing(inventory, scopes),
        *files.unreachable(inventory, scopes),
        *files.damaged(inventory, scopes),
        *files.for_another_machine(inventory),
        *files.for_another_system(inventory),
        *files.for_another_python(inventory, scopes),
        *libraries.beyond_repair(inventory, scopes),
        *symbols.underlinked(inventory, scopes),
        *host.too_old(inventory, scopes),
        *(windows.long_paths(inventory, scopes) if inventory.is_windows else ()),
    ]
    # These would often be the same cause again, so each is told what has been said.
    found += list(libraries.pruned(inventory, scopes, found))
    found += files.rivals(inventory, scopes, found)
    found += host.shadowing(inventory, scopes, found)
    found += list(requirements.unmet(inventory, found))
    return [
        *found,
        *files.unreadable(inventory),
        *libraries.no_variant_loads(inventory, scopes),
        *host.executable_stacks(inventory, scopes),
        *libraries.repaired(inventory, scopes),
    ]
