"""Gives each fault its severity: first by who is to blame, then by how its file is reached."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from torchld.graph.roles import Role
from torchld.graph.usage import Usage, Usages
from torchld.report.findings import Severity
from torchld.rules.faults import Blame, Fault

# For each `Role`: required, imported, used, unknown, optional.
_SEVERITIES: dict[Blame, tuple[Severity, ...]] = {
    Blame.PROMISE: ("error", "error", "error", "error", "error"),
    Blame.NOBODY: ("error", "error", "warning", "note", "note"),
    Blame.HOST: ("warning", "warning", "warning", "note", "note"),
    Blame.VENDOR: ("error", "error", "error", "note", "note"),
    Blame.TARGET: ("error", "error", "error", "note", "note"),
    Blame.DAMAGE: ("error", "error", "warning", "warning", "warning"),
}


class Graded(NamedTuple):
    fault: Fault
    severity: Severity
    why_optional: str = ""  # A sentence, if that is what makes it a note.
    waived: str | None = None  # The waiver's reason.
    also_missing: tuple[str, ...] = ()  # Further libraries that have the same cause.


def graded(faults: Sequence[Fault], usages: Usages) -> list[Graded]:
    fatal = (x for x in faults if x.blame is not Blame.HOST and x.costs == Role.REQUIRED)
    unloadable = set(usages.with_users(path for fault in fatal for path in fault.strikes))
    return [grade(fault, usages, unloadable) for fault in faults]


def grade(fault: Fault, usages: Usages, unloadable: Container[str]) -> Graded:
    usage = usages.of(fault.strikes) if fault.strikes else Usage(Role.REQUIRED)
    blame, role, builds = fault.blame, usage.role, usage.builds
    if blame is Blame.PROMISE and (builds or usage.is_listed):
        blame = Blame.NOBODY
    if builds and blame is not Blame.HOST and all(path in unloadable for path in builds.paths):
        # The last speaks for them all. Builds for other releases of a framework show that the
        # package may need none with this one.
        is_needed = builds.role == Role.IMPORTED or not fault.code.endswith("-mismatch")
        if is_needed and builds.paths[-1] in usages.with_users(fault.strikes):
            role = builds.role
    severity = _SEVERITIES[blame][max(role, fault.costs)]
    return Graded(fault, severity, usage.why_optional * (severity == "note"))
