"""What a check returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


def worst(*severities: Severity) -> Severity:
    return min(severities, key=SEVERITIES.index)


def mildest(*severities: Severity) -> Severity:
    return max(severities, key=SEVERITIES.index)


@dataclass(frozen=True)
class Finding:
    """One cause of trouble. Files are named by their path below the import root."""

    code: str
    severity: Severity
    message: str
    fix: str | None
    library: str | None = None
    needed_by: str | None = None
    distribution: str | None = None  # The one that holds `needed_by`, or else `library`.
    also_needed_by: tuple[str, ...] = ()
    symbols: tuple[str, ...] = ()
    searched: tuple[str, ...] = ()
    waived: str | None = None  # The waiver's reason.


@dataclass(frozen=True, repr=False)
class Report:
    """True if there are no errors. `str()` gives the text report."""

    findings: tuple[Finding, ...]
    platform: str
    files: int
    distributions: int
    minimum_host: Mapping[str, str]

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        from torchld.reports import text

        return text.render(self)
