"""Checks one candidate lock, and keeps what the search needs to know of it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from packaging.utils import canonicalize_name

from torchld.front_ends import checks
from torchld.front_ends.fix.moves import frameworks, project_of
from torchld.front_ends.request import Request
from torchld.graph.build import Graph
from torchld.report import assumptions
from torchld.report.findings import Finding
from torchld.report.report import Report
from torchld.rules.faults import Fault
from torchld.rules.fixes import AddRequirements
from torchld.sources.locks.pins import Lock, Pin
from torchld.sources.locks.wanted import Wanted


class Problem(NamedTuple):
    """A finding that keeps the check from passing."""

    fault: Fault
    finding: Finding

    @property
    def key(self) -> Hashable:
        """It is the same problem in another release of the wheel. Each lost project is its own."""
        added = (
            x for fix in self.fault.fixes if isinstance(fix, AddRequirements) for x in fix.pins
        )
        return self.fault.code, self.fault.distribution, frozenset(map(project_of, added))


class Attempt(NamedTuple):
    lock: Lock
    wanted: Wanted
    report: Report
    problems: Sequence[Problem]
    required: Mapping[str, bool]  # The projects that a wheel requires, and if at one exact release.
    bounding: frozenset[str]  # The projects that say which releases of a framework they take.

    @property
    def keys(self) -> set[Hashable]:
        return {each.key for each in self.problems}

    @property
    def versions(self) -> dict[str, str]:
        return {pin.name: pin.version for pin in self.lock.pins if pin.name}


def attempt(request: Request, pins: Sequence[Pin] | None = None) -> Attempt:
    """With other pins in place of the lock's own, if any are given."""

    def judge(graph: Graph) -> Attempt:
        report, causes = checks.report_of(graph, request)
        problems = [
            Problem(cause.fault, finding)
            for cause, finding in zip(causes, report.findings)
            if cause.severity == "error" or assumptions.is_doubt(cause)
        ]
        required: dict[str, bool] = {}
        bounding, known = set(), frameworks()
        for owner in graph.catalog:
            for each in graph.requirements.of(owner):
                name = canonicalize_name(each.name)
                required[name] = required.get(name, False) or "==" in str(each.specifier)
                if name in known and each.specifier:
                    bounding.add(owner.name)
        assert graph.install.lock
        return Attempt(*graph.install.lock, report, problems, required, frozenset(bounding))

    return checks.with_graph(request._replace(pins=pins), judge)
