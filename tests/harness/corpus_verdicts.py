"""Compares the check's verdict on each case with what the oracle's import does."""

import json
import re
import subprocess
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from harness import corpus_cases as kinds
from harness import tools
from harness.commands import torchld
from harness.corpus import FOR_FIX, project
from harness.corpus_oracle import Oracle
from harness.corpus_wheels import installed, wheel_files

DEFAULT, NO_LIVE, LOCK, WHEEL_FILES = CHECKS = ("default", "--no-live", "lock", "wheels")

PASSES = "the import works, and the check passes"
CAUGHT = "the import fails, and the check gives an error"
CAUGHT_ELSEWHERE = "the import works, and the error is for a file or wheel that really fails"
BY_DESIGN = "the import works, and the error is by design"
NO_CUDA = "the import works, and the error is for a GPU build whose CUDA is not locked"
NEEDS_HOST = "the import needs a host library that the report names"
OTHER_CAUSE = "the import fails for another cause, and the check does not claim it"
AGREES = "the verdict is that of the venv"
FALSE_GREEN = "false green"
FALSE_ALARM = "false alarm"
NOT_BY_DESIGN = "the import works, but the check should give an error by design"
UNDECIDED = "undecided"
NO_REPORT = "no report"
DISAGREES = "the verdict is not that of the venv"

_LACKS_LIBRARY = re.compile(
    r"(?im)cannot open shared object|^(?! ).*(Error|Exception|NotFound)\b.*(librar|\blib\w|\.so\b)"
)
_NATIVE_FAULT = re.compile(
    r"undefined symbol|version `|_ARRAY_API|multiarray failed|size changed|NumPy 1"
    r"|exit status was 1[3-9]\d"
)
_LACKS_DRIVER = re.compile(r"libcuda\.so|libnvidia-ml\.so")


def is_wrong(row):
    """Reading alone is allowed to miss a failure, and to be undecided."""
    if row["check"] == NO_LIVE:
        return row["outcome"] in (FALSE_ALARM, NOT_BY_DESIGN, NO_REPORT)
    wrong = (FALSE_GREEN, FALSE_ALARM, NOT_BY_DESIGN, UNDECIDED, NO_REPORT, DISAGREES)
    return row["outcome"] in wrong


