"""Finds the faults that one finding stands for. A report merges all faults that have one cause."""

from __future__ import annotations

from collections.abc import Iterable

from torchld.report.grade import GradedFault


def faults_behind(cause: GradedFault, faults: Iterable[GradedFault]) -> list[GradedFault]:
    """Return a finding's cause, followed by each of `faults` that has its code and its group."""
    if cause.fault.group is None:
        return [cause]
    key = (cause.fault.code, cause.fault.group)
    same_group = [other for other in faults if (other.fault.code, other.fault.group) == key]
    return [cause, *same_group]
