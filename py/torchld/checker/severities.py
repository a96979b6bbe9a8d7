"""How bad a fault is."""

from __future__ import annotations

from typing import Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


def worst(*severities: Severity) -> Severity:
    return min(severities, key=SEVERITIES.index)


def mildest(*severities: Severity) -> Severity:
    return max(severities, key=SEVERITIES.index)
