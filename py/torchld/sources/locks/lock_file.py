"""The base class for all formats of lock file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from torchld.errors import InputError
from torchld.sources.install import Override
from torchld.sources.locks import indexes, secrets
from torchld.sources.locks.indexes import Indexes
from torchld.sources.locks.pins import InstallSelection, Pin, PinSet
from torchld.sources.locks.target_environment import TargetEnvironment, parse_requires_python


class Restriction(NamedTuple):
    """A rule of the user's that limits a project's releases, whichever package requires it."""

    kind: str  # "override", "constraint" or "exclusion".
    requirement: Requirement


class LockFile(ABC):
    """A parsed lock file. Each format has a subclass, whose `_parse` fills in these attributes."""

    format_name: str  # For messages, as in "not a readable uv.lock".
    requires_python = ""
    extras: Sequence[str] = ()
    groups: Sequence[str] = ()
    default_groups: Sequence[str] = ()  # The groups that every install includes.
    members: Collection[str] = ()  # The projects of a workspace.
    restrictions: Sequence[Restriction] = ()  # `torchld fix` must respect these.
    overrides: tuple[Override, ...] = ()  # The check needs these to judge unmet requirements.
    is_merged = True  # The lock's tool installs all wheels into one `site-packages`.

    def __init__(self, name: str, folder: Path, text: str) -> None:
        """Parse a lock. `name` is its path or "stdin". Its relative paths start at `folder`."""
        self.name = name
        self.folder = folder
        self.text = text
        with self.wrap_errors():
            self._parse()

    @abstractmethod
    def _parse(self) -> None:
        """Read everything from `self.text` that does not depend on the target environment."""

    @abstractmethod
    def _read_install(self, selection: InstallSelection, environment: TargetEnvironment) -> PinSet:
        """Return the pins that one selection installs in the target environment."""

    def read_indexes(self) -> Indexes:
        """Return the indexes that the lock's wheels come from."""
        return indexes.read_pip_indexes(self.folder)

    def list_paths(self) -> list[str]:
        """Return the lock's own path, and the paths of the files that it includes."""
        return [self.name]

    def text_with_includes(self) -> str:
        """Return the lock's text, together with the text of the files that it includes."""
        return self.text

    def list_selections(self, chosen: InstallSelection) -> list[InstallSelection]:
        """Return the installs to check, given what the user has chosen.

        If the user has chosen nothing, these are the default install, one install for each extra,
        and one for each group that is not a default group.
        """
        if chosen.package:
            raise InputError(f"{self.name}: --package needs the uv.lock of a workspace")
        self._require_known("extra", chosen.extras, self.extras)
        self._require_known("group", chosen.groups, self.groups)
        selections = [chosen]
        if not (chosen.extras or chosen.groups):
            selections += (InstallSelection(extras=(extra,)) for extra in self.extras)
            for group in self.groups:
                if group not in self.default_groups:
                    selections.append(InstallSelection(groups=(group,)))
        return selections

    def _require_known(self, kind: str, names: Sequence[str], known: Sequence[str]) -> None:
        """Raise `InputError` if the user names an extra or a group that the lock does not have."""
        for name in names:
            if name not in known:
                hint = f"It has {', '.join(known)}" if known else f"It has no {kind}s"
                raise InputError(f"{self.name}: it has no {kind} {name}. {hint}")

    def newest_python(self, series: str) -> str:
        """Return the highest version of a series, such as "3.12", that the lock allows.

        That is "3.12.99" unless the lock has an upper bound within the series.
        """
        versions = [f"{series}.{micro}" for micro in range(99, -1, -1)]
        with self.wrap_errors():
            allowed = parse_requires_python(self.requires_python).filter(versions)
            return next(iter(allowed), versions[0])

    def read_installs(
        self, selections: Sequence[InstallSelection], environment: TargetEnvironment
    ) -> list[PinSet]:
        """Return the pins that each selection installs in the target environment."""
        with self.wrap_errors():
            if not environment.satisfies_python(self.requires_python):
                uninstallable = self._uninstallable(f"requires Python {self.requires_python}")
                return [uninstallable] * len(selections)
            return self._read_each_install(selections, environment)

    def _read_each_install(
        self, selections: Sequence[InstallSelection], environment: TargetEnvironment
    ) -> list[PinSet]:
        """Read the installs one by one. A subclass may override this to share work among them."""
        return [self._read_install(selection, environment) for selection in selections]

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Turn the errors that a malformed lock causes into an `InputError` that names the file.

        Secrets are removed from the message. The original error is dropped, since it has them too.
        """
        try:
            yield
        except InputError as error:
            raise InputError(secrets.redact(str(error))) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reason = str(error) if isinstance(error, ValueError) else repr(error)
            reason = secrets.redact(reason).partition("\n")[0]
            raise InputError(f"{self.name}: not a readable {self.format_name} ({reason})") from None

    def _uninstallable(self, reason: str) -> PinSet:
        """Return the result for a target on which the lock as a whole cannot be installed.

        It has one nameless pin, which stands for the lock file and carries the reason.
        """
        return PinSet([Pin(self.name, name="", source=self.name, uninstallable_reason=reason)])
