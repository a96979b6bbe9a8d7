"""The report for programs. `docs/report.schema.json` describes it."""

from __future__ import annotations

import json
from dataclasses import asdict

from torchld.checker.findings import Report

_SCHEMA = 1


def render(report: Report) -> str:
    return json.dumps({"schema": _SCHEMA, "ok": report.ok, **asdict(report)}, indent=2) + "\n"
