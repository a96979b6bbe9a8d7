"""The file in a wheel's dist-info that says what a program's layers leave out on purpose."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

FILE = "EXCLUDED"


class Exclusions(NamedTuple):
    files: Sequence[str] = ()  # The wheel's own libraries and modules, from its import root.
    # The wheels that the program lacks altogether, and what they had.
    wheels: Sequence[str] = ()
    libraries: Sequence[str] = ()
    packages: Sequence[str] = ()
    # Those that are the user's code. `direct_url.json` says so too, but a check of layers does not
    # unpack that file, whose URL may hold a secret.
    own_projects: Sequence[str] = ()

    def text(self) -> str:
        return json.dumps({key: sorted(names) for key, names in self._asdict().items()}, indent=1)


def parse(text: str) -> Exclusions:
    """Nothing is excused by a file that cannot be read."""
    try:
        lists = json.loads(text)
        return Exclusions(*(list(map(str, lists.get(key, ()))) for key in Exclusions._fields))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return Exclusions()
