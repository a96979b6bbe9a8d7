"""Turns what a request names into an install and a host: folders, wheels, a lock, an image.

Most checks need no unpacking, so each part is imported only when it is used.
"""

from __future__ import annotations

import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from torchld import sources
from torchld.errors import InputError
from torchld.formats import platforms
from torchld.front_ends.request import Request
from torchld.runtime.formats.file import Machine
from torchld.runtime.model.glibc import host as glibc_host
from torchld.sources import archive_names, interpreters, runfiles_trees
from torchld.sources.catalog import Catalog
from torchld.sources.install import Install
from torchld.targets import choice, environments, start, target
from torchld.targets.real_hosts import RealHost
from torchld.targets.users import User

if TYPE_CHECKING:
    from torchld.sources.images.programs import Archives
    from torchld.sources.locks.lock_file import LockFile
    from torchld.sources.store import Store

_VERSION = re.compile(r"3\.\d{1,2}(t|\.\d+)?")
_USUAL_GLIBC = (2, 28)  # For a lock, on a machine that has none.


class Reading(ExitStack):
    """Wheel files stay unpacked until it is closed. An image and a lock stay in the store."""

    def __init__(self, request: Request, store_folder: Callable[[], Path | None]) -> None:
        super().__init__()
        self._request, self._store_folder = request, store_folder
        self._settings, self._is_live = request.settings, request.live_seconds is not None
        self._is_of_environment = request.given == [] and not request.lock

    def read(self) -> tuple[Install, RealHost | None]:
        given, python = self._request.given, self._request.python
        image = None if self._request.on_this_host else self._settings.image
        paths = [] if isinstance(given, Install) else given
        lock = self._request.lock
        if self._is_live and (subject := image or (lock and lock.name)):
            raise InputError(f"{subject}: a live check loads only what is installed on this host")
        in_image = [each for each in paths if image and _is_elsewhere(each)]
        install = given if isinstance(given, Install) else Install()
        if here := [each for each in paths if each not in in_image]:
            install = sources.resolve(here, None, self._unpack, deep=True)
        host = RealHost("this host", "", os.environ) if self._request.on_this_host else None
        version = python if python and _VERSION.fullmatch(python) else None
        if image:
            host, theirs = self._image(image, in_image, install)
            if self._is_of_environment:
                install = runfiles_trees.as_started(environments.install(host, python))
                return start.with_python(host, install) + theirs, host
            install += theirs
            if python or lock:
                version = version or environments.python_version(host, python or "")
        if self._is_of_environment:
            return sources.resolve([], python), host
        if version:
            install = Install(python_abi="".join(version.split(".")[:2])) + install
        elif python and not in_image:
            install = interpreters.alone(python) + install
        if lock:
            version = version or (install.python and interpreters.version(install.python))
            install += self._of_lock(lock, install.python_abi, version, host)
        return start.with_python(host, install) if host and image else install, host

    def is_sound(self) -> bool:
        return "_store" not in vars(self) or self._store.is_sound()

    @cached_property
    def _scratch(self) -> Path:
        import tempfile

        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="torchld-")))

    @cached_property
    def _store(self) -> Store:
        from torchld.sources.store import Store

        store = Store(self._store_folder(), self._scratch)
        self.callback(store.trim)
        return store

    @cached_property
    def _archives(self) -> Archives:
        from torchld.sources.images.programs import Archives

        return Archives(self._scratch, self._settings.platform, whole=self._is_live)

    def _unpack(self, packed: Sequence[Path]) -> Install:
        return self._archives.unpack(packed)

    def _image(self, image: str, paths: list[str], install: Install) -> tuple[RealHost, Install]:
        """The host, and the program that these paths in it name, or else the one that it starts."""
        unpacked, theirs = self._archives.in_image(
            image,
            paths,
            self._store,
            lambda: platforms.machine_name(self._machine(install)),
            with_python=bool(paths) or self._is_of_environment,
        )
        name = f"the image {os.path.basename(os.path.abspath(image))}"
        user = User(unpacked.config.user, [*install.tars, unpacked.root])
        host = RealHost(name, unpacked.root, unpacked.config.variables, user)
        host.libc  # noqa: B018 - an image that has none is refused before any wheel is fetched.
        return host, Install(start=unpacked.config.start) if self._is_of_environment else theirs

    def _machine(self, install: Install) -> Machine:
        """By the settings, else by the wheels, else this machine's."""
        if self._settings.platform:
            return platforms.require(self._settings.platform).machine
        votes = Counter(
            x.machine for each in Catalog(install.all_roots(), ()) for x in each.platforms
        )
        name = platform.machine().lower()
        tag = (
            f"win_{name}"
            if sys.platform == "win32"
            else f"linux_{name.replace('arm64', 'aarch64')}"
        )
        return votes.most_common(1)[0][0] if votes else platforms.require(tag).machine

    def _of_lock(
        self, file: LockFile, abi: str | None, version: str | None, host: RealHost | None
    ) -> Install:
        from torchld.sources.locks import fetching
        from torchld.sources.locks.pins import Selection
        from torchld.sources.locks.wanted import Wanted

        if host and host.root:
            machine, glibc = host.libc.machine, host.libc.version
        else:
            declared = platforms.parse(self._settings.platform or "")
            machine = self._machine(Install())
            glibc = (declared and declared.glibc) or glibc_host.version() or _USUAL_GLIBC
        abi = abi or "{}{}".format(*sys.version_info) + "t" * ("t" in getattr(sys, "abiflags", ""))
        markers = target.markers(choice.system_of(machine), machine, abi)
        full = (
            version
            if version and version.count(".") == 2
            else file.newest_python(markers["python_version"])
        )
        markers |= {"python_full_version": full, "implementation_version": full}
        wanted, selection = (
            Wanted(machine, glibc, abi, markers),
            self._request.selection or Selection(),
        )
        lock = file.install(selection, wanted)
        lock.pins = list(lock.pins if self._request.pins is None else self._request.pins)
        origin = f"{file.name}{f' ({selection})' * any(selection)} with Python 3.{abi[1:]}"
        own = Install(origins=(origin,), lock=(lock, wanted))
        return fetching.install(file, lock, wanted, self._store) + own


def _is_elsewhere(path: str) -> bool:
    return os.path.isabs(path) and not (os.path.lexists(path) or archive_names.holding(Path(path)))
