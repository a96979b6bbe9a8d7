"""Imports a list of modules in one process, and reads what `probe.py` reports of each."""

from __future__ import annotations

import ast
import os
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchld.graph.observed import ObservedLoad, find_error_line
from torchld.live import sandbox
from torchld.live.interpreter import CannotImport
from torchld.live.setup import SandboxSetup
from torchld.runtime import disk

_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/])/[^\s:'\"`(),]+")
_START_SECONDS = 120  # How long Python may take to get to the first import.


class PythonFailed(CannotImport):
    """The interpreter has ended before the first import."""

    def __init__(self, output: str) -> None:
        super().__init__(f"Python did not start ({find_error_line(output)})")
        self.output = output


class ReportedException(NamedTuple):
    """One exception that an import has raised, as the probe describes it."""

    text: str  # The type and the message, as in "OSError: ...".
    absent_module: str  # The module that was not found, if this is a ModuleNotFoundError.
    files: Sequence[str]  # The files in the traceback, the innermost last.
    is_native: bool  # A native load has raised the exception.


@dataclass
class ImportAttempt:
    """What happened during the import of one module. All paths are those on this machine."""

    module: str
    loads: list[ObservedLoad] = field(default_factory=list)
    # The loads that have begun and not ended, the innermost last. A crash leaves some here.
    unfinished_loads: list[str] = field(default_factory=list)
    mapped: Sequence[str] = ()  # The native files that the import has added to the process.
    # The exception that ended the import, and then those that led to it.
    exceptions: Sequence[ReportedException] = ()
    crash: str = ""  # How the process ended, if it did so during the import.
    output: str = ""  # The last output before a crash or a timeout.
    is_timed_out: bool = False
    is_finished: bool = False  # The import has returned or raised an exception.

    @property
    def is_ok(self) -> bool:
        return self.is_finished and not self.exceptions


def import_modules(
    setup: SandboxSetup,
    modules: Sequence[str],
    seconds: float,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[ImportAttempt]:
    """Import modules in one new process, and allow each of them `seconds`.

    Return an attempt for each module, up to the first that has crashed or timed out. `meanwhile`
    is other work, which this process does once it has started the new one.
    """
    attempts: list[ImportAttempt] = []
    with sandbox.SandboxProcess(setup.make_command(modules)) as process:
        meanwhile()
        process.restart_timer(_START_SECONDS)
        for kind, *values in read_reports(process):
            is_between_imports = not attempts or attempts[-1].is_finished
            if kind == "importing" and is_between_imports and len(attempts) < len(modules):
                attempts.append(ImportAttempt(modules[len(attempts)]))
                process.restart_timer(seconds)
            elif attempts:
                try:
                    _apply_report(attempts[-1], setup, kind, values)
                except (ValueError, TypeError, AttributeError):
                    continue  # Imported code can write anything to the descriptor for reports.
    if not attempts:
        raise PythonFailed(
            with_local_paths(process.output, setup) or _describe_exit(process.status)
        )
    last = attempts[-1]
    if not last.is_finished:
        last.is_timed_out = process.is_timed_out
        last.crash = "" if process.is_timed_out else _describe_exit(process.status)
        last.output = with_local_paths(process.output, setup)
    return attempts


def read_reports(process: sandbox.SandboxProcess) -> Iterator[tuple[Any, ...]]:
    """Yield the reports of a process as they arrive. A line that is not a tuple is ignored."""
    for line in process.read_report_lines():
        try:
            report = ast.literal_eval(line.decode("ascii"))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
        if isinstance(report, tuple) and report:
            yield report


def _apply_report(
    attempt: ImportAttempt, setup: SandboxSetup, kind: str, values: list[Any]
) -> None:
    """Update the running attempt with one report. `probe.py` lists the kinds of report."""
    to_local = setup.to_local_path
    if kind == "loading":
        attempt.unfinished_loads.append(to_local(*values))
    elif kind == "load":
        load_kind, name, caller, error, is_lazy = values
        if attempt.unfinished_loads:
            attempt.unfinished_loads.pop()
        error = with_local_paths(error, setup)
        load = ObservedLoad(load_kind, to_local(name), to_local(caller), error, is_lazy)
        attempt.loads.append(load)
    elif kind == "imported":
        exceptions, mapped, read_files = values
        attempt.mapped = list(map(to_local, mapped))
        attempt.exceptions = [
            ReportedException(
                with_local_paths(text, setup), absent_module, list(map(to_local, files)), is_native
            )
            for text, absent_module, files, is_native in exceptions
        ]
        attempt.is_finished = True
        if disk.record is not None:
            _record_for_cache([*attempt.mapped, *map(to_local, read_files)], setup)


def _record_for_cache(paths: Sequence[str], setup: SandboxSetup) -> None:
    """Tell the report cache which files an import has read.

    Their folders are recorded too, since those change when a file is added or removed. Bytecode is
    left out, since its source is recorded and any run of the program may write it.
    """
    for path in paths:
        if path.startswith("/") and "/__pycache__/" not in path and not setup.is_temporary(path):
            disk.track(path)
            folder = os.path.dirname(path)
            if not setup.is_temporary(folder):
                disk.track(folder)


def with_local_paths(text: str, setup: SandboxSetup) -> str:
    """Replace the sandbox's paths in a text with the paths of the same files on this machine."""
    return _ABSOLUTE_PATH.sub(lambda match: setup.to_local_path(match[0]), text)


def _describe_exit(status: int) -> str:
    """Describe an exit status, as "Segmentation fault" or "exit status 1"."""
    if status - 128 in signal.valid_signals():
        return str(signal.strsignal(status - 128))
    return f"exit status {status}"
