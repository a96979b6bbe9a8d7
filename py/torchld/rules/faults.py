"""What a rule returns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from torchld.graph.roles import Role
from torchld.rules.fixes import Fix
from torchld.sources.catalog import NamedFile


class Blame(Enum):
    PROMISE = auto()  # A wheel's RECORD or its requirements promise what is not there.
    NOBODY = auto()  # Nobody has promised it. Nothing known has it, or the target lacks it.
    HOST = auto()  # Nobody has promised it, and a host may well have it.
    VENDOR = auto()  # Its name shows that only the wheel itself could have shipped it.
    TARGET = auto()  # The wheel was built for a newer host than the declared one.
    DAMAGE = auto()


@dataclass(frozen=True)
class Fault:
    """One cause of trouble, as it bears on one distribution."""

    # The finding's code. A `/` and a word may follow, to choose among that code's sentences.
    kind: str
    fixes: tuple[Fix, ...]
    file: NamedFile | None = None  # The one that the trouble is with.
    needs: str | None = None  # The library that it does not get, or "" if no library is to blame.
    facts: Mapping[str, object] = field(default_factory=dict)  # What else the sentence names.
    group: Hashable = None  # Faults of one code and group make one finding. None is no group.
    blame: Blame = Blame.NOBODY
    strikes: tuple[str, ...] = ()  # The paths of the files that it harms.
    costs: Role = Role.REQUIRED  # The most that the user can lose by it, however those are reached.
    # Libraries, projects or fixes. It tells nothing new if an earlier fault is about one of them.
    repeats: tuple[Hashable, ...] = ()
    also_needed_by: tuple[str, ...] = ()
    symbols: tuple[str, ...] = ()
    searched: tuple[str, ...] = ()

    @property
    def code(self) -> str:
        return self.kind.partition("/")[0]

    @property
    def is_doubt(self) -> bool:
        """Tell whether it only says that reading cannot decide if a wheel imports."""
        return self.kind.endswith("/doubt")

    @property
    def library(self) -> str | None:
        if self.needs is None and self.file:
            return self.file.name.replace("\\", "/").rpartition("/")[2] or None
        return self.needs or None

    @property
    def needed_by(self) -> str | None:
        return self.file.name or None if self.file and self.needs is not None else None

    @property
    def distribution(self) -> str | None:
        return self.file.owner.name if self.file and self.file.owner else None
