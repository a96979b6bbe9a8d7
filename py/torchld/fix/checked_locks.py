"""Describes a checked lock for the search: which problems it has, and which pins have changed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from packaging.utils import canonicalize_name

from torchld.checking.lock_checks import CheckedInstall
from torchld.fix import moves
from torchld.report import assumptions
from torchld.report.findings import Finding
from torchld.rules.faults import Fault
from torchld.rules.fixes import AddRequirements
from torchld.sources.locks.pins import PinSet

_PYTHON_ERROR = "live-failure/python"


class BlockingFinding(NamedTuple):
    """A finding that keeps one install from passing the check. The search calls it a problem."""

    install: int
    fault: Fault
    finding: Finding

    @property
    def signature(self) -> Hashable:
        """A value that identifies the problem, whatever the wheel's release and the install.

        It has the fault's code, its project, and the projects that its fixes would add.
        """
        missing_projects: set[str] = set()
        for fix in self.fault.fixes:
            if isinstance(fix, AddRequirements):
                missing_projects.update(moves.project_name(pin) for pin in fix.pins)
        return self.fault.code, self.fault.distribution, frozenset(missing_projects)

    @property
    def key(self) -> Hashable:
        """Like `signature`, but it differs between installs."""
        return self.install, self.signature


class PinChange(NamedTuple):
    """A project that is added, removed or moved to another release. The fields are JSON keys."""

    project: str
    old: str | None  # The old version, or None if the project is added.
    new: str | None  # The new version, or None if the project is removed.

    def __str__(self) -> str:
        if self.old is None:
            return f"add {self.project} {self.new}"
        if self.new is None:
            return f"remove {self.project} {self.old}"
        return f"{self.project} {self.old} -> {self.new}"


def locked_versions(lock: PinSet) -> dict[str, str]:
    """Return the version of each project, leaving out the user's own, which come from folders."""
    return {
        pin.name: pin.version
        for pin in lock.pins
        if pin.name and not (pin.is_direct and pin.needs_build)
    }


def pin_changes(before: Sequence[PinSet], after: Sequence[PinSet]) -> list[PinChange]:
    """Return the pins that differ between two lists of installs, which are in the same order.

    A change that several installs share is listed once.
    """
    changes = []
    for old_lock, new_lock in zip(before, after):
        old = locked_versions(old_lock)
        new = locked_versions(new_lock)
        for project in sorted({*old, *new}):
            if old.get(project) != new.get(project):
                changes.append(PinChange(project, old.get(project), new.get(project)))
    return list(dict.fromkeys(changes))


class CheckedLock:
    """The result of checking every install of the user's lock, or of a candidate to replace it."""

    def __init__(
        self, installs: Sequence[CheckedInstall], original: CheckedLock | None = None
    ) -> None:
        """`original` is the user's own lock, if this is a candidate to replace it."""
        self.installs = installs
        self.locks = [install.lock for install in installs]
        # The projects whose import raises a Python error.
        self.raising_projects: set[str | None] = {
            graded.fault.distribution
            for install in installs
            for graded in install.causes
            if graded.fault.kind == _PYTHON_ERROR
        }
        # The check lets a Python error pass, but a fix must not bring a new one.
        newly_raising = self.raising_projects - original.raising_projects if original else set()
        self.problems: list[BlockingFinding] = []
        for index, install in enumerate(installs):
            for graded, finding in zip(install.causes, install.report.findings):
                fault = graded.fault
                raises_now = fault.kind == _PYTHON_ERROR and fault.distribution in newly_raising
                if graded.severity == "error" or assumptions.is_doubt(graded) or raises_now:
                    self.problems.append(BlockingFinding(index, fault, finding))
        self.problem_keys = {problem.key for problem in self.problems}

    @cached_property
    def versions(self) -> list[Mapping[str, str]]:
        """For each install, the version of each project."""
        return [locked_versions(lock) for lock in self.locks]

    @property
    def problem_count(self) -> int:
        """The number of problems. One that installs share, in the same release, counts once."""
        distinct = set()
        for problem in self.problems:
            version = self.versions[problem.install].get(problem.fault.distribution or "")
            distinct.add((problem.signature, version))
        return len(distinct)

    def projects_that_limit_a_framework(self, install: int) -> set[str]:
        """Return the projects that require a range of a framework's releases, as in `torch>=2`."""
        frameworks = moves.framework_names()
        projects = set()
        for project, requirements in self.installs[install].requirements.items():
            for requirement in requirements:
                if canonicalize_name(requirement.name) in frameworks and requirement.specifier:
                    projects.add(project)
        return projects
