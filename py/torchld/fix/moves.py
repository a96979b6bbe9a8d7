"""Turns a finding's typed fixes into the changes of pins that are worth a try."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Union

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld.rules import fixes
from torchld.rules.faults import Fault
from torchld.runtime.model import policy


class Require(NamedTuple):
    """Requirements for the lock to meet. If there are none, it is just resolved again."""

    requirements: tuple[str, ...]


class OtherRelease(NamedTuple):
    project: str
    newer: bool
    is_guess: bool = False  # The finding does not suggest it.


class Remove(NamedTuple):
    project: str


Move = Union[Require, OtherRelease, Remove]


def frameworks() -> set[str]:
    return {each.package for each in policy.default().frameworks}


def from_fixes(fault: Fault) -> list[Move]:
    """Return the moves in the order of the fixes. Those that move a framework come last."""
    moves = dict.fromkeys(move for fix in fault.fixes for move in _from_fix(fix))
    return sorted(moves, key=lambda move: not frameworks().isdisjoint(projects(move)))


def guesses(fault: Fault) -> list[Move]:
    """Return the last resort. Any fault may be one that another release of the wheel lacks."""
    if not (project := fault.distribution):
        return []
    tried = from_fixes(fault)
    sides = (newer for newer in (True, False) if OtherRelease(project, newer) not in tried)
    return [OtherRelease(project, newer, is_guess=True) for newer in sides]


def projects(move: Move) -> list[str]:
    return list(map(project_of, move.requirements)) if isinstance(move, Require) else [move.project]


def project_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _from_fix(fix: fixes.Fix) -> Iterator[Move]:
    if isinstance(fix, (fixes.Reinstall, fixes.Restore)):  # Here the wheel itself is at fault.
        yield from (OtherRelease(project_of(pin), x) for x in (True, False) for pin in fix.pins)
    elif isinstance(fix, fixes.LockChange):
        yield Require(fix.pins)
    elif isinstance(fix, fixes.MatchFramework):
        yield from (Require((pin,)) for pin in (fix.pin, fix.framework_pin) if pin)
        # Not an older release: far enough back, one passes only because it has no native code.
        yield from (Require(()), OtherRelease(fix.project, True))
        yield OtherRelease(fix.framework.partition(" ")[0], False)
    elif isinstance(fix, fixes.RemoveRequirement):
        yield Remove(fix.project)
    elif isinstance(fix, fixes.Advice):
        yield from (OtherRelease(each, True) for each in fix.newer)
        yield from (OtherRelease(each, False) for each in fix.older)
