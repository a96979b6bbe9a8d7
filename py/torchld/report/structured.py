"""The report for programs. `docs/report.schema.json` describes it."""

from __future__ import annotations

import json
from dataclasses import asdict, fields

from torchld.report.findings import Finding
from torchld.report.report import Report

_SCHEMA = 1


def render(report: Report) -> str:
    return json.dumps({"schema": _SCHEMA, "ok": report.ok, **asdict(report)}, indent=2) + "\n"


def parse(text: str) -> Report:
    data = json.loads(text)
    findings = tuple(
        Finding(**{k: tuple(v) if isinstance(v, list) else v for k, v in each.items()})  # type: ignore[arg-type]
        for each in data["findings"]
    )
    return Report(findings, *(data[field.name] for field in fields(Report)[1:]))
