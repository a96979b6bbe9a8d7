"""Says which wheels were imported, and why any were not. It says the same of the start."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchld.graph.build import Graph
from torchld.graph.observed import Cause, error_line
from torchld.rules import start as start_rules

_REASONS = {
    Cause.MISSING_LIBRARY: "a library is missing",
    Cause.REFUSED_FILE: "a native file does not load",
    Cause.INITIALISER: "a native module fails to start",
    Cause.CRASH: "the import crashes",
    Cause.MISSING_MODULE: "a module is missing",
    Cause.PYTHON_ERROR: "Python code raises an error",
    Cause.TIMEOUT: "the import timed out",
    Cause.NO_GPU: "there is no GPU or driver",
    Cause.NO_DISPLAY: "there is no display or device",
    Cause.NO_NETWORK: "there is no network",
    Cause.READ_ONLY: "the files are read-only",
    Cause.THIS_MACHINE: "this machine lacks a library, or has an older one",
    Cause.OWN_CODE: "your own code, or a project with no wheel, is needed",
}


def summary(graph: Graph, reword: Callable[[str], str]) -> dict[str, Any]:
    """Return the value of the key `imports` in `docs/report.schema.json`."""
    observed = graph.observed
    reasons: dict[str, str] = {}
    for module, (wheel, is_programs, failure) in observed.results.items():
        if failure and not failure.clash and (wheel or is_programs):
            reason = f"{_REASONS[failure.cause]}: {reword(failure.text)}"
            reasons.setdefault(wheel.name if wheel else module, reason)
    return {
        "imported": [each.name for each in observed.imported],
        "not_imported": reasons,
        "skipped": observed.why_none and reword(observed.why_none),
    }


def start(graph: Graph, reword: Callable[[str], str]) -> dict[str, Any] | None:
    """Return the value of the key `start`, or None if there is no command to start."""
    host, starts = graph.target.host, graph.observed.starts
    has_command = any(each.arguments for each in graph.install.start)
    if not (has_command and (graph.install.tars or (host and host.root))):
        return None
    for each in reversed(starts):
        if each.error and start_rules.is_left_to_the_base(graph, each):
            why = f"this machine cannot stand in for a base image ({error_line(each.error)})"
            return {"checked": False, "reason": reword(why)}
        if each.error or each.has_wheels:
            return {"checked": True, "reason": None}
        if each.python:
            why = f"its first Python, {each.python}, does not have the wheels"
            return {"checked": False, "reason": why}
    why = starts[0].why_unchecked if starts else "nothing could be run"
    return {"checked": False, "reason": reword(why)}
