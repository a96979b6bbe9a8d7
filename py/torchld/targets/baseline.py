"""The declared host: its machine, and the newest glibc and libstdc++ symbols that it supplies."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torchld import platforms
from torchld.binaries.file import Machine
from torchld.checker import knowledge
from torchld.inputs.distributions import Distribution


@dataclass(frozen=True)
class Baseline:
    machine: Machine | None
    glibc: tuple[int, ...] | None
    is_declared: bool  # By the user. Otherwise it is inferred from the wheels.

    def __str__(self) -> str:
        if self.machine and self.machine.is_windows:
            return platforms.machine_name(self.machine)
        system = "manylinux_{}_{}".format(*self.glibc) if self.glibc else "linux"
        return f"{system}_{platforms.machine_name(self.machine)}" if self.machine else system

    def limit(self, family: str) -> tuple[int, ...] | None:
        """The newest version of GLIBC, GLIBCXX or CXXABI symbols, if there is a limit."""
        if self.glibc is None:
            return None
        if family == "GLIBC":
            # aarch64 came with glibc 2.17, where some of its symbols already bear the next number.
            is_first_arm = self.glibc == (2, 17) and self.machine == platforms.MACHINES["aarch64"]
            return (2, 18) if is_first_arm else self.glibc
        return knowledge.libstdcxx_limits(self.glibc).get(family)


def declared(tag: str) -> Baseline:
    return Baseline(*platforms.require(tag), is_declared=True)


def inferred(distributions: Iterable[Distribution], machine: Machine | None) -> Baseline:
    """The wheels' highest manylinux tag: a host below it could not install them all."""
    promises = filter(None, map(promised_glibc, distributions))
    return Baseline(machine, max(promises, default=None), is_declared=False)


def is_for_windows(distribution: Distribution) -> bool | None:
    """None if its tags name neither system, or both."""
    tags = filter(None, (platforms.parse(tag[2]) for tag in distribution.tags))
    systems = {tag.machine.is_windows for tag in tags}
    return systems.pop() if len(systems) == 1 else None


def promised_glibc(distribution: Distribution) -> tuple[int, ...] | None:
    tags = filter(None, (platforms.parse(tag[2]) for tag in distribution.tags))
    return max((tag.glibc for tag in tags if tag.glibc), default=None)
