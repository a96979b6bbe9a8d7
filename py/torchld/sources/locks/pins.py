"""What a lock says, and what it is read for."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torchld.errors import InputError
from torchld.formats import platforms, text_files
from torchld.runtime.formats.file import Machine

_MAX_BYTES = 64 << 20
_NEWEST_GLIBC = 60


class Pin(NamedTuple):
    where: str  # The file, and perhaps the line.
    name: str  # Empty if only a build would tell.
    version: str = ""
    hashes: tuple[str, ...] = ()  # As in "sha256:...". The wheel must have one of them.
    source: str = ""  # A URL or a path, if the lock gives one.
    needs_build: bool = False

    def __str__(self) -> str:
        return f"{self.name}=={self.version}" if self.version else self.name or self.source


@dataclass
class Lock:
    pins: list[Pin] = field(default_factory=list)  # Only those that apply on the target.
    options: list[tuple[str, ...]] = field(default_factory=list)  # pip's, for where to look.


class Wanted(NamedTuple):
    """The interpreter that the wheels are chosen for."""

    machine: Machine
    glibc: tuple[int, ...]
    python: str  # As in "3.12" or "3.13t".

    def __str__(self) -> str:
        return f"Python {self.python} on {self.platform_tags[0]}"

    @property
    def abi(self) -> str:
        return self.python.replace(".", "")

    @property
    def platform_tags(self) -> list[str]:
        """The best first. A wheel for a newer glibc comes last: the check then says what fails."""
        name = platforms.machine_name(self.machine)
        if self.machine.is_windows:
            return [name]
        legacy = {version: alias for alias, version in platforms.LEGACY.items()}
        minors = [*range(self.glibc[1], 4, -1), *range(self.glibc[1] + 1, _NEWEST_GLIBC)]
        systems = (
            each for n in minors for each in (f"manylinux_2_{n}", legacy.get((2, n))) if each
        )
        return [f"{system}_{name}" for system in (*systems, "linux")]


def text_of(file: Path) -> str:
    try:
        return text_files.read(file, _MAX_BYTES)
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: {getattr(error, 'strerror', error)}") from error
