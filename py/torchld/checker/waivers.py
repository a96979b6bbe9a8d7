"""Turns the findings that a user has waived into notes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from torchld.checker.findings import Finding
from torchld.settings import Waiver


def apply(
    waivers: Sequence[Waiver], findings: Sequence[Finding], *, report_unused: bool
) -> list[Finding]:
    result = []
    for finding in findings:
        waiver = next((waiver for waiver in waivers if _matches(waiver, finding)), None)
        result.append(
            replace(finding, severity="note", waived=waiver.reason) if waiver else finding
        )
    for waiver in waivers if report_unused else ():
        if not any(_matches(waiver, finding) for finding in findings):
            about = " ".join(part for part in (waiver.library, waiver.distribution) if part != "*")
            result.append(
                Finding(
                    "unused-waiver",
                    "warning",
                    f"The waiver of {waiver.code}{about and f' for {about}'} matches no finding.",
                    "Remove it from the settings.",
                )
            )
    return result


def _matches(waiver: Waiver, finding: Finding) -> bool:
    def fold(name: str) -> str:
        return name.lower().replace("_", "-")

    return (
        fold(waiver.code) == finding.code
        and fnmatchcase(fold(finding.library or ""), fold(waiver.library))
        and fnmatchcase(fold(finding.distribution or ""), fold(waiver.distribution))
    )
