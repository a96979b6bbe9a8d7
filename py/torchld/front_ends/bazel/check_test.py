"""The main of `torch_check_test` and `NAME.check`.

It has an entry point for each of the two forms of a check in `rules/private/check_rules.bzl`.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from torchld import errors
from torchld import settings as settings_files
from torchld.errors import run_main
from torchld.front_ends.bazel import listing as listings
from torchld.front_ends.bazel import staging
from torchld.report import structured
from torchld.runtime.launcher.entry.runfiles import Runfiles, read_manifest


def main(_: object, runfiles: Runfiles, *, listing: str) -> NoReturn:
    """Run a check that is a `py_test`, and exit. The test's generated main calls this function."""
    sys.exit(run_main(lambda: _check_listing(runfiles, listing)))


def run_from_script(tree: str, listing: str, *_: str) -> int:
    """Run a check that `check.sh.tpl` or `check.bat.tpl` has started in the runfiles `tree`."""
    tree = os.path.abspath(tree)
    has_links = os.path.exists(os.path.join(tree, listing))
    listed_files = {} if has_links else read_manifest(os.path.join(tree, "MANIFEST"))
    return _check_listing(Runfiles(tree, listed_files), listing)


def _check_listing(runfiles: Runfiles, listing: str) -> int:
    manifest = listings.read_listing(runfiles.locate(listing), runfiles.locate)
    return _check(runfiles, manifest, **manifest.options)


def _check(
    runfiles: Runfiles,
    manifest: listings.ParsedListing,
    *,
    settings: str,
    launch: str,
    image: str,
    declared: dict[str, Any],
    live: bool | None,
) -> int:
    """Check the targets, print their reports, and return the test's exit status.

    The keyword arguments are the test's attributes, as `check_rules.bzl` writes them. `settings`
    and `image` are runfiles paths, or empty. `launch` has the attributes for the launcher, in the
    launcher's format, and `declared` has the other attributes that override a setting.
    """
    if settings:
        from_file = settings_files.load(runfiles.locate(settings))
    else:
        from_file = settings_files.Settings()
    check_settings = from_file.with_overrides(**declared)
    files = {name: runfiles.locate(name) for name in manifest.files}
    folders = {name for target in manifest.targets for name in target.folders}
    if image:
        image = runfiles.locate(image)
    with staging.temporary_runfiles(files, folders) as tree:
        reports = list(
            listings.check_targets(manifest, tree, check_settings, image, launch, live=live)
        )
    for target, report in reports:
        print(listings.render_report(target, report, verbose="--verbose" in sys.argv[1:]))
        if outputs := os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR"):
            name = target.label.lstrip("/:").replace("/", "_").replace(":", "_")
            Path(outputs, f"{name}.json").write_text(structured.render(report))
    return errors.worst_status(report.status for _, report in reports)
