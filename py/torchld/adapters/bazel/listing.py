"""Checks the targets that `rules/private/shipped_files.bzl` lists."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchld.checker import pipeline
from torchld.checker.findings import Report
from torchld.checker.inventory import Inventory
from torchld.inputs import runfiles_trees
from torchld.launcher.entry import bazel as program
from torchld.launcher.entry.runfiles import Runfiles
from torchld.reports import text
from torchld.settings import Settings

_ALREADY_LOCKED = """\
If the lock has that wheel already, the target does not depend on it. Add it to `deps`, or lock
with `--no-strip-extras`: rules_python follows cuda-toolkit[...] only if the lock names the extras.
"""


@dataclass
class Target:
    label: str
    launch: dict[str, Any] | None = None  # None for a target with no launcher.
    imports: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


@dataclass
class Listing:
    workspace: str = ""
    targets: list[Target] = field(default_factory=list)

    def runfiles_path(self, short_path: str) -> str:
        return posixpath.normpath(f"{self.workspace}/{short_path}")


def lines_of(path: str) -> list[str]:
    return os.fsdecode(Path(path).read_bytes()).split("\n")[:-1]


def read(path: str) -> Listing:
    listing = Listing()
    for line in lines_of(path):
        kind, _, value = line.partition(" ")
        if kind == "workspace":
            listing.workspace = value
        elif kind == "target":
            listing.targets.append(Target(value))
        elif kind == "launch":
            listing.targets[-1].launch = json.loads(value)
        elif kind == "import":
            listing.targets[-1].imports.append(value)
        else:
            listing.targets[-1].files.append(listing.runfiles_path(value))
    return listing


def reports(
    listing: Listing,
    runfiles: Runfiles,
    settings: Settings,
    overrides: dict[str, Any] | None = None,
    *,
    live: bool = False,
) -> Iterator[tuple[Target, Report]]:
    """Targets that ship the same files are checked once, and no library is read twice."""
    known: dict[str, Report] = {}
    tables: dict[str, Any] = {}
    for target in listing.targets:
        chosen = settings
        if target.launch:  # What is checked must be what that target's launcher will do.
            chosen = replace(chosen, strategy="preload", opens={}, dll_folders=())
            chosen = _with(chosen, *program.options(runfiles, **target.launch))
        chosen = _with(chosen, **overrides) if overrides else chosen
        install = runfiles_trees.of_files(runfiles, target.imports, target.files)
        if (key := repr((install, chosen))) not in known:
            known[key] = pipeline.report(
                Inventory(install, chosen, launcher=True, tables=tables),
                live_seconds=pipeline.LIVE_SECONDS if live else None,
                all_waivers_apply=False,  # Targets share a settings file.
            )
        yield target, known[key]


def _with(settings: Settings, strategy: str, opens: str, dll_folders: list[str]) -> Settings:
    return settings.overridden(
        strategy=strategy,
        opens={**settings.opens, **json.loads(opens)},
        dll_folders=(*dll_folders, *settings.dll_folders),
    )


def render(target: Target, report: Report, *, verbose: bool = False) -> str:
    lacks_wheel = any(f.severity == "error" and "lock again" in str(f.fix) for f in report.findings)
    return f"{target.label}\n{text.render(report, verbose=verbose)}" + _ALREADY_LOCKED * lacks_wheel