@dataclass
class Trial:
    """One case, and a program that imports the project's top level and these submodules."""

    case: kinds.Case
    submodules: list[str]
    scratch: Path
    imports_as_resolved: bool = True

    @cached_property
    def oracle(self):
        return Oracle(self.case, self.scratch)

    @cached_property
    def failure(self):
        return self.oracle.import_failure([*self.case.own.top_level_modules, *self.submodules])

    @cached_property
    def _venv(self):
        return self.case.venv(self.scratch / "venv")

    def arguments(self, check):
        """Make the input of one check, and return the arguments of `torchld check` for it."""
        pins = list(self.case.pins.values())
        if check == LOCK:
            (lock := self.scratch / "requirements.txt").write_text("\n".join(pins) + "\n")
            inputs = [lock, f"--python={tools.bare_python()}"]
        elif check == WHEEL_FILES:
            inputs = [*wheel_files(pins), f"--python={tools.bare_python()}"]
        else:
            inputs = [self._venv, *([NO_LIVE] if check == NO_LIVE else [])]
        image = [f"--image={kinds.slim_image()}"] if self.case.kind == kinds.SLIM else []
        return [*inputs, *image, *(f"--import={each}" for each in self.submodules)]

    def row(self, check, status_of_venv):
        """Run one check, and return its outcome with the evidence."""
        status, report, stderr = _check(self.arguments(check))
        errors = [each for each in report.get("findings", ()) if each["severity"] == "error"]
        if not report:
            outcome = NO_REPORT
        elif check in (LOCK, WHEEL_FILES):
            outcome = AGREES if status == status_of_venv else DISAGREES
        elif errors:
            outcome = self._judge_errors(errors)
        else:
            outcome = UNDECIDED if status else self._judge_green(report)
        shown = errors or [x for x in report.get("findings", ()) if x["severity"] != "note"]
        return {
            "wheel": self.case.wheel,
            "case": self.case.name,
            "check": check,
            "outcome": outcome,
            "is_healthy": self.case.kind == kinds.AS_RESOLVED and not self.failure,
            "status": status,
            "import": self.failure[-600:],
            "findings": [f"{x['code']}: {x['message']} {x['fix']}" for x in shown[:3]],
            "imports": report.get("imports"),
            "assumed_libraries": report.get("assumed_libraries"),
            "stderr": stderr[-1000:],
        }

    def _judge_errors(self, errors):
        if self.failure:
            return CAUGHT
        errors = [error for error in errors if not self._is_gpu_build_without_cuda(error)]
        if not errors:
            return NO_CUDA
        # An old release is in the corpus because today's NumPy may break it. An error is then right
        # if the module that it names really fails, even though the package's top level imports.
        if self.case.kind == kinds.AS_RESOLVED and "==" not in self.case.wheel:
            return FALSE_ALARM
        if self.case.is_error_by_design or all(map(self._is_about_a_refused_release, errors)):
            return BY_DESIGN
        return CAUGHT_ELSEWHERE if all(map(self._really_fails, errors)) else FALSE_ALARM

    def _is_about_a_refused_release(self, error):
        """Whether the wheel that an error is about says itself that it cannot use a changed pin."""
        pin = self.case.pins.get(project(error["distribution"] or "-"))
        if not pin or self.case.kind != kinds.OTHER_RELEASE:
            return False
        name, _, version = self.case.detail.partition("==")
        ranges = (x.specifier for x in installed(pin).requirements() if project(x.name) == name)
        return any(version not in each for each in ranges)

    def _is_gpu_build_without_cuda(self, error):
        """Such a project imports, but cannot use the GPU, which the manual calls an error."""
        own = project(self.case.wheel)
        has_cuda = any(name.startswith("nvidia-") for name in self.case.pins)
        if has_cuda or not re.search(r"-(gpu|cuda\d+)", own):
            return False
        is_own = project(error["distribution"] or "-") == own
        lacks_cuda = error["code"] == "missing-library" and re.match(
            r"lib(cu|nv|nccl)", error["library"]
        )
        return is_own and bool(lacks_cuda)

    def _really_fails(self, error):
        """Whether the wheel or the file that an error is about fails in plain Python too."""
        if not (pin := self.case.pins.get(project(error["distribution"] or "-"))):
            return False
        wheel, file = installed(pin), error["needed_by"] or ""
        if self.oracle.import_failure(wheel.top_level_modules):
            return True
        if modules := [x for x, path in wheel.modules.items() if path == file]:
            return bool(self.oracle.import_failure(modules))
        # A file may load only after others, so its failure must be for the library in question.
        files = [x for x in wheel.native_files if file and str(wheel.path(x)).endswith(file)]
        failure = files and self.oracle.load_failure(files[0], after=wheel.top_level_modules)
        return bool(failure) and (error["library"] or "") in failure

    def _judge_green(self, report):
        claimed = set(map(project, (report.get("imports") or {}).get("imported", ())))
        own = project(self.case.wheel)
        others = [installed(pin) for name, pin in self.case.pins.items() if name in claimed - {own}]
        if any(self.oracle.import_failure(each.top_level_modules) for each in others):
            return FALSE_GREEN
        if not self.failure:
            is_excused = self.case.kind == kinds.DELETED and self._is_called_optional(report)
            return NOT_BY_DESIGN if self.case.is_error_by_design and not is_excused else PASSES
        if own in claimed:
            return FALSE_GREEN
        if _LACKS_DRIVER.search(self.failure[-400:]):
            return OTHER_CAUSE
        # The project imports as it resolves, so what fails it now is the damage or the image.
        if self.imports_as_resolved and self.case.kind != kinds.OTHER_RELEASE:
            return FALSE_GREEN
        if self.case.kind != kinds.SLIM and self._names_any(report["assumed_libraries"]):
            return NEEDS_HOST
        is_native = _LACKS_LIBRARY.search(self.failure) or _NATIVE_FAULT.search(self.failure)
        return FALSE_GREEN if is_native else OTHER_CAUSE

    def _is_called_optional(self, report):
        """A deleted file is only a note if it is optional, as a build for another CUDA is."""
        notes = (each for each in report["findings"] if each["severity"] == "note")
        return any(self.case.detail in each["message"] for each in notes)

    def _names_any(self, libraries):
        """A wrapper's message may have only a part of the name, as `zbar` for libzbar.so.0."""
        if lacking := re.findall(r"([\w.+-]+): cannot open shared object", self.failure):
            return bool(
                {x.split(".so")[0] for x in lacking} & {x.split(".so")[0] for x in libraries}
            )
        if not _LACKS_LIBRARY.search(self.failure):
            return False
        words = (re.match(r"(lib)?([a-z]*)", each.lower())[2] for each in libraries)
        return any(len(word) > 2 and word in self.failure.lower() for word in words)


def _check(arguments):
    try:
        done = torchld("check", "--format=json", *arguments, env=FOR_FIX)
    except subprocess.TimeoutExpired:
        return None, {}, "The check did not end."
    return done.returncode, json.loads(done.stdout or "{}"), done.stderr


def trials(wheel, scratch):
    """Yield a trial for each case that can be compared. Its folder goes when the next is made."""
    (folder := scratch / "trial").mkdir()
    whole, *broken = kinds.cases(wheel)
    oracle, tops, sample = Oracle(whole, folder), whole.own.top_level_modules, whole.own.submodules
    works = not oracle.import_failure([*tops, *sample])
    errors = {} if works else {each: oracle.import_failure([each]) for each in sample}
    works = works or not oracle.import_failure(tops)
    # A submodule that does not import as it resolves is no part of the program. If it only lacks a
    # library of this host, it shows whether the check names that library, here and in an image.
    working = [each for each in sample if not errors.get(each)]
    lacking = [each for each, error in errors.items() if _LACKS_LIBRARY.search(error)]
    if works and lacking:
        broken.append(replace(whole, kind=kinds.HOST_LACKS))
    for case in (whole, *broken):
        if case.kind in (kinds.SLIM, kinds.HOST_LACKS):
            yield Trial(case, working + lacking, folder, works and not lacking)
        elif case is whole or works:
            yield Trial(case, working, folder, works and case is not whole)
        tools.remove(folder)
        folder.mkdir()


def rows(wheel, scratch, checks=CHECKS, earlier=None):
    """Yield the result of each check of each case, except those that `earlier` has.

    `earlier` has rows by their wheel, case and check.
    """
    known = dict(earlier or {})
    for trial in trials(wheel, scratch):
        of_venv = (wheel, trial.case.name, DEFAULT)
        for check in checks:
            key = (wheel, trial.case.name, check)
            if key in known or (check in (LOCK, WHEEL_FILES) and trial.case.changes_a_file):
                continue
            known[key] = trial.row(check, known.get(of_venv, {}).get("status"))
            yield known[key]
