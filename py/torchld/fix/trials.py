"""Locks and checks the candidates that the search comes up with."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import Version

from torchld.checking.lock_checks import LockChecker
from torchld.fix import moves, releases
from torchld.fix.checked_locks import (
    BlockingFinding,
    CheckedLock,
    PinChange,
    locked_versions,
    pin_changes,
)
from torchld.fix.edits import Edit, Obstacle, Relocked, Relocker
from torchld.sources.locks.progress import print_status


class CandidateLock(NamedTuple):
    """A lock that might replace the user's, and the edits that lead to it."""

    # The result of its check. Until `Trials.check` has run, this is its predecessor's result.
    checked: CheckedLock
    edits: tuple[Edit, ...] = ()
    relocked: Relocked = Relocked((), ())
    # For each changed project, the problem for which it was first changed.
    reasons: Mapping[str, BlockingFinding] = {}


class Cost(NamedTuple):
    """How much a candidate disturbs the user's lock. Costs are compared field by field."""

    frameworks_moved: int
    replaced_requirements: int  # How many of the user's own requirements the edits replace.
    pins_and_problems: int  # The number of changed pins, plus one for each problem that is left.
    problems_left: int = 0


class OutOfTries(Exception):
    """The search has checked as many candidates as `--tries` allows."""


