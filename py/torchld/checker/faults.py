"""What a rule returns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from torchld.checker.fixes import Fix
from torchld.checker.severities import Scale, Severity
from torchld.inputs.catalog import NamedFile


@dataclass(frozen=True)
class Stake:
    """The files that a fault keeps from loading. Their role picks a severity from the scale."""

    scale: Scale
    paths: tuple[str, ...]


@dataclass(frozen=True)
class Fault:
    """One cause of trouble, as it bears on one distribution."""

    # The finding's code. A `/` and a word may follow, to choose among that code's sentences.
    kind: str
    severity: Severity  # If there is a stake, this is only the worst that it can be.
    fixes: tuple[Fix, ...]
    file: NamedFile | None = None  # The one that the trouble is with.
    needs: str | None = None  # The library that it does not get, or "" if no library is to blame.
    facts: Mapping[str, object] = field(default_factory=dict)  # What else the sentence names.
    group: Hashable = None  # Faults of one code and group make one finding. None is no group.
    also_needed_by: tuple[str, ...] = ()
    symbols: tuple[str, ...] = ()
    searched: tuple[str, ...] = ()
    waived: str | None = None  # The waiver's reason.
    stake: Stake | None = None
    why_optional: str = ""  # A sentence, if that is what makes it a note.

    @property
    def code(self) -> str:
        return self.kind.partition("/")[0]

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
