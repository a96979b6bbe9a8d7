"""The main of `torch_check_test`. `rules/private/check_main.bzl` writes what it reads."""

from __future__ import annotations

import json
import os
import posixpath
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from torchld import inputs, settings
from torchld.checker import pipeline
from torchld.checker.inventory import Inventory
from torchld.checker.reports import structured, text
from torchld.errors import InputError
from torchld.runtime.runfiles import Runfiles

_ALREADY_LOCKED = """\
If the lock has that wheel already, the target does not depend on it. Add it to `deps`, or lock
with `--no-strip-extras`: rules_python follows cuda-toolkit[...] only if the lock names the extras.
"""


def main(_: object, runfiles: Runfiles, *, job: str) -> NoReturn:
    try:
        sys.exit(_check(runfiles, json.loads(job)))
    except InputError as error:
        print(f"torchld: {error}", file=sys.stderr)
        sys.exit(2)


def _check(runfiles: Runfiles, job: dict[str, Any]) -> int:
    file = job["settings"]
    stored = settings.load(runfiles.locate(file)) if file else settings.Settings()
    opens = {glob: tuple(names) for glob, names in job["opens"].items()}
    if not (
        stored.opens.items() <= opens.items()
        and stored.strategy in ("preload", job["strategy"])
        and set(stored.dll_folders) <= set(job["dll_folders"])
    ):
        raise InputError(
            f"{job['settings']}: a Bazel program takes `strategy`, `opens` and `dll-folders` from"
            " its attributes only; set them there too"
        )
    chosen = replace(
        stored, strategy=job["strategy"], opens=opens, dll_folders=tuple(job["dll_folders"])
    )
    chosen = chosen.overridden(strict=job["strict"], platform=job["platform"])
    status = 0
    for label, install in _targets(runfiles, job["listing"], job["workspace"]):
        # Targets share a settings file, so one of them may well have no use for a waiver.
        report = pipeline.report(Inventory(install, chosen, launcher=True), all_waivers_apply=False)
        print(f"{label}\n{text.render(report, verbose='--verbose' in sys.argv[1:])}")
        if any(f.severity == "error" and "lock again" in str(f.fix) for f in report.findings):
            print(_ALREADY_LOCKED)
        if outputs := os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR"):
            name = label.lstrip("/:").replace("/", "_").replace(":", "_")
            Path(outputs, f"{name}.json").write_text(structured.render(report))
        status = status or int(not report.ok)
    return status


def _targets(
    runfiles: Runfiles, listing: str, workspace: str
) -> Iterator[tuple[str, inputs.Install]]:
    targets: dict[str, dict[str, list[str]]] = {}
    for line in os.fsdecode(Path(runfiles.locate(listing)).read_bytes()).split("\n")[:-1]:
        kind, _, value = line.partition(" ")
        if kind == "target":
            entries = targets[value] = {"import": [], "file": []}
        else:
            entries[kind].append(value)
    for label, entries in targets.items():
        files = [posixpath.normpath(f"{workspace}/{path}") for path in entries["file"]]
        yield label, inputs.of_runfiles(runfiles, entries["import"], files)
