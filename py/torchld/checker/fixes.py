"""The changes that repair a fault. Each front end words them for its own tool."""

from __future__ import annotations

from dataclasses import dataclass


class Fix:
    pass


@dataclass(frozen=True)
class LockChange(Fix):
    pins: tuple[str, ...]


class AddRequirements(LockChange):
    """The lock lacks these."""


class ChangePins(LockChange):
    """The lock has other releases of these."""


class MeetRequirements(LockChange):
    """The lock lacks some of these, and has other releases of the rest."""


class Reinstall(LockChange):
    """A file of these wheels is damaged."""


class Restore(LockChange):
    """A file of these wheels is gone."""


@dataclass(frozen=True)
class MatchFramework(Fix):
    """Change a package so that it fits the locked framework, or else the framework."""

    project: str
    framework: str  # With its version.
    pin: str | None
    framework_pin: str | None


@dataclass(frozen=True)
class RemoveRequirement(Fix):
    project: str
    then_reinstall: str | None = None


@dataclass(frozen=True)
class Retarget(Fix):
    target: str


@dataclass(frozen=True)
class UseLauncher(Fix):
    or_drop_folder: str | None = None  # From LD_LIBRARY_PATH.


@dataclass(frozen=True)
class UseEnvStrategy(Fix):
    pass


@dataclass(frozen=True)
class AllowHostLibrary(Fix):
    library: str


@dataclass(frozen=True)
class MergeWheels(Fix):
    projects: tuple[str, ...]
    then_add: str | None = None  # A folder, below the merged ones, for the import path.


@dataclass(frozen=True)
class Advice(Fix):
    """A step that is the same under every tool."""

    text: str
