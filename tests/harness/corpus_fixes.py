"""Gives each broken lock to `torchld fix`, and imports from the lock that it writes."""

from harness import corpus_cases as kinds
from harness.commands import torchld
from harness.corpus import FOR_FIX, project
from harness.corpus_oracle import Oracle
from harness.corpus_verdicts import NO_LIVE, trials

FIXED, NOT_FIXED, STILL_FAILS = "fixed", "not fixed", "called green, and fails"


def fixes(wheel, scratch):
    """Yield the name, outcome and evidence of each red case that other pins might repair."""
    lock, new = scratch / "requirements.txt", scratch / "new.txt"
    for trial in trials(wheel, scratch):
        case = trial.case
        if case.kind not in (kinds.LOST, kinds.OTHER_RELEASE):
            continue
        if not (trial.failure or torchld("check", *trial.arguments(NO_LIVE)).returncode):
            continue
        lock.write_text("".join(f"{pin}\n" for pin in case.pins.values()))
        new.unlink(missing_ok=True)
        options = ("--python=3.11", f"--output={new}")
        done = torchld("fix", lock, *options, env=FOR_FIX, timeout=3600)
        pins = {project(x): x for x in new.read_text().split()} if new.exists() else case.pins
        # A lock that `fix` leaves as it is has passed the check, which `corpus_verdicts` judges.
        if done.returncode or pins == case.pins:
            yield case.name, NOT_FIXED, done.stdout + done.stderr[-500:]
            continue
        after = kinds.Case(wheel, kinds.AS_RESOLVED, pins)
        failure = Oracle(after, trial.scratch).import_failure(after.own.top_level_modules)
        yield case.name, STILL_FAILS if failure else FIXED, done.stdout + failure
