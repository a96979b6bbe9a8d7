"""Runs the stages of a check."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchld import inputs
from torchld.checker import rules as diagnosis
from torchld.checker import scopes, waivers
from torchld.checker.findings import SEVERITIES, Finding, Report
from torchld.checker.inventory import Inventory
from torchld.checker.rules import host
from torchld.settings import Settings

LIVE_SECONDS = 120


@contextmanager
def open_inventory(
    given: Sequence[str] | inputs.Install,
    python: str | None,
    settings: Settings,
    *,
    launcher: bool = True,
    whole_wheels: bool = False,
) -> Iterator[Inventory]:
    """Any wheels and PEX files stay unpacked until the block ends."""
    with tempfile.TemporaryDirectory(prefix="torchld-") as scratch:
        unpack = partial(_unpack, Path(scratch), settings.platform, whole_wheels)
        if not isinstance(given, inputs.Install):
            given = inputs.resolve(given, python, unpack, deep=True)
        yield Inventory(given, settings, launcher=launcher)


def _unpack(
    scratch: Path, platform: str | None, whole: bool, packed: Sequence[Path]
) -> inputs.Install:
    from torchld.inputs import pex, wheels  # Here, since most checks need neither.

    wheels.reject_rivals(packed)
    files = [file for path in packed for file in (path, *path.glob(".deps/*")) if file.is_file()]
    progress = wheels.Progress(sum(file.stat().st_size for file in files))
    unpacker = wheels.Unpacker(scratch, progress, whole=whole)
    install = inputs.Install(unpacked=(str(scratch),))
    try:
        for path in packed:
            if inputs.is_pex(path):
                install += pex.unpack(path, unpacker, platform)
            else:
                install += inputs.Install((unpacker.wheel(path),))
    finally:
        progress.clear()
    return install


def report(
    inventory: Inventory, *, live_seconds: float | None = None, all_waivers_apply: bool = True
) -> Report:
    """With `live_seconds`, also load each file in a child and allow it that long."""
    loads = scopes.of(inventory)
    findings = diagnosis.findings(inventory, loads)
    if live_seconds is not None:
        from torchld.checker import live

        findings += live.findings(inventory, loads, findings, live_seconds)
    return Report(
        tuple(graded(inventory.settings, findings, all_waivers_apply=all_waivers_apply)),
        platform=str(inventory.baseline) if inventory.launcher else "this host",
        files=len(inventory.files),
        distributions=sum(1 for _ in inventory.catalog),
        minimum_host=host.minimum(inventory, loads),
    )


def graded(
    settings: Settings, findings: list[Finding], *, all_waivers_apply: bool
) -> list[Finding]:
    """With the severities that the settings give them, the worst first."""
    findings = waivers.apply(settings.waivers, findings, report_unused=all_waivers_apply)
    if settings.strict:
        findings = [
            replace(f, severity="error") if f.severity == "warning" else f for f in findings
        ]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
