"""Imports the chosen modules, and retries each that fails in order to find the cause.

All modules go into one process, which costs little more than the program's own start. Only a
module that fails there is tried again: alone, after some of the earlier modules, with all wheels
merged into one folder, and outside the image.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from torchld.graph.build import Graph
from torchld.graph.observed import (
    FailureCause,
    ImportConflict,
    ImportFailure,
    ImportResult,
    Observed,
)
from torchld.live.diagnosis import diagnose
from torchld.live.importer import ImportAttempt, import_modules
from torchld.live.interpreter import CannotImport, choose_python
from torchld.live.modules import choose_modules
from torchld.live.setup import SandboxSetup, find_roots_to_merge
from torchld.runtime import disk
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model.walk import soname

# An earlier import in the same process cannot cause these failures.
_INDEPENDENT_OF_ORDER = (
    FailureCause.MISSING_LIBRARY,
    FailureCause.MISSING_MODULE,
    FailureCause.NO_GPU,
    FailureCause.OWN_CODE,
    FailureCause.TIMEOUT,
)
# Installing each wheel into a folder of its own can cause these failures.
_MAY_COME_FROM_SPLITTING = (
    FailureCause.MISSING_LIBRARY,
    FailureCause.MISSING_MODULE,
    FailureCause.REFUSED_FILE,
    FailureCause.INITIALISER,
    FailureCause.CRASH,
    FailureCause.PYTHON_ERROR,
)


class ImportSession:
    """The imports of one check, with the retries that explain each failure."""

    def __init__(self, graph: Graph, setup: SandboxSetup, seconds: float) -> None:
        self._graph = graph
        self._setup = setup
        self._seconds = seconds
        self._modules = choose_modules(graph)
        self._attempts: dict[str, ImportAttempt] = {}  # The attempt that counts for each module.
        self._failures: dict[str, ImportFailure] = {}

    def _import(self, modules: Sequence[str]) -> list[ImportAttempt]:
        # The imports do not depend on the symbols, so the check resolves those in the meantime.
        return import_modules(self._setup, modules, self._seconds, self._graph.resolve_symbols)

    def _all_import(self, modules: Sequence[str]) -> bool:
        """Tell whether these modules can be imported in this order, in a new process."""
        return all(attempt.is_ok for attempt in self._import(modules))

    def _find_working(self, setup: SandboxSetup, modules: Sequence[str]) -> list[str]:
        """Return those of the modules that can be imported with this `setup`."""
        working = []
        pending = list(modules)
        while pending:  # A crash or a timeout ends a process, and the next one takes the rest.
            attempts = import_modules(setup, pending, self._seconds)
            del pending[: len(attempts)]
            working += [attempt.module for attempt in attempts if attempt.is_ok]
        return working

    def import_all(self) -> None:
        """Import every module, and diagnose each that fails."""
        pending = list(self._modules)
        while pending:
            attempts = self._import(pending)
            del pending[: len(attempts)]
            for index, attempt in enumerate(attempts):
                self._attempts[attempt.module] = attempt
                if not attempt.is_ok:
                    self._record_failure(attempt, attempts[:index])
            if attempts[-1].is_timed_out:
                pending = self._skip_dependents(pending, attempts[-1].module)

    def _skip_dependents(self, pending: list[str], stuck: str) -> list[str]:
        """Give up on a wheel whose import hangs, and on its dependents. Return the other modules.

        Each of the skipped modules would hang as long. Its failure names the module that has hung.
        """
        wheel = self._modules[stuck]
        skipped_wheels = [wheel, *self._graph.requirements.dependents(wheel)] if wheel else []
        for module in pending:
            if self._modules[module] in skipped_wheels:
                self._failures[module] = self._failures[stuck]._replace(name=stuck)
        return [module for module in pending if module not in self._failures]

    def _record_failure(self, attempt: ImportAttempt, earlier: Sequence[ImportAttempt]) -> None:
        """Diagnose a failed import, and retry it alone if the `earlier` imports may be the cause.

        If it works alone, the failure is recorded only as a clash with one of those imports. A
        Python error counts as a clash only if the program itself imports the module.
        """
        module = attempt.module
        failure = diagnose(self._graph, attempt)
        is_repeat = any(
            (known.cause, known.text, known.file) == (failure.cause, failure.text, failure.file)
            for known in self._failures.values()
            if not known.conflict
        )
        # The launcher refuses a locked library if an earlier import has loaded the host's copy.
        is_locked = failure.name in self._graph.search.roots.libraries
        if earlier and not is_repeat and (is_locked or failure.cause not in _INDEPENDENT_OF_ORDER):
            alone = self._import([module])[0]
            self._attempts[module] = alone
            if not alone.is_ok:
                failure = diagnose(self._graph, alone)
            elif failure.cause is FailureCause.PYTHON_ERROR and not self._is_imported_by_program(
                module
            ):
                return
            else:
                successful = [other for other in earlier if other.is_ok]
                conflict = self._find_conflict(alone, successful, failure.text)
                if not conflict:
                    return  # An earlier import had failed halfway, and left the process broken.
                failure = failure._replace(cause=FailureCause.CLASH, conflict=conflict)
        if failure.cause is FailureCause.TIMEOUT:
            failure = failure._replace(text=f"it took over {self._seconds:g} seconds")
        self._failures[module] = failure

    def _find_conflict(
        self, alone: ImportAttempt, earlier: Sequence[ImportAttempt], error: str
    ) -> ImportConflict | None:
        """Find the earlier import that breaks a module which can be imported alone.

        This bisects the list of earlier imports. It returns None if the failure does not recur.
        """
        names = [attempt.module for attempt in earlier]

        def fails_after(count: int) -> bool:
            return not self._all_import([*names[:count], alone.module])

        # The import works after the first `good` modules, and is taken to fail after `bad` of them.
        good = 0
        bad = len(names)
        while bad - good > 1:
            middle = (good + bad) // 2
            if fails_after(middle):
                bad = middle
            else:
                good = middle
        if not bad or (bad == len(names) and not fails_after(bad)):
            return None
        first = earlier[bad - 1]
        works_reversed = self._all_import([alone.module, first.module])
        copies = self._find_conflicting_copies(first.mapped, alone.mapped, error)
        return ImportConflict(first.module, self._modules[first.module], works_reversed, copies)

    def _find_conflicting_copies(
        self, first: Sequence[str], second: Sequence[str], error: str
    ) -> tuple[str, ...]:
        """Return two different files with one SONAME, one from each list, that explain an error."""
        search = self._graph.search
        first_by_soname = {soname(search, path): path for path in first}
        pairs = {}
        for path in second:
            name = soname(search, path)
            if name and name in first_by_soname and not disk.same_file(first_by_soname[name], path):
                pairs[name] = (first_by_soname[name], path)
        # The error names either the library, or the file that links it.
        suspects = [name for name in pairs if name in error]
        for path in second:
            if os.path.basename(path) in error:
                suspects += [name for name in search.needed(path) if name in pairs]
        return pairs[suspects[0]] if suspects else ()

    def retry_merged(self, make_setup: Callable[[], SandboxSetup]) -> None:
        """Find the failures that go away if all wheels are installed into one folder."""
        failed = [
            module
            for module, failure in self._failures.items()
            if failure.cause in _MAY_COME_FROM_SPLITTING
        ]
        if not failed:
            return
        for module in self._find_working(make_setup(), failed):
            self._failures[module] = self._failures[module]._replace(works_merged=True)

    def retry_outside_image(self, make_setup: Callable[..., SandboxSetup]) -> None:
        """Find the Python errors that the image causes, such as those for a missing program.

        A Python error alone proves nothing, since the sandbox may be its cause. But if the same
        import works in the same sandbox on this machine, only the image is left to blame.
        """
        graph = self._graph
        host = graph.target.host
        failed = [
            module
            for module, failure in self._failures.items()
            if failure.cause is FailureCause.PYTHON_ERROR and not failure.works_merged
        ]
        if not (failed and host and host.root):
            return
        try:
            python = choose_python(graph, ignores_image=True)
            local_setup = make_setup(python, find_roots_to_merge(graph), ignores_image=True)
            working = self._find_working(local_setup, failed)
        except CannotImport:
            return  # This machine has no Python for these wheels, so there is nothing to compare.
        for module in working:
            self._failures[module] = self._failures[module]._replace(works_outside_image=True)

    def _is_imported_by_program(self, module: str) -> bool:
        return any(imported.module == module for imported in self._graph.program.imports)

    def collect_results(self) -> Observed:
        """Return the facts that the imports have shown, with the graph's path for each file."""
        files = self._graph.files
        path_by_identity = {disk.file_identity(path): path for path in files.paths}

        def to_graph_path(path: str) -> str:
            if path in files.headers or not is_library_name(os.path.basename(path)):
                return path
            return (
                path_by_identity.get(disk.file_identity(path), path)
                if os.path.isabs(path)
                else path
            )

        results = {}
        for module, wheel in self._modules.items():
            failure = self._failures.get(module)
            if failure:
                failure = failure._replace(file=to_graph_path(failure.file))
            results[module] = ImportResult(wheel, self._is_imported_by_program(module), failure)
        loads = []
        tolerated_failures = set()
        mapped: set[str] = set()
        for attempt in self._attempts.values():
            mapped.update(map(to_graph_path, attempt.mapped))
            for load in attempt.loads:
                path = to_graph_path(load.name)
                loads.append(load._replace(name=path))
                if attempt.is_ok and load.error:
                    tolerated_failures.add(path)
        return Observed(None, results, loads, frozenset(tolerated_failures), frozenset(mapped))
