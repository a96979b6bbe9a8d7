"""Defines `Request`, in which a front end says what to check and how."""

from __future__ import annotations

from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from torchld.runtime.model.settings import LaunchSettings
from torchld.settings import Settings
from torchld.sources.install import Install

if TYPE_CHECKING:
    from torchld.report.wording import FixWording
    from torchld.sources.locks.lock_file import LockFile
    from torchld.sources.locks.pins import InstallSelection

IMPORT_SECONDS = 120  # The default for how long one import may take.


class Request(NamedTuple):
    """The inputs and the options of one check, of one install on one target."""

    # The PATH arguments, or an install that a build tool has put together. With no PATH and no
    # lock, the check takes the import path of `python`.
    inputs: list[str] | Install
    settings: Settings
    python: str | None = None  # An interpreter, or a version such as "3.11".
    lock: LockFile | None = None  # Its wheels are checked together with the PATHs.
    selection: InstallSelection | None = None  # Which of the lock's extras and groups to install.
    launcher: bool = True  # Whether the program runs with the launcher.
    # Whether to import the wheels. None imports them where that is possible, and True requires it.
    live: bool | None = None
    import_seconds: float = IMPORT_SECONDS  # How long one import may take.
    # A build tool runs the check as a test. Tests may run code, so importing needs no sandbox.
    is_test: bool = False
    # Bazel or Pants has made the request. Other programs then have the same settings, so a setting
    # that this one does not use is no finding. Nor is it an error if there is nothing to check.
    is_from_build_tool: bool = False
    wording: FixWording = MappingProxyType({})  # The text of fixes that depend on the build tool.
    on_this_host: bool = False  # Check against this machine, in place of any image.
    store: Path | None = None  # Where an image stays unpacked, in place of the user's cache folder.
    # The strategy from a command-line flag. Unlike that in the settings, it overrides a PEX's own.
    strategy: str | None = None
    launch: LaunchSettings | None = None  # The launcher's settings, if they are not `settings`.
