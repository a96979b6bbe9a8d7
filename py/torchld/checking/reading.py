"""Reads what a request names, such as folders, wheels, a lock or an image.

The result is an install and a host. Most checks need no unpacking, so the code for each kind of
input is imported only when it is used.
"""

from __future__ import annotations

import os
import platform
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Optional

from torchld import sources
from torchld.checking import imports
from torchld.checking.request import Request
from torchld.formats import platforms
from torchld.runtime.formats.file import Machine
from torchld.runtime.launcher import switches
from torchld.runtime.model.glibc import host as glibc_host
from torchld.sources import archive_names, interpreters, runfiles_trees
from torchld.sources.catalog import Catalog
from torchld.sources.install import Install
from torchld.targets import choice, environments, start, target
from torchld.targets.real_hosts import RealHost
from torchld.targets.users import User

if TYPE_CHECKING:
    from torchld.checking.shared import SharedWork
    from torchld.sources.images.programs import Archives
    from torchld.sources.locks.fetching import Fetcher
    from torchld.sources.locks.lock_file import LockFile
    from torchld.sources.locks.pins import InstallSelection, PinSet
    from torchld.sources.locks.target_environment import TargetEnvironment
    from torchld.sources.store import Store

_PYTHON_VERSION = re.compile(r"3\.\d{1,2}(t|\.\d+)?")
_DEFAULT_GLIBC = (2, 28)  # Assumed for a lock, if none is declared and this machine has no glibc.

# Returns the folder of the store, or None to keep nothing. It is called only if a store is needed.
StoreFolder = Callable[[], Optional[Path]]


class _ResolvedInputs(NamedTuple):
    """All that a request names, other than the wheels of its lock."""

    install: Install
    host: RealHost | None
    python_version: str | None = None


