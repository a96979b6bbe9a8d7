"""Runs the rules. Where two find one cause, the report keeps the words of the earlier."""

from __future__ import annotations

from torchld.graph.build import Graph
from torchld.rules import (
    builds,
    container_toolkit,
    damage,
    doubts,
    drivers,
    exclusions,
    failed_imports,
    glibc,
    gpus,
    host,
    import_order,
    interpreter,
    libraries,
    locks,
    lost_wheels,
    opened,
    packing,
    pruned,
    split_packages,
    start,
    symbols,
    toolkit,
    users,
    variants,
    windows,
)
from torchld.rules.faults import Fault

_RULES = (
    interpreter.faults,
    start.faults,
    users.faults,
    locks.uninstallable,
    libraries.missing,
    symbols.faults,
    damage.libraries,
    damage.modules,
    builds.for_another_machine,
    builds.for_another_system,
    builds.for_another_python,
    builds.for_another_numpy,
    glibc.faults,
    windows.faults,
    variants.faults,
    pruned.faults,
    opened.faults,
    locks.rivals,
    locks.shadowed,
    host.faults,
    host.preloaded,
    lost_wheels.faults,
    import_order.faults,
    packing.faults,
    exclusions.faults,
    drivers.faults,
    gpus.faults,
    container_toolkit.faults,
    toolkit.faults,
    split_packages.faults,
    locks.unchecked,
    damage.metadata,
    damage.folders,
)


def faults(graph: Graph) -> list[Fault]:
    found = [fault for rule in _RULES for fault in rule(graph)]
    # A library that a lost wheel may have comes after that wheel, so that they make one finding.
    found.sort(key=lambda fault: fault.code == "missing-library" and bool(fault.repeats))
    found += (*failed_imports.faults(graph), *libraries.repaired(graph))
    found = list(exclusions.applied(graph, found))
    return failed_imports.without_guesses(graph, [*found, *doubts.faults(graph, found)])
