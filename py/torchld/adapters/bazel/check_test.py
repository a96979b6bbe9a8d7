"""The main of `torch_check_test` and `NAME.check`."""

from __future__ import annotations

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

from torchld import settings as settings_files
from torchld.adapters.bazel import layout
from torchld.adapters.bazel import listing as listings
from torchld.errors import exit_status
from torchld.launcher.entry.runfiles import Runfiles
from torchld.reports import structured


def main(_: object, runfiles: Runfiles, **attributes: Any) -> NoReturn:
    sys.exit(exit_status(lambda: _check(runfiles, **attributes)))


def _check(
    runfiles: Runfiles,
    *,
    listing: str,
    settings: str,
    launch: str,
    image: str,
    declared: dict[str, Any],
    modes: list[str],
) -> int:
    stored = (
        settings_files.load(runfiles.locate(settings)) if settings else settings_files.Settings()
    )
    chosen = stored.overridden(strict="strict" in modes, **declared)
    targets, status = listings.read(runfiles.locate(listing)), 0
    places, is_live = {name: runfiles.locate(name) for name in targets.files}, "live" in modes
    with nullcontext(runfiles) if is_live else layout.laid_out(places) as tree:
        reports = list(
            listings.reports(
                targets, tree, chosen, image and runfiles.locate(image), launch, live=is_live
            )
        )
    for target, report in reports:
        print(listings.render(target, report, verbose="--verbose" in sys.argv[1:]))
        if outputs := os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR"):
            name = target.label.lstrip("/:").replace("/", "_").replace(":", "_")
            Path(outputs, f"{name}.json").write_text(structured.render(report))
        status = status or int(not report.ok)
    return status
