"""The checker. It imports the runtime's search and plan, so what is checked is what is launched.

inputs -> inventory -> scopes -> diagnosis -> waivers -> reports
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torchld import inputs
from torchld.checker import diagnosis, live, scopes, waivers, wheels
from torchld.checker.diagnosis import host
from torchld.checker.findings import SEVERITIES, Report
from torchld.checker.inventory import Inventory
from torchld.settings import Settings

LIVE_SECONDS = 120


@contextmanager
def open_inventory(
    paths: Sequence[str],
    python: str | None,
    settings: Settings,
    *,
    launcher: bool = True,
    whole_wheels: bool = False,
) -> Iterator[Inventory]:
    """Any wheel files stay unpacked until the block ends."""
    with tempfile.TemporaryDirectory(prefix="torchld-") as scratch:
        install = inputs.resolve(
            paths, python, lambda files: wheels.unpack(files, Path(scratch), whole=whole_wheels)
        )
        yield Inventory(install, settings, launcher=launcher)


def report(
    inventory: Inventory, *, live_seconds: float | None = None, all_waivers_apply: bool = True
) -> Report:
    """With `live_seconds`, also load each file in a child and allow it that long."""
    loads = scopes.of(inventory)
    findings = diagnosis.findings(inventory, loads)
    if live_seconds is not None:
        findings += live.findings(inventory, loads, findings, live_seconds)
    findings = waivers.apply(inventory.settings.waivers, findings, report_unused=all_waivers_apply)
    if inventory.settings.strict:
        findings = [
            replace(f, severity="error") if f.severity == "warning" else f for f in findings
        ]
    return Report(
        tuple(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))),
        platform=str(inventory.baseline) if inventory.launcher else "this host",
        files=len(inventory.files),
        distributions=sum(1 for _ in inventory.catalog),
        minimum_host=host.minimum(inventory, loads),
    )
