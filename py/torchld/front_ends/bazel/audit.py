"""The action of the `torch_audit` aspect, which checks targets that have no check of their own."""

from __future__ import annotations

from pathlib import Path

from torchld import settings as settings_files
from torchld.finding_table import look_up
from torchld.front_ends.bazel import listing, staging

_NEEDS_LAUNCHER = "This target has no launcher yet. Make it a py_torch_binary or py_torch_test.\n"


def write_report(
    output: Path, listing_file: str, file_map: str, settings_file: str, image: str
) -> int:
    """Check one target without importing it, and write the report. Print it if it has a problem."""
    settings = settings_files.load(settings_file) if settings_file else settings_files.Settings()
    parsed = listing.read_listing(listing_file)
    (target,) = parsed.targets
    lacks_launcher = target.is_program and not target.launch
    if lacks_launcher:
        # Check it as a library, which is assumed to get a launcher. So the audit shows what would
        # still be wrong after the target has become a `py_torch_binary`.
        target.is_program = False
    with staging.temporary_runfiles(staging.read_file_map(file_map), target.folders) as runfiles:
        ((_, report),) = listing.check_targets(parsed, runfiles, settings, image, live=False)
    text = listing.render_report(target, report)
    relies_on_launcher = any(look_up(finding.code).is_repair for finding in report.findings)
    must_add_launcher = lacks_launcher and relies_on_launcher
    if must_add_launcher:
        text += _NEEDS_LAUNCHER
    output.write_text(text, encoding="utf-8")
    if must_add_launcher or any(finding.severity != "note" for finding in report.findings):
        print(text, end="")
    return report.status
