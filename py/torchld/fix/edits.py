"""Defines the edits that the search asks for, and the interface of the relockers that make them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchld.sources.locks.pins import PinSet


class Edit(NamedTuple):
    """A requirement that some installs of the lock must meet, or a project that they must lose."""

    text: str  # The requirement, such as "numpy==1.26.4".
    installs: tuple[int, ...]  # The installs that have the problem.
    is_addition: bool = False  # Those installs did not have the project.
    is_removal: bool = False
    method: str = ""  # How the relocker makes the change. It is one of `Relocker.methods`.

    @property
    def requirement(self) -> Requirement:
        return Requirement(self.text)

    @property
    def project(self) -> str:
        return canonicalize_name(self.requirement.name)

    @property
    def version(self) -> Version | None:
        """The one release that the edit asks for, or None if it gives a range."""
        return exact_version(self.requirement)


class Relocked(NamedTuple):
    """The lock that a relocker has made, and the steps with which the user can make it too."""

    locks: Sequence[PinSet]  # The pins of each install.
    steps: Sequence[str]  # A heading, and then the commands or pins for the user.
    replaced_requirements: int = 0  # How many of the user's own requirements the edits replace.


class Obstacle(Exception):
    """The edits cannot be locked. The message is a sentence that says why."""


class CannotRun(Exception):
    """The lock's tool cannot be run, whatever the edits. The message is a clause that says why."""


class Relocker(Protocol):
    """Makes a new lock from the user's lock and a list of edits."""

    def methods(self, edit: Edit) -> Sequence[str]:
        """Return the ways in which this relocker can make an edit, the most usual one first.

        A relocker that has only one way returns `[""]`.
        """

    def relock(self, edits: Sequence[Edit]) -> Relocked:
        """Return the user's lock with the edits applied, or raise `Obstacle`.

        The user's files are not changed.
        """


def exact_version(requirement: Requirement) -> Version | None:
    """Return the one release that a requirement asks for, or None if it gives a range."""
    for specifier in requirement.specifier:
        if specifier.operator == "==" and "*" not in specifier.version:
            return Version(specifier.version)
    return None


def is_nvidia_project(project: str) -> bool:
    """Tell whether a project is one of NVIDIA's CUDA wheels, such as nvidia-cudnn-cu12."""
    return project.startswith(("nvidia-", "cuda-"))
