"""Prints a report for people: what was checked, each finding with its fix, and the verdict.

The verdict is always the last line, and is never wrapped. Logs and build tools often show only that
line, so it must stay short however many libraries and wheels there are.
"""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from torchld.finding_table import look_up
from torchld.report.findings import MINIMUM_HOST, OPTIONAL_FILE, SEVERITIES, Finding, ReportData

# Takes a style (a key of `_STYLES`) and a text, and returns the text in that style.
Paint = Callable[[str, str], str]
# For each exit status, the style and the word of its verdict.
VERDICTS = {0: ("ok", "OK"), 1: ("error", "FAILED"), 2: ("warning", "UNDECIDED")}

_WIDTH = 100
_MAX_NAMES = 3  # In a list of files, wheels or installs.
_MAX_LIBRARIES_IN_VERDICT = 5
_MAX_REASONS_IN_VERDICT = 4
_STYLES = {"error": "1;31", "warning": "1;33", "note": "36", "fix": "1;32", "ok": "1;32"}
# For each key of `not_checked`, the noun that it counts and the phrase around that count.
_NOT_CHECKED = {
    "imports": ("import", "{} that may fail"),
    "projects": ("project", "{} with no wheel"),
    "folders": ("folder", "{} that cannot be read"),
    "files": ("file", "the symbols that {} may take from the host"),
    "symbols": ("symbol", "{} that only a load with RTLD_GLOBAL could supply"),
    "gpu_files": ("file", "the GPU code of {}, which cannot be read"),
}


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def painter(*, colour: bool) -> Paint:
    """Return the function that styles a text, with the terminal's colours or with none."""
    return _paint_in_colour if colour else _paint_plainly


def _paint_plainly(style: str, text: str) -> str:
    return text


