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
    """With no requirement, the resolver only makes the lock agree with its wheels' own."""

    requirements: tuple[str, ...]


class OtherRelease(NamedTuple):
    project: str
    newer: bool


class Remove(NamedTuple):
    project: str


Move = Union[Require, OtherRelease, Remove]


def frameworks() -> set[str]:
    return {each.package for each in policy.default().frameworks}


def of(fault: Fault) -> list[Move]:
    """In the order of the fixes, but those that move a framework come last."""
    moves = dict.fromkeys(move for fix in fault.fixes for move in _of(fix))
    return sorted(moves, key=lambda move: not frameworks().isdisjoint(projects(move)))


def projects(move: Move) -> list[str]:
    return list(map(project_of, move.requirements)) if isinstance(move, Require) else [move.project]


def project_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _of(fix: fixes.Fix) -> Iterator[Move]:
    if isinstance(fix, (fixes.Reinstall, fixes.Restore)):  # Here the wheel itself is at fault.
        yield from (OtherRelease(project_of(pin), x) for x in (True, False) for pin in fix.pins)
    elif isinstance(fix, fixes.LockChange):
        yield Require(fix.pins)
    elif isinstance(fix, fixes.MatchFramework):
        yield from (Require((pin,)) for pin in (fix.pin, fix.framework_pin) if pin)
        yield from (Require(()), OtherRelease(fix.project, True))
        yield OtherRelease(fix.framework.partition(" ")[0], False)
    elif isinstance(fix, fixes.RemoveRequirement):
        yield Remove(fix.project)
    elif isinstance(fix, fixes.Advice):
        yield from (OtherRelease(each, True) for each in fix.newer)
        yield from (OtherRelease(each, False) for each in fix.older)
