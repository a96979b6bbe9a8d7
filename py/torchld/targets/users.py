"""The user that an image runs as, and what that user may not use."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from torchld.formats import permissions
from torchld.formats.permissions import EXECUTE, Permission
from torchld.runtime import disk

_is_number = re.compile(r"[0-9]{1,10}").fullmatch


class Barrier(NamedTuple):
    path: str  # Of a file, or of a folder on the way to it.
    permission: Permission


class User:
    def __init__(self, name: str = "", roots: Sequence[str] = ()) -> None:
        """`name` is the image's USER. The `roots` are laid over each other, the uppermost first."""
        self.name, self._number, self._groups = name, 0, {0}
        self.unknown = ""  # A name of a user or group that the image does not have.
        if name:
            self._look_up(_table(roots, "passwd"), _table(roots, "group"))
        self.is_restricted = bool(self._number) and not self.unknown
        self._permissions = permissions.read(roots) if self.is_restricted else {}
        self.barrier, self._real = cache(self._barrier), cache(os.path.realpath)

    def _look_up(self, users: list[list[str]], groups: list[list[str]]) -> None:
        """As the OCI image specification says. A group that is given replaces all of the user's."""
        user, _, group = self.name.partition(":")
        user = user or "0"
        row = next((x for x in users if user in (x[0], x[2]) and _is_number(x[3])), None)
        if row:
            joined = (x[2] for x in groups if row[0] in x[3].split(","))
            self._number, self._groups = int(row[2]), set(map(int, (row[3], *joined)))
        elif _is_number(user):
            self._number = int(user)
        elif user != "root":
            self.unknown = user
        number = next((x[2] for x in groups if x[0] == group), group)
        if _is_number(number):
            self._groups = {int(number)}
        elif group and group != "root":
            self.unknown = group

    def first_usable(self, paths: Iterable[str], wanted: int) -> str | None:
        """A search passes over what is closed to the user. If all are, the first is to blame."""
        closed = None
        for path in paths:
            if not self.barrier(path, wanted):
                return path
            closed = closed or path
        return closed

    def _barrier(self, path: str, wanted: int) -> Barrier | None:
        """The first thing that keeps the user from reading or executing a path on this machine."""
        if not self.is_restricted or (folder := os.path.dirname(path)) == path:
            return None
        if above := self.barrier(folder, EXECUTE):
            return above
        real = os.path.join(self._real(folder), os.path.basename(path))
        if (real := self._real(real) if os.path.islink(real) else os.path.normpath(real)) != path:
            return self.barrier(real, wanted)
        if (found := self._permissions.get(path)) is None:
            return None
        shift = 6 if found.owner == self._number else 3 if found.group in self._groups else 0
        return None if found.mode >> shift & wanted == wanted else Barrier(path, found)


def _table(roots: Sequence[str], name: str) -> list[list[str]]:
    text = next(filter(None, (disk.text_or_nothing(f"{root}/etc", name) for root in roots)), "")
    rows = (line.strip().split(":") for line in text.splitlines())
    return [row for row in rows if len(row) > 3 and _is_number(row[2])]
