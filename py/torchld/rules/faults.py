"""Defines `Fault`, which is what a rule returns, and the facts that decide its severity."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from torchld.rules.fixes import Fix
from torchld.sources.catalog import NamedFile


class Blame(Enum):
    """Who should have supplied the thing that is missing or broken."""

    # A wheel's RECORD or its requirements promise the thing, and it is not there.
    PROMISE = auto()
    # No wheel promises the thing. Either nothing is known to have it, or the target lacks it.
    NOBODY = auto()
    # No wheel promises the thing, and it may well be in order on the real host.
    HOST = auto()
    # The library's name shows that only the wheel itself could have shipped it.
    VENDOR = auto()
    # The wheel was built for a newer host than the one that the user has declared.
    TARGET = auto()
    # The file is there, but it is damaged.
    DAMAGE = auto()


class Mitigation(Enum):
    """A fact that makes a fault matter less. `report/grade.py` decides how much less."""

    MAY_NOT_BE_IMPORTED = auto()  # The program is not known to import the code that has the fault.
    AFTER_IMPORT = auto()  # The import works, and only a later use of the package fails.
    ONLY_SOME_HOSTS = auto()  # It depends on something about the host that the check cannot see.
    ONLY_SOME_FILES = auto()  # Other files of the same package do not have the fault.
    ONLY_DEFAULT_COMMAND = auto()  # It is in an image's CMD, which `docker run` can replace.
    NOT_REQUESTED = auto()  # The user has not said that the program needs this feature.
    ANOTHER_COPY_LOADS = auto()  # The library does load, but from another place than the lock.
    HAS_FALLBACK = auto()  # The package goes on without the file, or chooses another one.
    NOT_USED = auto()  # Nothing is known to use the file or the module.
    NOT_ON_THIS_HOST = auto()  # The host or image that the user has named is not affected.
    DECLARED = auto()  # The user has declared it, as with `exclude` or an override in the lock.

    def when(self, condition: object) -> frozenset[Mitigation]:
        """Return a set with this mitigation if the condition is true, and else an empty set."""
        return frozenset([self]) if condition else frozenset()


@dataclass(frozen=True)
class Fault:
    """One problem, as it affects one distribution. A fault holds facts, and has no severity.

    The report turns faults into findings. Several faults with one cause become one finding.
    """

    # The key of the fault's row in `finding_table.py`, such as "missing-library/opened".
    kind: str
    # The changes that would repair the fault. The best one comes first.
    fixes: tuple[Fix, ...]
    # The file that the message is about. For a whole distribution, use `NamedFile("", owner)`.
    file: NamedFile | None = None
    # The library that `file` needs and does not get. It is "" if the file needs something that is
    # not one library, such as a newer driver. It is None if the file itself is what is wrong.
    needed_library: str | None = None
    # The values for the placeholders in the message of the fault's row.
    facts: Mapping[str, object] = field(default_factory=dict)
    # Faults with the same code and the same group become one finding. That finding lists the other
    # faults' files only if they have a `needed_library`. With None, the fault stands alone.
    group: Hashable = None
    blame: Blame = Blame.NOBODY
    # The paths of the files that fail because of the fault. The grader looks at how the program
    # reaches them. A fault that lists none is graded as if it affected a required file.
    affected_files: tuple[str, ...] = ()
    mitigations: frozenset[Mitigation] = frozenset()
    # The report drops this fault as a duplicate if another one is about any of these keys, comes
    # earlier in the table of findings, and is at least as severe. So the keys are this fault's
    # possible causes: library names, project names, distributions, paths or fixes.
    dedupe_keys: tuple[Hashable, ...] = ()
    # The `NamedFile.name` of each other file that needs the same library. If the fault's row has
    # `other_files_share_fault`, these are the other files that have the same fault.
    also_needed_by: tuple[str, ...] = ()
    # The symbols that `file` does not get.
    symbols: tuple[str, ...] = ()
    # The places in which the missing library was looked for.
    searched: tuple[str, ...] = ()

    @property
    def code(self) -> str:
        """The code that users see, which is the part of the kind before any `/`."""
        return self.kind.partition("/")[0]

    @property
    def is_doubt(self) -> bool:
        """Whether the fault only says that reading the files cannot tell if a wheel imports.

        No rule returns such a fault. `report/grade.py` adds them.
        """
        return self.kind.endswith("/doubt")

    @property
    def library(self) -> str | None:
        """The library that the fault is about: the one that is needed, or else the file itself."""
        if self.needed_library is None and self.file:
            base_name = self.file.name.replace("\\", "/").rpartition("/")[2]
            return base_name or None
        return self.needed_library or None

    @property
    def needed_by(self) -> str | None:
        """The name of the file that needs something, or None if the file itself is at fault."""
        if self.file and self.needed_library is not None:
            return self.file.name or None
        return None

    @property
    def distribution(self) -> str | None:
        """The name of the project that owns the fault's file."""
        if self.file and self.file.owner:
            return self.file.owner.name
        return None
