"""Checks the installs of one lock, such as one for each extra.

The installs share the work of reading the image, and of fetching the wheels that they have in
common.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from packaging.requirements import Requirement

from torchld.checking import checks
from torchld.checking.reading import RequestReader, StoreFolder
from torchld.checking.request import Request
from torchld.checking.shared import SharedWork
from torchld.graph.build import SymbolCache
from torchld.report import wording
from torchld.report.grade import GradedFault
from torchld.report.report import Report
from torchld.rules import gpus
from torchld.sources.install import Install
from torchld.sources.locks.lock_file import LockFile
from torchld.sources.locks.pins import InstallSelection, PinSet

_Result = TypeVar("_Result")


class CheckedInstall(NamedTuple):
    """The result of checking one install of a lock."""

    lock: PinSet
    examined: checks.ExaminedInstall
    requirements: Mapping[str, Sequence[Requirement]]  # What each wheel requires on the target.
    has_cpu_build: bool  # The install has a framework that was built without CUDA.
    has_gpu_build: bool  # The install has code for a GPU, and no such framework.

    @property
    def report(self) -> Report:
        return self.examined.report

    @property
    def causes(self) -> Sequence[GradedFault]:
        """The fault behind each of the report's findings, in the same order."""
        return self.examined.causes


def check(requests: Sequence[Request]) -> Report:
    """Check requests that all name the same lock, and return one report on them."""

    def check_all(checker: LockChecker) -> Report:
        assert requests[0].lock
        results = checker.check(checker.read(requests[0].lock))
        return checks.combine_reports([result.report for result in results], requests)

    return with_checker(requests, check_all)


def with_checker(requests: Sequence[Request], use: Callable[[LockChecker], _Result]) -> _Result:
    """Call `use` with a checker for requests that all name the same lock, and return its result."""
    return checks.run_with_store_fallback(lambda folder: LockChecker(requests, folder), use, None)


class LockChecker(ExitStack):
    """Checks a lock, or edited versions of it, for a fixed list of requests.

    The methods take and return one item for each request, in the order of the requests.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        store_folder: StoreFolder,
        shared: SharedWork | None = None,
        known: dict[Hashable, CheckedInstall] | None = None,
    ) -> None:
        """`known` caches results. Checkers that share it check a common install only once."""
        super().__init__()
        self.requests = requests
        # Requests that differ only in their selection have one target, and share a reader.
        targets = [repr(request._replace(selection=None)) for request in requests]
        reader_by_target = {
            target: self.enter_context(RequestReader(request, store_folder, shared))
            for target, request in dict(zip(targets, requests)).items()
        }
        self.readers = [reader_by_target[target] for target in targets]
        # How many of the requests, counted from the first, the user has asked for. `torchld fix`
        # lowers this number, since it appends requests for the lock's other installs.
        self.chosen_count = len(requests)
        self._tables = shared.tables if shared else SymbolCache()
        self._known = {} if known is None else known

    def was_reliable(self) -> bool:
        """Tell whether the store has neither filled up nor changed while it was in use."""
        return all(reader.was_reliable() for reader in self._indexes_by_reader())

    def read(self, file: LockFile) -> list[PinSet]:
        """Return the pins that a lock file gives for each request."""
        locks: dict[int, PinSet] = {}
        for reader, indexes in self._indexes_by_reader().items():
            selections = [self.requests[index].selection or InstallSelection() for index in indexes]
            locks.update(zip(indexes, file.read_installs(selections, reader.environment)))
        return [locks[index] for index in sorted(locks)]

    def check(self, locks: Sequence[PinSet]) -> list[CheckedInstall]:
        """Fetch the wheels of each request's pins, and check them.

        If an install that the user chose has a GPU build, the declared GPUs are meant for that one.
        The installs with a CPU build are then checked without the GPUs.
        """
        fetched: dict[int, tuple[PinSet, Install]] = {}
        for reader, indexes in self._indexes_by_reader().items():
            fetched.update(zip(indexes, reader.fetch_installs([locks[index] for index in indexes])))
        results = [
            self._check_install(index, *fetched[index], with_gpus=True) for index in sorted(fetched)
        ]
        has_gpu_build = any(result.has_gpu_build for result in results[: self.chosen_count])
        if self.requests[0].settings.gpus and has_gpu_build:
            for index, result in enumerate(results):
                if result.has_cpu_build:
                    results[index] = self._check_install(index, *fetched[index], with_gpus=False)
        return results

    def _check_install(
        self, index: int, lock: PinSet, install: Install, *, with_gpus: bool
    ) -> CheckedInstall:
        """Check the install of one request, unless an equal install has been checked before."""
        request = self.requests[index]
        reader = self.readers[index]
        if not with_gpus:
            request = request._replace(settings=request.settings._replace(gpus=()))
        key = _cache_key(request, reader, lock, install)
        if key not in self._known:
            graph = checks.build_and_import(request, install, reader.host, self._tables)
            have_cuda = gpus.has_cuda_by_framework(graph).values()
            self._known[key] = CheckedInstall(
                lock,
                checks.examine(graph, request),
                {wheel.name: graph.requirements.declared_by(wheel) for wheel in graph.catalog},
                has_cpu_build=not all(have_cuda),
                has_gpu_build=all(have_cuda) and bool(have_cuda or graph.gpu_builds),
            )
        # The result may have been made for another request, so give it this one's name and lock.
        name = reader.describe_install(request.selection or InstallSelection())
        subject = install.restore_given_names(wording.describe_origins((*install.origins, name)))
        result = self._known[key]
        report = result.report._replace(checked=subject)
        return result._replace(lock=lock, examined=result.examined._replace(report=report))

    def _indexes_by_reader(self) -> dict[RequestReader, list[int]]:
        """Return, for each reader, the indexes of the requests that share it."""
        indexes: dict[RequestReader, list[int]] = {}
        for index, reader in enumerate(self.readers):
            indexes.setdefault(reader, []).append(index)
        return indexes


def _cache_key(request: Request, reader: RequestReader, lock: PinSet, install: Install) -> Hashable:
    """Return a value that is equal for two installs only if their checks have the same result."""
    # Two installs share a scratch folder only if they have the same wheel.
    folders = frozenset(install.scratch_names)
    pins = frozenset(
        (pin.name or pin.source, pin.version, pin.uninstallable_reason, pin.needs_build)
        for pin in lock.pins
    )
    options = request._replace(lock=None, selection=None)
    target = repr((options, reader.environment, install.python))
    return folders, pins, install.overrides, install.is_merged, target
