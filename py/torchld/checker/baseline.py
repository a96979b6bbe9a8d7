"""The declared host: its machine, and the newest glibc and libstdc++ symbols that it supplies."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from torchld.checker import knowledge
from torchld.checker.distributions import Distribution
from torchld.errors import InputError
from torchld.runtime.elf import Machine

_MACHINES = {
    "x86_64": Machine(64, "<", 62),
    "aarch64": Machine(64, "<", 183),
    "i686": Machine(32, "<", 3),
    "armv7l": Machine(32, "<", 40),
    "ppc64le": Machine(64, "<", 21),
    "riscv64": Machine(64, "<", 243),
    "s390x": Machine(64, ">", 22),
}
_LEGACY = {"manylinux1": (2, 5), "manylinux2010": (2, 12), "manylinux2014": (2, 17)}
_TAG = re.compile(r"(manylinux_(\d{1,3})_(\d{1,3})|manylinux(?:1|2010|2014)|linux)_(\w+)")


@dataclass(frozen=True)
class Baseline:
    machine: Machine | None
    glibc: tuple[int, ...] | None
    is_declared: bool  # By the user. Otherwise it is inferred from the wheels.

    def __str__(self) -> str:
        system = "manylinux_{}_{}".format(*self.glibc) if self.glibc else "linux"
        return f"{system}_{machine_name(self.machine)}" if self.machine else system

    def limit(self, family: str) -> tuple[int, ...] | None:
        """The newest version of GLIBC, GLIBCXX or CXXABI symbols, if there is a limit."""
        if self.glibc is None:
            return None
        if family == "GLIBC":
            # aarch64 came with glibc 2.17, where some of its symbols already bear the next number.
            is_first_arm = self.glibc == (2, 17) and self.machine == _MACHINES["aarch64"]
            return (2, 18) if is_first_arm else self.glibc
        return knowledge.libstdcxx_limits(self.glibc).get(family)


def declared(tag: str) -> Baseline:
    match = _TAG.fullmatch(tag.strip().lower())
    if not match or match[4] not in _MACHINES:
        raise InputError(f"platform {tag!r}: expected a Linux tag such as manylinux_2_28_x86_64")
    return Baseline(_MACHINES[match[4]], glibc_of(match[0]), is_declared=True)


def inferred(distributions: Iterable[Distribution], machine: Machine | None) -> Baseline:
    """The wheels' highest manylinux tag: a host below it could not install them all."""
    promises = filter(None, map(promised_glibc, distributions))
    return Baseline(machine, max(promises, default=None), is_declared=False)


def promised_glibc(distribution: Distribution) -> tuple[int, ...] | None:
    return max(filter(None, (glibc_of(tag[2]) for tag in distribution.tags)), default=None)


def glibc_of(platform: str) -> tuple[int, ...] | None:
    match = _TAG.fullmatch(platform)
    if not match:
        return None
    return (int(match[2]), int(match[3])) if match[2] else _LEGACY.get(match[1])


def machine_name(machine: Machine) -> str:
    names = (name for name, known in _MACHINES.items() if known == machine)
    return next(names, f"{machine.bits}-bit ELF machine {machine.number}")
