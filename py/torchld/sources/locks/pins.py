"""One install of a lock, whichever tool has written it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Pin(NamedTuple):
    where: str  # The file, and perhaps the line.
    name: str  # Empty if only a build would tell.
    version: str = ""
    hashes: tuple[str, ...] = ()  # As in "sha256:...". The wheel must have one of them.
    source: str = ""  # The URL or path of its file, if the lock gives one.
    checksums: tuple[str, ...] = ()  # Of that file. The wheel must have all of them.
    size: int = 0  # Of that file, if the lock says.
    index_url: str = ""  # The one that it is from, if the lock names it.
    is_direct: bool = False  # It was asked for by its URL or path, so no other release can be had.
    needs_build: bool = False
    obstacle: str = ""  # A clause that says why it cannot be installed on the target.

    def __str__(self) -> str:
        return f"{self.name}=={self.version}" if self.version else self.name or self.source


@dataclass
class Lock:
    pins: list[Pin] = field(default_factory=list)  # Only those that apply on the target.
    options: list[tuple[str, ...]] = field(default_factory=list)  # pip's, for where to look.
    asked: frozenset[str] | None = None  # The projects that the user has named, if the lock says.


class Selection(NamedTuple):
    """Chooses one install. The default groups are in each."""

    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ", ".join(
            (*(f"extra {x}" for x in self.extras), *(f"group {x}" for x in self.groups))
        )
