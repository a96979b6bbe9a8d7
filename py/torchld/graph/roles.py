"""What the user loses if a file does not load."""

from __future__ import annotations

from enum import IntEnum


class Role(IntEnum):
    """From the most to the least."""

    REQUIRED = 0  # What its distribution was locked for, perhaps with no error.
    IMPORTED = 1  # The import of a distribution.
    USED = 2  # Some use of a distribution.
    UNKNOWN = 3  # Nothing is seen to load it.
    OPTIONAL = 4  # Its package goes on without it.
