"""Pairs of distributions that work together in one order of import, but not in the other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchld.checker.faults import Fault, Stake
from torchld.checker.fixes import Advice
from torchld.checker.imports.packages import Packages
from torchld.checker.roles import Roles
from torchld.checker.scopes import Scope
from torchld.checker.severities import Role, Scale
from torchld.checker.systems.interface import SystemRules
from torchld.inputs.catalog import Catalog, NamedFile

_IN_ONE_ORDER = Scale("warning", "warning", "warning", "note", "note")


def faults(
    scopes: Sequence[Scope], catalog: Catalog, packages: Packages, roles: Roles, system: SystemRules
) -> Iterator[Fault]:
    def module(file: NamedFile) -> str:
        names = packages.modules.top_level(file.owner) if file.owner else []
        package = file.name.partition("/")[0].partition(".")[0]
        return package if package in names or not names else names[0]

    for kind, first, second, library, symbols, facts in system.order_clashes(scopes):
        both = (roles.of([path]).role for path in (second, first))
        if kind == "import-order/name" and any(role > Role.USED for role in both):
            continue  # No import is seen to load one of the two.
        before, after = catalog.file(first), catalog.file(second)
        yield Fault(
            kind,
            "warning",
            (Advice(f"Import {module(after)} before {module(before)}."),),
            after,
            library or before.name.rpartition("/")[2],
            {"first": before, **facts},
            group=(before.owner or first, after.owner or second),
            symbols=symbols,
            stake=Stake(_IN_ONE_ORDER, (second,)),
        )
