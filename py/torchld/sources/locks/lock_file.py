"""What every kind of lock file can tell."""

from __future__ import annotations

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path

from packaging.specifiers import SpecifierSet

from torchld.errors import InputError
from torchld.formats import text_files
from torchld.sources.locks.pins import Lock, Pin, Selection
from torchld.sources.locks.secrets import Secrets
from torchld.sources.locks.tool import Tool
from torchld.sources.locks.wanted import Wanted

MAX_BYTES = 64 << 20


def text_of(file: Path) -> str:
    try:
        return text_files.read(file, MAX_BYTES)
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: {getattr(error, 'strerror', error)}") from error


class LockFile(ABC):
    kind: str  # For messages.
    requires_python = ""
    extras: Sequence[str] = ()
    groups: Sequence[str] = ()
    default_groups: Sequence[str] = ()

    def __init__(self, name: str, folder: Path, text: str) -> None:
        """Its relative paths start at `folder`."""
        self.name, self.folder, self.text, self.secrets = name, folder, text, Secrets()
        with self.reading():
            self._parse()

    @abstractmethod
    def _parse(self) -> None:
        """Read all that does not depend on the target."""

    @abstractmethod
    def _install(self, selection: Selection, wanted: Wanted) -> Lock: ...

    @abstractmethod
    def how_to_change(
        self, changed: Sequence[Pin], added: Sequence[Pin], required: Set[str]
    ) -> list[str]:
        """The lines that tell how to lock these with the file's own tool.

        `required` has the projects that another wheel requires, which the tool adds by itself.
        """

    def tool(self, lock: Lock, wanted: Wanted) -> Tool:
        """What fetches its wheels."""
        from torchld.sources.locks.pip import Pip

        return Pip(lock.options, wanted)

    def selections(self, chosen: Selection) -> list[Selection]:
        """The chosen one. Else the default, and one for each further extra and group."""
        for kind, names, known in zip(("extra", "group"), chosen, (self.extras, self.groups)):
            for name in (each for each in names if each not in known):
                has = f"It has {', '.join(known)}" if known else f"It has no {kind}s"
                raise InputError(f"{self.name}: it has no {kind} {name}. {has}")
        groups = (Selection(groups=(x,)) for x in self.groups if x not in self.default_groups)
        others = [*(Selection((each,)) for each in self.extras), *groups]
        return [chosen] if any(chosen) else [chosen, *others]

    def newest_python(self, series: str) -> str:
        """The last release of a series, such as "3.12", that it allows."""
        releases = [f"{series}.{micro}" for micro in range(99, -1, -1)]
        with self.reading():
            return next(iter(SpecifierSet(self.requires_python).filter(releases)), releases[0])

    def install(self, selection: Selection, wanted: Wanted) -> Lock:
        with self.reading():
            if not wanted.allows(self.requires_python):
                return self._refused(f"requires Python {self.requires_python}")
            return self._install(selection, wanted)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Whatever goes wrong becomes an error that names the file, and none of its secrets."""
        try:
            yield
        except InputError as error:
            raise InputError(self.secrets.hidden(str(error))) from None  # Its causes have them too.
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = str(error) if isinstance(error, ValueError) else repr(error)
            cause = self.secrets.hidden(cause).partition("\n")[0]
            raise InputError(f"{self.name}: not a readable {self.kind} ({cause})") from None

    def _refused(self, obstacle: str) -> Lock:
        return Lock([Pin(self.name, "", source=self.name, obstacle=obstacle)])


def command(*words: str) -> str:
    return f"  {shlex.join(words)}"