class RequestReader(ExitStack):
    """Reads the inputs of one request.

    Wheels stay unpacked until the reader is closed. Images and layers stay in the store after that.
    """

    def __init__(
        self, request: Request, store_folder: StoreFolder, shared: SharedWork | None = None
    ) -> None:
        super().__init__()
        self._request = request
        self._store_folder = store_folder
        self._shared = shared
        self._settings = request.settings
        # With no PATH and no lock, the check takes whatever is installed for a Python.
        self._checks_environment = request.inputs == [] and not request.lock
        self.fetcher: Fetcher | None = None

    def read(self) -> tuple[Install, RealHost | None]:
        """Return the install to check, and the real host if the request names one."""
        if not self._request.lock:
            return self._inputs.install, self.host
        from torchld.sources.locks.pins import InstallSelection

        selection = self._request.selection or InstallSelection()
        locks = self._lock.read_installs([selection], self.environment)
        _, install = self.fetch_installs(locks)[0]
        return install + Install(origins=(self.describe_install(selection),)), self.host

    @cached_property
    def _inputs(self) -> _ResolvedInputs:
        """The request's PATHs, image and Python. They are read at the first use."""
        given = self._request.inputs
        python = self._request.python
        lock = self._request.lock
        image = None if self._request.on_this_host else self._settings.image

        paths = [] if isinstance(given, Install) else given
        image_paths = [path for path in paths if image and _is_not_on_this_machine(path)]
        local_paths = [path for path in paths if path not in image_paths]
        install = given if isinstance(given, Install) else Install()
        if local_paths:
            install = sources.resolve(local_paths, None, self._unpack, deep=True)

        host = RealHost("this host", "", os.environ) if self._request.on_this_host else None
        version = python if python and _PYTHON_VERSION.fullmatch(python) else None
        if image:
            host, image_install = self._read_image(image, image_paths, install)
            if self._checks_environment:
                install = runfiles_trees.expand_runfiles_trees(
                    environments.read_install(host, python)
                )
                return _ResolvedInputs(start.add_image_python(host, install) + image_install, host)
            install += image_install
            if not version and (python or lock):
                version = environments.python_version(host, python or "")
        if self._checks_environment:
            return _ResolvedInputs(sources.resolve([], python), host)

        if version:
            install = Install(python_abi="".join(version.split(".")[:2])) + install
        elif python and not image_paths:
            interpreter = interpreters.without_packages(python)
            version = interpreters.query_version(interpreter.python or python) if lock else None
            if lock and sys.platform not in switches.PLATFORMS:
                # On an unsupported system, such as macOS, only the interpreter's version is of use.
                interpreter = interpreter._replace(python=None)
            install = interpreter + install
        if lock and not version and install.python:
            version = interpreters.query_version(install.python)
        if not (image or python or lock):
            install += Install(python=self._find_local_python(install))
        if not lock:
            install = _add_image_python(install, host)
        return _ResolvedInputs(install, host, version)

    def _find_local_python(self, install: Install) -> str | None:
        """Return the interpreter that a built program names, if it is built for this machine."""
        names = [
            command.name for command in install.start if command.is_python and not command.file
        ]
        if not names or install.tars or sys.platform != "linux":
            return None
        if self._choose_machine(install) != platforms.MACHINES.get(platform.machine()):
            return None
        return shutil.which(names[0])

    def was_reliable(self) -> bool:
        """Tell whether the store, if it was opened, has neither filled up nor changed since."""
        return "_store" not in vars(self) or self._store.was_reliable()

    @cached_property
    def _scratch(self) -> Path:
        import tempfile

        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="torchld-")))

    @cached_property
    def _store(self) -> Store:
        from torchld.sources.store import Store

        store = Store(self._store_folder(), self._scratch)
        self.callback(store.close)
        return store

    @cached_property
    def _archives(self) -> Archives:
        from torchld.sources.images.programs import Archives

        keeps_all = imports.can_import(self._request)
        return Archives(self._scratch, self._settings.platform, keeps_all, lambda: self._store)

    def _unpack(self, packed: Sequence[Path]) -> Install:
        """Unpack wheels, PEX files and archives. A wheel that another check unpacked is reused."""
        if self._shared is None:
            return self._archives.unpack(packed)
        import tempfile

        from torchld.sources import archives

        programs = [
            path
            for path in packed
            if archive_names.find_enclosing_archive(path) and not sources.is_pex(path)
        ]
        install = self._archives.unpack(programs)
        if others := [path for path in packed if path not in programs]:
            folder = Path(os.path.realpath(tempfile.mkdtemp(dir=self._scratch)))
            install += archives.unpack(
                others,
                folder,
                self._settings.platform,
                keeps_all=self._archives.keeps_all,
                known=self._shared.unpacked,
            )
        return install

    def _read_image(
        self, image: str, paths: list[str], install: Install
    ) -> tuple[RealHost, Install]:
        """Unpack an image, and return it as a host, together with a program in it.

        That is the program which `paths` name inside the image, or else the one that it starts.
        """
        unpacked, image_install = self._archives.unpack_image(
            image,
            paths,
            self._store,
            lambda: platforms.machine_name(self._choose_machine(install)),
            with_python=bool(paths) or self._checks_environment,
        )
        name = f"the image {os.path.basename(os.path.abspath(image))}"
        user = User(unpacked.config.user, [*install.tars, unpacked.root])
        host = RealHost(name, unpacked.root, unpacked.config.variables, user, unpacked.whole_root)
        host.libc  # noqa: B018 - this refuses an image without glibc before any wheel is fetched.
        if self._checks_environment:
            return host, Install(start=unpacked.config.start)
        return host, image_install

    def _choose_machine(self, install: Install) -> Machine:
        """Return the processor to check for.

        That is the one which the settings name. Failing that, it is the one that most wheels are
        built for, and otherwise this machine's.
        """
        if self._settings.platform:
            return platforms.parse_or_raise(self._settings.platform).machine
        catalog = Catalog(install.all_roots(), ())
        votes = Counter(tag.machine for wheel in catalog for tag in wheel.platforms)
        if votes:
            return votes.most_common(1)[0][0]
        name = platform.machine().lower()
        if sys.platform == "win32":
            return platforms.parse_or_raise(f"win_{name}").machine
        return platforms.parse_or_raise(f"linux_{name.replace('arm64', 'aarch64')}").machine

    @property
    def host(self) -> RealHost | None:
        """The image or this machine, if the request names one of them as the target."""
        return self._inputs.host

    @cached_property
    def environment(self) -> TargetEnvironment:
        """The interpreter and the platform for which wheels are chosen from the request's lock."""
        from torchld.sources.locks.target_environment import TargetEnvironment

        install, host, version = self._inputs
        declared = platforms.parse(self._settings.platform or "")
        declared_glibc = declared.glibc if declared else None
        if host and host.root:
            machine = host.libc.machine
            glibc = host.libc.version
        else:
            is_known = declared or sys.platform in switches.PLATFORMS
            machine = self._choose_machine(Install()) if is_known else platforms.MACHINES["x86_64"]
            local_glibc = glibc_host.version() if sys.platform == "linux" else None
            glibc = declared_glibc or local_glibc or _DEFAULT_GLIBC
        abi = install.python_abi or _running_python_abi()
        markers = target.marker_environment(choice.system_for_machine(machine), machine, abi)
        if not (version and version.count(".") == 2):
            version = self._lock.newest_python(markers["python_version"])
        markers |= {"python_full_version": version, "implementation_version": version}
        return TargetEnvironment(machine, glibc, abi, markers, bool(host or declared_glibc))

    def fetch_installs(self, locks: Sequence[PinSet]) -> list[tuple[PinSet, Install]]:
        """Fetch the wheels of each set of pins, and add them to the request's other inputs."""
        from torchld.sources.locks.fetching import Fetcher

        if self.fetcher is None:
            known = self._shared.fetched if self._shared else {}
            self.fetcher = self.enter_context(Fetcher(self._lock, self.environment, locks, known))
        return [
            (lock, _add_image_python(self._inputs.install + wheels, self.host))
            for lock, wheels in self.fetcher.fetch_installs(locks)
        ]

    def describe_install(self, selection: InstallSelection) -> str:
        """Return a report's name for an install of the lock, as "uv.lock with Python 3.11"."""
        chosen = f" ({selection})" if any(selection) else ""
        return f"{self._lock.name}{chosen} with Python 3.{self.environment.abi[1:]}"

    @property
    def _lock(self) -> LockFile:
        assert self._request.lock
        return self._request.lock


def _running_python_abi() -> str:
    """Return the ABI of the Python that runs the checker, such as "311" or "313t"."""
    suffix = "t" if "t" in getattr(sys, "abiflags", "") else ""
    return f"{sys.version_info.major}{sys.version_info.minor}{suffix}"


def _add_image_python(install: Install, host: RealHost | None) -> Install:
    """Give an install the Python that would run it, if the host is an image."""
    return start.add_image_python(host, install) if host and host.root else install


def _is_not_on_this_machine(path: str) -> bool:
    """Tell whether a path is absolute and leads to nothing here, so it may be one in the image."""
    return os.path.isabs(path) and not (
        os.path.lexists(path) or archive_names.find_enclosing_archive(Path(path))
    )
