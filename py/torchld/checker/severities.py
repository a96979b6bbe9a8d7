"""How bad a fault is. That depends on its cause, and on the role of the file that it strikes."""

from __future__ import annotations

from enum import IntEnum
from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class Role(IntEnum):
    """What the user loses if a file does not load, from the most to the least."""

    REQUIRED = 0  # What its distribution was locked for, perhaps with no error.
    IMPORTED = 1  # The import of a distribution.
    USED = 2  # Some use of a distribution.
    UNKNOWN = 3  # Nothing is seen to load it.
    OPTIONAL = 4  # Its package can do without it.


class Scale(NamedTuple):
    """The severity of one kind of cause, for each role."""

    required: Severity
    imported: Severity
    used: Severity
    unknown: Severity
    optional: Severity


IN_THE_LOCK = Scale("error", "error", "warning", "note", "note")
ON_SOME_HOSTS = Scale("error", "warning", "warning", "note", "note")
ON_THE_TARGET = Scale("error", "error", "error", "note", "note")  # The user has declared it.
DAMAGE = Scale("error", "error", "warning", "warning", "warning")


def worst(*severities: Severity) -> Severity:
    return min(severities, key=SEVERITIES.index)


def mildest(*severities: Severity) -> Severity:
    return max(severities, key=SEVERITIES.index)
