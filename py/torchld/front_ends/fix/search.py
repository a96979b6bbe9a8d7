"""Looks for the nearest lock that passes the check. It mends one problem at a time.

Each step adds requirements and takes none back, so the search cannot run in a circle.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from packaging.version import Version

from torchld.front_ends.fix import attempts, moves
from torchld.front_ends.fix.attempts import Attempt, Problem
from torchld.front_ends.request import Request
from torchld.sources.locks.fetching import tell
from torchld.sources.locks.pins import Pin
from torchld.sources.locks.resolver import Resolver

_OF_CUDA = ("nvidia-", "cuda-")


class Change(NamedTuple):
    project: str
    old: str | None  # None if it was not locked.
    new: str | None

    def __str__(self) -> str:
        if self.old is None or self.new is None:
            return (
                f"{'remove' if self.new is None else 'add'} {self.project} {self.new or self.old}"
            )
        return f"{self.project} {self.old} -> {self.new}"


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    every = (Change(name, before.get(name), after.get(name)) for name in sorted({*before, *after}))
    return [each for each in every if each.old != each.new]


class State(NamedTuple):
    attempt: Attempt
    requirements: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    reasons: Mapping[str, Problem] = {}  # For each changed project, what the change has mended.


class Outcome(NamedTuple):
    start: Attempt
    mended: State | None
    tries: int
    stuck: Sequence[Problem] = ()
    is_out_of_tries: bool = False


class _OutOfTries(Exception):
    pass


def mend(request: Request, start: Attempt, most_tries: int) -> Outcome:
    if start.problems and not any(moves.of(each.fault) for each in start.problems):
        return Outcome(start, None, 0, start.problems)
    search, state = _Search(request, start, most_tries), State(start)
    try:
        while problems := state.attempt.problems:
            # Another release for one problem may mend one that has no move of its own.
            problem = max(problems, key=lambda each: bool(moves.of(each.fault)))
            if (better := search.step(state, problem)) is None:
                return Outcome(start, None, search.tries, [problem])
            state = better
    except _OutOfTries:
        return Outcome(start, None, search.tries, state.attempt.problems, is_out_of_tries=True)
    return Outcome(start, state, search.tries)


def _floors(wish: State, found: State) -> tuple[str, ...]:
    """What keeps the resolver from going back to releases that fit only by naming no bound.

    If a project has come to ask for a newer torch, its older releases may well need one too.
    """
    silent = wish.attempt.bounding - found.attempt.bounding
    silent -= set(map(moves.project_of, wish.requirements))
    return tuple(
        f"{project}>={Version(old).public}"
        for project, old, new in changes(wish.attempt.versions, found.attempt.versions)
        if project in silent and old and new and Version(new) < Version(old)
    )


class _Search:
    def __init__(self, request: Request, start: Attempt, most_tries: int) -> None:
        assert request.lock
        self._request, self._start, self._most_tries = request, start, most_tries
        self._resolver = Resolver(request.lock, start.lock, start.wanted)
        self._tried = {frozenset(start.versions.items()): start}
        # The resolver cannot choose another release of these, so they are carried over.
        self._fixed = [pin for pin in start.lock.pins if pin.is_direct or pin.needs_build]

    @property
    def tries(self) -> int:
        return len(self._tried) - 1

    def step(self, state: State, problem: Problem) -> State | None:
        """Without the problem, and if it can be without a new one."""
        second_best = None
        for move in moves.of(problem.fault):
            for found in self._after(state, problem, move):
                if found.attempt.keys <= state.attempt.keys:
                    return found
                second_best = second_best or found
        return second_best

    def _after(self, state: State, problem: Problem, move: moves.Move) -> Iterator[State]:
        """The states without the problem to which a move leads."""
        if any(pin.name in moves.projects(move) for pin in self._fixed):
            return
        if isinstance(move, moves.OtherRelease):
            project, version = move.project, state.attempt.versions.get(move.project)
            others = self._resolver.releases(project, version, newer=move.newer) if version else []
            yield from self._bisect(state, problem, [f"{project}=={each}" for each in others])
            return
        if isinstance(move, moves.Require):
            wish = state._replace(requirements=state.requirements + move.requirements)
        elif move.project not in self._kept():
            wish = state._replace(removed=(*state.removed, move.project))
        else:
            return
        found = self._try(wish, problem)
        if found and (floors := _floors(wish, found)):
            yield from self._after(state, problem, moves.Require(floors))
            yield from self._after(wish, problem, moves.Require(floors))
        elif found and problem.key not in found.attempt.keys:
            yield found

    def _bisect(
        self, state: State, problem: Problem, pins: Sequence[str], best: State | None = None
    ) -> Iterator[State]:
        """The pins are the nearest first, and `best` is what a farther one has given."""
        if not pins or (best and self.tries >= self._most_tries):
            yield from [best] if best else []
            return
        middle = (len(pins) - 1) // 2
        nearer, farther = pins[:middle], pins[middle + 1 :]
        after = self._try(state._replace(requirements=(*state.requirements, pins[middle])), problem)
        if after is None:
            yield from self._bisect(state, problem, [*nearer, *farther], best)
        elif problem.key in after.attempt.keys:
            yield from self._bisect(state, problem, farther, best)
        elif after.attempt.keys <= state.attempt.keys:
            yield from self._bisect(state, problem, nearer, after)
        else:  # It has a new problem, which tells nothing of the direction.
            yield after
            yield from self._bisect(state, problem, nearer)
            yield from self._bisect(state, problem, farther, best)

    def _try(self, wish: State, problem: Problem) -> State | None:
        if (pins := self._resolve(wish)) is None:
            return None
        versions = {pin.name: pin.version for pin in pins if pin.name}
        if (key := frozenset(versions.items())) not in self._tried:
            if self.tries >= self._most_tries:
                raise _OutOfTries
            listed = list(map(str, changes(self._start.versions, versions)))
            more = f", and {len(listed) - 3} more" * (len(listed) > 3)
            count = f"{self.tries + 1} of at most {self._most_tries}"
            tell(f"Try {count}: {', '.join(listed[:3])}{more}.")
            self._tried[key] = attempts.attempt(self._request, pins)
        moved = (each.project for each in changes(wish.attempt.versions, versions))
        reasons = {**dict.fromkeys(moved, problem), **wish.reasons}
        return wish._replace(attempt=self._tried[key], reasons=reasons)

    def _resolve(self, wish: State) -> list[Pin] | None:
        """If it can, with each framework where it is."""
        now, fixed = wish.attempt.lock.pins, {pin.name for pin in self._fixed}
        policy = self._request.settings.policy()
        absent = (x for x in wish.attempt.required if x not in wish.attempt.versions)
        left_out = {*fixed, *wish.removed, *filter(policy.host_libraries.__contains__, absent)} - {
            ""
        }
        wanted = [*wish.requirements, *sorted(self._kept() - left_out)]
        movable = {*map(moves.project_of, wish.requirements), *fixed}
        held = [str(pin) for pin in now if pin.name in moves.frameworks() - movable]
        pins = self._resolver.resolve([*held, *wanted], now, left_out)
        if pins is None and held:
            pins = self._resolver.resolve(wanted, now, left_out)
        if pins is None:
            return None
        # An unchanged pin keeps its hashes, and so its place in the store.
        own = {(x.name, Version(x.version)): x for x in self._start.lock.pins if x.version}
        return [*(own.get((x.name, Version(x.version)), x) for x in pins), *self._fixed]

    def _kept(self) -> set[str]:
        """What the user may have asked for. The rest stays as long as one of these requires it."""
        required, asked = self._start.required, self._start.lock.asked
        names = set(self._start.versions)
        if asked is not None:
            return {name for name in names if name in asked or name not in required}
        return {name for name in names if not (name.startswith(_OF_CUDA) and required.get(name))}
