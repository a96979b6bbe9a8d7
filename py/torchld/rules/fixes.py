"""The changes that repair a fault. Each front end words them for its own tool."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchld.graph.framework_builds import Match
    from torchld.sources.distributions import Distribution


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
class AddModule(Fix):
    """Depend on the project that has this module. A module's name does not tell which that is."""

    module: str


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
    # The projects of which it suggests another release.
    newer: tuple[str, ...] = ()
    older: tuple[str, ...] = ()


def projects(*owners: Distribution | None) -> tuple[str, ...]:
    return tuple(each.name for each in owners if each)


@dataclass(frozen=True)
class Waive(Fix):
    code: str
    distribution: str
    condition: str  # A clause that says when a waiver is right.


def for_framework(match: Match, flag: str = "") -> Fix:
    """`flag` is one that the compiler must be given, if the file is the user's own."""
    framework, locked, package, version, framework_pin = match
    name = str(locked or f"the locked {framework}")
    if package is None:
        return Advice(f"Rebuild it against {name}{flag and f', with `{flag}`'}.")
    if version == package.version.partition("+")[0]:
        both = f"{package.name} and {framework}"
        return Advice(f"Take {both} from the same index, so that their builds match.")
    pin = version and f"{package.name}=={version}"
    return MatchFramework(package.name, name, pin, framework_pin)
