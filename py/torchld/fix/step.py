"""One step of the search, which tries the moves for a single problem."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal

from packaging.version import Version

from torchld.fix import moves, releases
from torchld.fix.checked_locks import BlockingFinding, pin_changes
from torchld.fix.edits import Edit
from torchld.fix.trials import CandidateLock, Cost, OutOfTries, Trials
from torchld.sources.locks.index_client import IndexClient
from torchld.sources.locks.pins import Pin

_MAX_OBSTACLES_PER_MOVE = 6  # After that many, the move's other releases are given up.
_MAX_RELEASES_IN_A_RANGE = 3

_TryResult = Literal[
    "obstacle",  # The edits cannot be locked.
    "too costly",  # The lock was not checked, since it costs more than the best one so far.
    "unfixed",  # The lock still has the problem.
    "new problem",  # The problem is gone, but the lock has a new one.
    "fixed",
]


class FixStep:
    """Finds the locks that build on `base`, and no longer have one of its problems."""

    def __init__(self, trials: Trials, base: CandidateLock, problem: BlockingFinding) -> None:
        self._trials = trials
        self._base = base
        self._problem = problem
        self._pins = {pin.name: pin for pin in base.checked.locks[problem.install].pins}
        self._best: CandidateLock | None = None  # The cheapest fix that adds no new problem.
        self._with_new_problems: list[CandidateLock] = []
        self._obstacle_count = 0  # How many of the current move's tries could not be locked.

    def candidates(self) -> Iterator[CandidateLock]:
        """Yield locks that fix the problem, preferring one that adds no new problem.

        If there is such a lock, only the cheapest is yielded. Otherwise the locks that trade the
        problem for another are yielded, the cheapest first. If the caller asks for more after
        those, the same is done with the guessed moves.
        """
        fault = self._problem.fault
        # This marks the problem as tried.
        self._trials.obstacles.setdefault(self._problem.signature, [])
        for possible_moves in (moves.suggested_moves(fault), moves.guessed_moves(fault)):
            try:
                for move in possible_moves:
                    if self._best and self._is_good_enough(self._best, move):
                        break
                    self._obstacle_count = 0
                    self._try_move(move)
            except OutOfTries:
                if not self._best:
                    raise
            if self._best:
                yield self._best
                return
            trades = sorted(self._with_new_problems, key=self._cost)
            self._with_new_problems = []
            yield from trades

    def _is_good_enough(self, best: CandidateLock, next_move: moves.Move) -> bool:
        """Tell whether to settle for `best` without trying the next move.

        `best` is good enough if it changes only one pin and replaces no further requirement of the
        user's, since no move can do better. It is also kept if the next move would change a
        framework, which is a last resort.
        """
        changes = pin_changes(self._base.checked.locks, best.checked.locks)
        is_minimal = (
            len(changes) == 1
            and best.relocked.replaced_requirements == self._base.relocked.replaced_requirements
        )
        return is_minimal or moves.changes_a_framework(next_move)

    def _cost(self, candidate: CandidateLock) -> Cost:
        return self._trials.cost(candidate.relocked, candidate.checked)

    @property
    def _index_client(self) -> IndexClient:
        fetcher = self._trials.checker.readers[self._problem.install].fetcher
        assert fetcher
        return fetcher.index_client

    def _try_move(self, move: moves.Move) -> None:
        """Try the edits that carry out a move, and keep the locks that fix the problem."""
        pins = [self._pins[name] for name in moves.named_projects(move) if name in self._pins]
        for pin in pins:
            if pin.is_direct:
                obstacle = f"{pin.name} is locked by its URL or path, so it has no other release."
                self._trials.obstacles[self._problem.signature].append(obstacle)
                return
        if isinstance(move, moves.Remove):
            self._try_edits([self._make_edit(move.project)._replace(is_removal=True)])
        elif isinstance(move, moves.Require):
            self._try_requirements(move.requirements)
        elif pins and pins[0].version:
            self._try_other_releases(pins[0], move)

    def _make_edit(self, requirement: str) -> Edit:
        """Return an edit for every install that has this problem with the same release."""
        project = moves.project_name(requirement)
        checked = self._base.checked
        version = checked.versions[self._problem.install].get(project)
        installs = [self._problem.install]
        for other in checked.problems:
            is_same_release = checked.versions[other.install].get(project) == version
            if other.signature == self._problem.signature and is_same_release:
                installs.append(other.install)
        return Edit(requirement, tuple(dict.fromkeys(installs)), is_addition=version is None)

    def _try_requirements(self, requirements: Sequence[str]) -> None:
        """Try to meet some requirements.

        If just one of them is a range for a locked project, first try the releases in that range
        that are nearest to the locked one. The lock's tool would pick the newest.
        """
        edits = [self._make_edit(requirement) for requirement in requirements]
        ranges = [edit for edit in edits if not edit.is_addition and not edit.version]
        if len(ranges) == 1:
            pin = self._pins[ranges[0].project]
            specifier = ranges[0].requirement.specifier
            if pin.version and not specifier.contains(pin.version, prereleases=True):
                other_edits = [edit for edit in edits if edit not in ranges]
                nearest = releases.list_in_range(self._index_client, pin, str(specifier))
                for version in islice(nearest, _MAX_RELEASES_IN_A_RANGE):
                    exact_edit = self._make_edit(f"{pin.name}=={version}")
                    if self._try_edits([*other_edits, exact_edit]) != "obstacle":
                        return
        self._try_edits(edits)

    def _try_other_releases(self, pin: Pin, move: moves.OtherRelease) -> None:
        """Try the pin's patch releases, and then the other series if no patch gave a better lock.

        A guess gets fewer tries. Of the older releases, only the nearest patch is tried. The newer
        series are skipped if the newest release still has the problem.
        """
        index_client = self._index_client
        patches = releases.list_patches(index_client, pin, newer=move.newer)
        if move.is_guess and not move.newer:
            self._bisect(pin, patches[:1])
            return
        best_before = self._best
        self._bisect(pin, patches)
        if self._best is not best_before:
            return
        if move.is_guess:
            newest = releases.find_newest(index_client, pin)
            if not newest or self._try_release(pin, newest) == "unfixed":
                return
        self._bisect(pin, releases.list_other_series(index_client, pin, newer=move.newer))

    def _bisect(self, pin: Pin, versions: Sequence[Version]) -> None:
        """Search by bisection for the nearest of the versions that fixes the problem.

        `versions` starts with the one that is nearest to the pin. `_try_edits` keeps the result.
        """
        if not versions or self._obstacle_count >= _MAX_OBSTACLES_PER_MOVE:
            return
        middle = (len(versions) - 1) // 2
        nearer = versions[:middle]
        farther = versions[middle + 1 :]
        result = self._try_release(pin, versions[middle])
        if result == "unfixed":
            self._bisect(pin, farther)
            return
        best_before = self._best
        self._bisect(pin, nearer)
        # These two results do not tell in which direction the answer lies.
        if result in ("obstacle", "new problem") and self._best is best_before:
            self._bisect(pin, farther)

    def _try_release(self, pin: Pin, version: Version) -> _TryResult:
        return self._try_edits([self._make_edit(f"{pin.name}=={version}")])

    def _try_edits(self, edits: Sequence[Edit]) -> _TryResult:
        """Lock and check the edits, keep the lock if it fixes the problem, and say how it went."""
        trials = self._trials
        candidates = trials.extend(self._base, edits, self._problem)
        if not candidates:
            self._obstacle_count += 1
            return "obstacle"
        if self._best:
            limit = self._cost(self._best)
            candidates = [lock for lock in candidates if trials.cost(lock.relocked) <= limit]
        if not candidates:
            return "too costly"
        candidates = trials.check(candidates)
        if holds := list(self._edits_against_downgrades(candidates[0], edits)):
            # The tool has made an unsafe downgrade, so hold those projects at their releases. Try
            # that alone, which may fix the problem too, and then together with the edits.
            self._try_edits(holds)
            return self._try_edits([*edits, *holds])
        fixed = [lock for lock in candidates if self._problem.key not in lock.checked.problem_keys]
        if not fixed:
            return "unfixed"
        old_keys = self._base.checked.problem_keys
        without_new_problems = [lock for lock in fixed if lock.checked.problem_keys <= old_keys]
        if not without_new_problems:
            self._with_new_problems.append(min(fixed, key=self._cost))
            return "new problem"
        self._update_best(without_new_problems)
        return "fixed"

    def _update_best(self, candidates: list[CandidateLock]) -> None:
        """Keep the cheapest of the candidates and the best lock so far.

        In a tie the earlier lock wins, unless both edit the same projects. Then the later one wins,
        since bisection has found it nearer to the locked release.
        """
        if self._best is None:
            in_order = candidates
        elif _edited_projects(self._best.edits) == _edited_projects(candidates[0].edits):
            in_order = [*candidates, self._best]
        else:
            in_order = [self._best, *candidates]
        self._best = min(in_order, key=self._cost)

    def _edits_against_downgrades(
        self, candidate: CandidateLock, edits: Sequence[Edit]
    ) -> Iterator[Edit]:
        """Yield an edit that undoes each downgrade to a release with no limit on its framework.

        Suppose that a project requires `torch>=2.6`. To fit an older torch, the lock's tool may go
        back to a release that requires just `torch`. That release may well need 2.6 too.
        """
        install = self._problem.install
        before = self._base.checked
        after = candidate.checked
        limited_before = before.projects_that_limit_a_framework(install)
        limited_after = after.projects_that_limit_a_framework(install)
        for project in sorted(limited_before - limited_after - _edited_projects(edits)):
            old = before.versions[install].get(project)
            new = after.versions[install].get(project)
            if old and new and Version(new) < Version(old):
                yield self._make_edit(f"{project}=={old}")


def _edited_projects(edits: Iterable[Edit]) -> set[str]:
    return {edit.project for edit in edits}
