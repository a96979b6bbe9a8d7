"""Runs projects of the corpus one at a time, and appends each result to a file.

Run it in `tests/`, as `python -m harness.corpus_run RESULTS.jsonl wrappers_and_others`. A second
run goes on where the first one stopped.
"""

import argparse
import json
import shlex
import tempfile
from collections import Counter
from pathlib import Path

from harness import corpus, tools
from harness.corpus_verdicts import CHECKS, FALSE_ALARM, UNDECIDED, is_wrong, rows, trials


def read(file):
    """Return the last result of each check, by its wheel, case and check."""
    found = map(json.loads, file.read_text().splitlines() if file.exists() else ())
    return {(row["wheel"], row["case"], row["check"]): row for row in found}


def label(row):
    """The row's cells in the table of counts."""
    is_apart = row["is_healthy"] and row["outcome"] in (FALSE_ALARM, UNDECIDED)
    return f"{row['check']} | {row['outcome']}{', as it resolves' if is_apart else ''}"


def _keep(wheel, case, check, folder):
    """Leave one case in a folder, and print the command that checks it."""
    folder.mkdir(parents=True)
    trial = next(each for each in trials(wheel, folder) if each.case.name.startswith(case))
    print(trial.failure or "The import works.")
    print(shlex.join(["torchld", "check", *map(str, trial.arguments(check))]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", type=Path, help="a file of JSON lines; with --case, a new folder"
    )
    parser.add_argument("names", nargs="*", help="projects, or the names of lists")
    parser.add_argument("--check", action="append", choices=CHECKS, help="default: all")
    parser.add_argument("--again", action="store_true", help="repeat the cases that were wrong")
    parser.add_argument("--case", help="only make the case whose name starts like this")
    options = parser.parse_intermixed_args()
    wheels = [wheel for name in options.names for wheel in corpus.LISTS.get(name, [name])]
    checks = options.check or CHECKS
    if options.case:
        _keep(wheels[0], options.case, checks[0], options.results.resolve())
        return

    earlier = read(options.results)
    if options.again:
        wrong = {key[:2] for key, row in earlier.items() if is_wrong(row)}
        earlier = {key: row for key, row in earlier.items() if key[:2] not in wrong}
        wheels = [wheel for wheel in wheels if any(wheel == name for name, _ in wrong)]
    for wheel in wheels:
        # Venvs are made of hard links, so they are put on the cache's file system.
        with tempfile.TemporaryDirectory(dir=tools.CACHE) as scratch:
            try:
                for row in rows(wheel, Path(scratch), checks, earlier):
                    with options.results.open("a") as file:
                        print(json.dumps(row), file=file)
                    if is_wrong(row):
                        tools.say(f"{wheel} | {row['case']} | {label(row)}")
            except tools.SetupError as error:
                tools.say(f"{wheel} could not be set up: {error}")
    done = [row for row in read(options.results).values() if not wheels or row["wheel"] in wheels]
    for cells, count in sorted(Counter(map(label, done)).items()):
        print(f"| {cells} | {count} |")


if __name__ == "__main__":
    main()