def _paint_in_colour(style: str, text: str) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on. A file may have any name."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def count_noun(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 library" or "2 libraries"."""
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"


def wrap(text: str, indent: str) -> str:
    """Wrap a text, with its later lines indented by two more spaces. Paths are never broken."""
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _first_few(names: Sequence[str]) -> str:
    """List the first few names and count the others, as in "a, b, c and 2 more"."""
    shown = ", ".join(names[:_MAX_NAMES])
    if len(names) > _MAX_NAMES:
        return f"{shown} and {len(names) - _MAX_NAMES} more"
    return shown


def render(
    report: ReportData, *, colour: bool = False, verbose: bool = False, hint: str = ""
) -> str:
    """Return the whole text of a report. `hint` is a sentence to add to the last line."""
    paint = painter(colour=colour)
    if report.installs:
        lines = list(_install_sections(report.installs, paint, verbose))
        passed = sum(install.ok for install in report.installs)
        tally = f"{passed} of {len(report.installs)} installs passed"
        last_line = f"{paint(*VERDICTS[report.status])}: {tally}. {describe_coverage(report)}"
    else:
        lines = _body(report, paint, verbose)
        last_line = format_verdict(report, paint, verbose=verbose)
    if hint:
        last_line = f"{last_line.rstrip('.')}. {printable(hint)}"
    return "\n".join([*lines, last_line]) + "\n"


def _install_sections(installs: Sequence[ReportData], paint: Paint, verbose: bool) -> Iterator[str]:
    """Yield the text for each install. What several installs share is written only once."""
    equal_reports: dict[str, list[ReportData]] = {}
    for install in installs:
        equal_reports.setdefault(repr(install._replace(checked="")), []).append(install)
    shown: set[Finding] = set()
    for install, *others in equal_reports.values():
        new = tuple(finding for finding in install.findings if _comparable(finding) not in shown)
        heading, *rest = _body(install._replace(findings=new), paint, verbose)
        lines = [heading]
        if others:
            names = _first_few([other.checked for other in others])
            lines.append(wrap(f"The same holds for {names}.", ""))
        repeated = [
            _short_name(finding)
            for finding in install.findings
            if finding not in new and _is_shown(finding, verbose)
        ]
        if repeated:
            names = ", ".join(dict.fromkeys(repeated))
            lines.append(wrap(f"It has these findings from above too: {names}.", ""))
        # The launcher's repairs are never marked as shown, since each install's summary counts its
        # own.
        shown.update(_comparable(finding) for finding in new if not look_up(finding.code).is_repair)
        yield "\n".join([*lines, *rest, format_verdict(install, paint, verbose=verbose), ""])


def _comparable(finding: Finding) -> Finding:
    """Return the finding without `searched`, so that it can be recognised in another install."""
    return finding._replace(searched=())


def _short_name(finding: Finding) -> str:
    name = f"{finding.severity}[{finding.code}]"
    return f"{name} of {finding.distribution}" if finding.distribution else name


def _is_shown(finding: Finding, verbose: bool) -> bool:
    return verbose or finding.severity != "note"


def _body(report: ReportData, paint: Paint, verbose: bool) -> list[str]:
    """Return all the lines of the report on one install, except for the verdict."""
    entries: dict[object, list[Finding]] = {}
    for position, finding in enumerate(report.findings):
        if _is_shown(finding, verbose):
            entries.setdefault(_shared_entry_key(finding) or position, []).append(finding)
    lines = [_heading(report)]
    if entries:
        lines.append("")
    for first, *rest in entries.values():
        lines += [*format_entry(first, rest, paint), ""]
    return [*lines, *_summary(report)]


def _heading(report: ReportData) -> str:
    files = count_noun(report.files, "native file")
    wheels = count_noun(report.distributions, "distribution")
    target = [report.platform, *report.gpus]
    if report.driver:
        target.append(f"driver {report.driver}")
    return printable(f"Checked {files} of {wheels} in {report.checked}, for {', '.join(target)}.")


def _shared_entry_key(finding: Finding) -> object:
    """Return a key that is equal for findings which are printed together, as one entry.

    Only notes and the launcher's repairs can share an entry. Any other finding gets None.
    """
    if look_up(finding.code).is_repair:
        return finding.code, finding.severity, finding.waived
    if finding.severity == "note":
        why_optional = finding.message.partition(OPTIONAL_FILE)[2]
        return finding.code, finding.distribution, finding.waived, why_optional or finding.fix
    return None


def format_entry(
    first: Finding, rest: Sequence[Finding] = (), paint: Paint = _paint_plainly, prefix: str = ""
) -> Iterator[str]:
    """Yield the lines for a finding. `rest` are further findings that share its entry."""
    label = f"{prefix}{first.severity}[{first.code}]"
    # The label is painted after wrapping, so that its colour codes do not count as columns.
    wrapped = wrap(f"{label}: {first.message}", "")
    yield paint(first.severity, label) + wrapped[len(label) :]
    if first.fix:
        # A fix is not wrapped, so that the user can paste a command or a setting from it.
        yield f"  {paint('fix', 'fix:')} {printable(first.fix)}"
    for detail in _details(first, rest):
        yield wrap(detail, "  ")


def _details(first: Finding, rest: Sequence[Finding]) -> Iterator[str]:
    """Yield the lines of an entry that follow its message and its fix."""
    if first.waived:
        yield f"waived: {first.waived}"
    if rest:
        names = (finding.library or finding.needed_by or finding.message for finding in rest)
        yield f"the same goes for: {', '.join(names)}"
    if first.also_missing:
        yield f"also missing: {', '.join(first.also_missing)}"
    if first.also_needed_by:
        label = (
            "the same goes for" if look_up(first.code).other_files_share_fault else "also needed by"
        )
        yield f"{label}: {_first_few(first.also_needed_by)}"
    if first.searched:
        yield f"looked in: {', '.join(first.searched)}"


def _summary(report: ReportData) -> Iterator[str]:
    """Yield the lines between the findings and the verdict, which say what a host must supply."""
    if report.ok:  # Otherwise the findings say why the imports have failed.
        wheels_by_reason: dict[str, list[str]] = {}
        for wheel, reason in report.imports["not_imported"].items():
            wheels_by_reason.setdefault(reason, []).append(wheel)
        for reason, wheels in wheels_by_reason.items():
            yield wrap(f"{_first_few(wheels)} could not be imported, because {reason}", "")
    if repairs := sum(look_up(finding.code).is_repair for finding in report.findings):
        libraries = count_noun(repairs, "library")
        yield f"The launcher supplies {libraries} that the loader would not find."
    if report.minimum_host:
        parts = (
            MINIMUM_HOST[part].format(version) for part, version in report.minimum_host.items()
        )
        yield f"Minimum host: {', '.join(parts)}."
    libraries = report.needs.get("libraries", ())
    if libraries:
        yield wrap(f"Host libraries: {', '.join(libraries)}.", "")
    if report.ok:
        # The verdict names only the first few assumed libraries, so the others are named here.
        counted = report.assumed_libraries[_MAX_LIBRARIES_IN_VERDICT:]
        if unnamed := [name for name in counted if name not in libraries]:
            yield wrap(f"The host must also have: {', '.join(unnamed)}.", "")
    if (gpus := report.needs.get("gpus")) is not None:
        drivers = report.needs.get("driver_by_gpu", {})
        names = (f"{gpu} (driver {drivers[gpu]})" if gpu in drivers else gpu for gpu in gpus)
        yield wrap(f"GPUs that every wheel covers: {', '.join(names) or 'none'}.", "")


def format_verdict(
    report: ReportData, paint: Paint = _paint_plainly, *, verbose: bool = True
) -> str:
    """Return the last line, such as "OK: 0 errors, 1 warning, 0 notes. Imported 2 wheels."."""
    word = paint(*VERDICTS[report.status])
    if report.ok:
        word += _conditions(report)
    counts = Counter(finding.severity for finding in report.findings)
    tally = ", ".join(count_noun(counts[severity], severity) for severity in SEVERITIES)
    if counts["note"] and not verbose:
        tally += " (--verbose shows notes)"
    return f"{word}: {tally}. {describe_coverage(report)}"


def _conditions(report: ReportData) -> str:
    """Return what follows "OK", such as " if the host has libGL.so.1", or "" if nothing does."""
    conditions = []
    if libraries := report.assumed_libraries:
        names = ", ".join(libraries[:_MAX_LIBRARIES_IN_VERDICT])
        if others := libraries[_MAX_LIBRARIES_IN_VERDICT:]:
            names += f" and {count_noun(len(others), 'more library')}"
        conditions.append(f"if the host has {names}")
    if report.needs_launcher:
        conditions.append("if it is started with the launcher, as by `torchld run`")
    return printable(f" {', and '.join(conditions)}") if conditions else ""


def describe_coverage(report: ReportData) -> str:
    """Return the sentences that say what was started and imported, and what was not checked."""
    if report.installs:
        return _describe_imports(_with_imports_of_all_installs(report))
    sentences = (_describe_start(report), _describe_imports(report), _describe_not_checked(report))
    return " ".join(sentence for sentence in sentences if sentence)


def _with_imports_of_all_installs(report: ReportData) -> ReportData:
    """Return the report with the imports of all its installs together."""
    if all(install.imports["skipped"] for install in report.installs):
        return report._replace(imports=report.installs[0].imports)
    imported = set()
    not_imported = {}
    for install in report.installs:
        imported.update(install.imports["imported"])
        not_imported.update(install.imports["not_imported"])
    imported -= not_imported.keys()
    for install in report.installs:
        if why_skipped := install.imports["skipped"]:
            not_imported[install.checked] = why_skipped.partition(". ")[0]
    imports = {"imported": imported, "not_imported": not_imported, "skipped": None}
    return report._replace(imports=imports)


def _describe_start(report: ReportData) -> str:
    if not report.start:
        return ""
    if not report.start["checked"]:
        return printable(f"The start was not checked, because {report.start['reason']}.")
    if any(finding.code == "cannot-start" for finding in report.findings):
        return ""
    return "It starts, as far as its first Python."


def _describe_imports(report: ReportData) -> str:
    """Return the sentences that say how many wheels were imported, and why any were not."""
    if why_skipped := report.imports["skipped"]:
        return printable(f"Nothing was imported, because {why_skipped}.")
    text = f"Imported {count_noun(len(report.imports['imported']), 'wheel')}."
    wheels_by_reason: dict[str, list[str]] = {}
    for wheel, reason in report.imports["not_imported"].items():
        without_error = reason.partition(": ")[0]
        wheels_by_reason.setdefault(without_error, []).append(wheel)
    if not wheels_by_reason:
        return text
    groups = list(wheels_by_reason.items())
    parts = [
        f"{_first_few(wheels)} ({reason})" for reason, wheels in groups[:_MAX_REASONS_IN_VERDICT]
    ]
    if other_wheels := sum(len(wheels) for _, wheels in groups[_MAX_REASONS_IN_VERDICT:]):
        parts.append(f"{other_wheels} more (for other reasons)")
    return printable(f"{text} Not imported: {'; '.join(parts)}.")


def _describe_not_checked(report: ReportData) -> str:
    parts = []
    for key, number in report.not_checked.items():
        noun, phrase = _NOT_CHECKED[key]
        parts.append(phrase.format(count_noun(number, noun)))
    return f"Not checked: {', '.join(parts)}." if parts else ""