class Trials:
    """Locks and checks candidates, counts them, and remembers what stood in the way."""

    def __init__(
        self, checker: LockChecker, relocker: Relocker, original: CheckedLock, max_tries: int
    ) -> None:
        self.checker = checker
        self.original = original  # The user's own lock.
        self.tries = 0
        # Why edits could not be locked, by `BlockingFinding.signature`. Each problem that was
        # tried has an entry, even if its list is empty.
        self.obstacles: dict[Hashable, list[str]] = {}
        self._relocker = relocker
        self._max_tries = max_tries
        self._relocked: dict[tuple[Edit, ...], Relocked | Obstacle] = {}
        self._checked: dict[Hashable, CheckedLock] = {frozenset(): original}  # By `lock_key`.

    def changes(self, relocked: Relocked) -> list[PinChange]:
        """Return the pins in which a lock differs from the user's."""
        return pin_changes(self.original.locks, relocked.locks)

    def cost(self, relocked: Relocked, checked: CheckedLock | None = None) -> Cost:
        """Return a lock's cost. Without the result of its check, return the least it can cost."""
        changes = self.changes(relocked)
        frameworks = moves.framework_names() & {change.project for change in changes if change.old}
        problems_left = checked.problem_count if checked else 0
        return Cost(
            len(frameworks),
            relocked.replaced_requirements,
            len(changes) + problems_left,
            problems_left,
        )

    def lock_key(self, relocked: Relocked) -> Hashable:
        """Return a value that is equal for locks with the same releases in each install."""
        return frozenset(
            (install, change)
            for install, (old, new) in enumerate(zip(self.original.locks, relocked.locks))
            for change in pin_changes([old], [new])
        )

    def extend(
        self, base: CandidateLock, edits: Sequence[Edit], problem: BlockingFinding
    ) -> list[CandidateLock]:
        """Add edits to a candidate, and return an unchecked candidate for each method that works.

        A method is one of the ways in which the lock's tool can make an edit. A new edit replaces
        an earlier one for the same project and install. If no method works, the reason is recorded
        as an obstacle for `problem`.
        """
        replaced = {(edit.project, edit.installs[0]) for edit in edits}
        kept = [edit for edit in base.edits if (edit.project, edit.installs[0]) not in replaced]
        # An edit that replaces an addition must be an addition too. All edits are applied to the
        # user's own lock, which does not have that project.
        added = {edit.project for edit in base.edits if edit.is_addition and edit not in kept}
        edits = [
            edit._replace(is_addition=True) if edit.project in added else edit for edit in edits
        ]
        methods_by_edit = [self._relocker.methods(edit) for edit in edits]
        candidates = []
        obstacles = []
        for choice in range(max(map(len, methods_by_edit), default=1)):
            new_edits = [
                edit._replace(method=methods[choice % len(methods)])
                for edit, methods in zip(edits, methods_by_edit)
            ]
            all_edits = (*kept, *new_edits)
            relocked = self.relock(all_edits)
            if isinstance(relocked, Obstacle):
                obstacles.append(str(relocked))
                continue
            changes = pin_changes(base.checked.locks, relocked.locks)
            reasons = {change.project: problem for change in changes}
            reasons.update(base.reasons)
            candidates.append(CandidateLock(base.checked, all_edits, relocked, reasons))
        if not candidates:
            self.obstacles[problem.signature].append(obstacles[0])
        return candidates

    def relock(self, edits: tuple[Edit, ...]) -> Relocked | Obstacle:
        """Return the user's lock with the edits applied, or the obstacle. The result is cached."""
        if edits not in self._relocked:
            try:
                for edit in edits:
                    self._require_allowed(edit)
                relocked = self._relocker.relock(edits)
                for edit in edits:
                    self._require_applied(edit, relocked)
                self._require_same_builds(relocked)
                self._relocked[edits] = relocked
            except Obstacle as obstacle:
                self._relocked[edits] = obstacle
        return self._relocked[edits]

    def check(self, candidates: Sequence[CandidateLock]) -> list[CandidateLock]:
        """Check candidates that differ only in their edits' methods, and return them with results.

        Together they count as one try, or as none if all of them have been checked before.
        """
        keys = [self.lock_key(candidate.relocked) for candidate in candidates]
        if any(key not in self._checked for key in keys):
            self._start_try(candidates[0].relocked)
        results = []
        for key, candidate in zip(keys, candidates):
            if key not in self._checked:
                installs = self.checker.check(candidate.relocked.locks)
                self._checked[key] = CheckedLock(installs, self.original)
            results.append(candidate._replace(checked=self._checked[key]))
        return results

    def _start_try(self, relocked: Relocked) -> None:
        """Count one more try and tell the user about it, or raise `OutOfTries`."""
        if self.tries >= self._max_tries:
            raise OutOfTries
        self.tries += 1
        changes = [str(change) for change in self.changes(relocked)]
        more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
        print_status(
            f"Try {self.tries} of at most {self._max_tries}: {', '.join(changes[:3])}{more}."
        )

    def _restrictions(self, edit: Edit) -> Iterator[tuple[str, bool]]:
        """Yield each of the user's constraints, overrides and exclusions for an edit's project.

        Each comes as its description, and whether it allows the release that the edit asks for.
        """
        file = self.checker.requests[0].lock
        environment = self.checker.readers[edit.installs[0]].environment
        if not file:
            return
        for kind, requirement in file.restrictions:
            if canonicalize_name(requirement.name) != edit.project:
                continue
            allowed = [str(edit.version)] if edit.version and kind != "exclusion" else []
            if environment.marker_applies(requirement.marker):
                allowed = list(requirement.specifier.filter(allowed, prereleases=True))
            yield f"Your {kind} `{requirement}`", bool(allowed)

    def _require_allowed(self, edit: Edit) -> None:
        """Raise `Obstacle` if one of the user's restrictions rules out the edit's release."""
        for restriction, is_allowed in self._restrictions(edit):
            if edit.version and not is_allowed:
                raise Obstacle(f"{restriction} rules out {edit.text}.")

    def _require_same_builds(self, relocked: Relocked) -> None:
        """Raise `Obstacle` if a project has changed its kind of build, as from CUDA to CPU."""
        for before, after in zip(self.original.locks, relocked.locks):
            old_pins = {pin.name: pin for pin in before.pins if pin.name}
            for pin in after.pins:
                old = old_pins.get(pin.name)
                if old is not None and releases.build_kind(pin) != releases.build_kind(old):
                    raise Obstacle(f"{pin} is another kind of build than {old}.")

    def _require_applied(self, edit: Edit, relocked: Relocked) -> None:
        """Raise `Obstacle` if the new lock does not have the edit.

        A tool may succeed and still not do what was asked, as when an override wins.
        """
        version = locked_versions(relocked.locks[edit.installs[0]]).get(edit.project)
        if version:
            is_met = edit.requirement.specifier.contains(Version(version), prereleases=True)
        else:  # A pin by URL may have no version, and then it meets any requirement.
            is_met = version is not None
        is_applied = not is_met if edit.is_removal else is_met
        if is_applied:
            return
        for restriction, _ in self._restrictions(edit):
            raise Obstacle(f"{restriction} rules out {edit.text}.")
        raise Obstacle(f"The lock's tool accepts {edit.text}, but does not put it in this install.")
