"""Defines the record of what happened when the wheels were really imported.

The package `live` fills these types in. All paths are those on this machine, not in the sandbox.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from torchld.sources.distributions import Distribution
from torchld.sources.install import StartCommand


class ObservedLoad(NamedTuple):
    """One request by Python code for native code."""

    # "module" loads an extension module, and "initialiser" runs it. "library" is a load through
    # `ctypes` or cffi, and "search" is a call of `ctypes.util.find_library`.
    kind: str
    name: str  # A path, or a name for the loader to look for.
    caller: str  # The Python file that made the request.
    error: str  # Empty if the request succeeded.
    is_lazy: bool  # The loader was told to look each function up only at its first call.


class FailureCause(Enum):
    """Why an import has failed."""

    MISSING_LIBRARY = auto()
    REFUSED_FILE = auto()  # The loader has found a file, but cannot load it.
    INITIALISER = auto()  # An extension module has loaded, and has then raised an exception.
    CRASH = auto()
    MISSING_MODULE = auto()
    CLASH = auto()  # The import works alone, but not after another module.
    PYTHON_ERROR = auto()
    TIMEOUT = auto()
    # In the remaining cases the sandbox, or this machine, lacks something that the program's real
    # host may have.
    NO_GPU = auto()
    NO_DISPLAY = auto()
    NO_NETWORK = auto()
    READ_ONLY = auto()
    THIS_MACHINE = auto()  # One of this machine's libraries is absent or too old.
    OWN_CODE = auto()  # The import needs the user's own code, or a project that has no wheel.


class ImportConflict(NamedTuple):
    """The details of an import that fails only if another module was imported before it."""

    first: str  # The module after which the import fails.
    first_wheel: Distribution | None
    works_reversed: bool  # Both modules can be imported in the opposite order.
    # Two files with one SONAME: the one that the first module loaded, and the one that the failing
    # module loads when it is imported alone. Empty if no such pair explains the error.
    copies: tuple[str, ...] = ()


class ImportFailure(NamedTuple):
    """The diagnosis of one failed import."""

    cause: FailureCause
    text: str  # The error, in the words of the loader, of Python or of the package.
    file: str = ""  # The native file that has failed, or else the Python file that asked for it.
    # The missing library or module. For a module that was skipped because an import that it depends
    # on timed out, the module that timed out.
    name: str = ""
    wheels: Sequence[Distribution] = ()  # The wheels whose code was running, the innermost first.
    conflict: ImportConflict | None = None
    works_merged: bool = False  # The import works if the wheels are installed into one folder.
    works_outside_image: bool = False  # The import works on this machine, with the same wheels.
    has_crashed: bool = False
    is_linked: bool = False  # The missing library is one that a native file links.
    is_in_wheel: bool = False  # The missing library was asked for only by paths inside a wheel.


class ImportResult(NamedTuple):
    """The outcome of importing one module."""

    wheel: Distribution | None
    is_imported_by_program: bool  # The program itself imports the module.
    failure: ImportFailure | None


class StartResult(NamedTuple):
    """The outcome of running, in the sandbox, a command that a container would run."""

    command: StartCommand
    error: str = ""  # What the command printed, if it cannot start.
    # If the command has neither failed nor reached a Python: a clause that says why not.
    why_unchecked: str = ""
    python: str = ""  # The first Python that the command starts, as the command names it.
    script: str = ""  # The file that this Python is told to run, if any.
    modules: tuple[str, ...] = ()  # The module of `-m`, or those that the code of `-c` imports.
    import_path: tuple[str, ...] = ()
    has_wheels: bool = False  # The checked wheels, if there are any, are on that import path.


@dataclass(frozen=True)
class Observed:
    """All that the starts and the imports of one check have shown."""

    # If nothing was imported, a clause that completes "Nothing was imported, because".
    skip_reason: str | None = None
    results: Mapping[str, ImportResult] = field(default_factory=dict)  # By the name of the module.
    loads: Sequence[ObservedLoad] = ()
    # The files that did not load, though the import went on.
    tolerated_failures: frozenset[str] = frozenset()
    mapped: frozenset[str] = frozenset()  # The native files that were loaded into a process.
    starts: Sequence[StartResult] = ()
    has_broken_python: bool = False  # Nothing was imported, since the interpreter did not start.

    @cached_property
    def failures(self) -> dict[str, ImportFailure]:
        """The failure of each module that could not be imported, by the module's name."""
        return {module: result.failure for module, result in self.results.items() if result.failure}

    @cached_property
    def imported_wheels(self) -> list[Distribution]:
        """The wheels of which every module that was tried could be imported, at least alone."""
        results = self.results.values()
        failed = {
            result.wheel for result in results if result.failure and not result.failure.conflict
        }
        wheels = dict.fromkeys(result.wheel for result in results)
        return [wheel for wheel in wheels if wheel and wheel not in failed]

    @cached_property
    def fatal_files(self) -> frozenset[str]:
        """The native files whose failure has ended an import."""
        causes = (
            FailureCause.MISSING_LIBRARY,
            FailureCause.REFUSED_FILE,
            FailureCause.INITIALISER,
            FailureCause.CRASH,
        )
        failures = self.failures.values()
        return frozenset(failure.file for failure in failures if failure.cause in causes)

    @cached_property
    def fully_bound(self) -> frozenset[str]:
        """The files whose load has proved that neither they nor their libraries lack a symbol."""
        loads = (load for load in self.loads if load.kind in ("module", "library"))
        return frozenset(load.name for load in loads if not (load.error or load.is_lazy))


def find_error_line(output: str) -> str:
    """Return the line of a failed program's output that best says why it has failed.

    That is the last line that contains "Error", or else the last line.
    """
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    for line in reversed(lines):
        if "Error" in line:
            return line
    return lines[-1] if lines else ""
