"""What a check returns, in words. The attributes are the keys of the JSON report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torchld.checker.severities import Severity

OPTIONAL = " The file is optional. "  # In a message, the reason follows this.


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


@dataclass(frozen=True)
class Result:
    findings: tuple[Finding, ...]
    platform: str
    files: int
    distributions: int
    minimum_host: Mapping[str, str]

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)
