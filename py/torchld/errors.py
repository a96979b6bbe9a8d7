"""The one error that every front end turns into a single line and exit status 2."""

from __future__ import annotations

import sys
from collections.abc import Callable


class InputError(ValueError):
    """A path, option or setting cannot be used. The message names it and says why."""


def exit_status(main: Callable[[], int]) -> int:
    try:
        return main()
    except InputError as error:
        print(f"torchld: {error}", file=sys.stderr)
        return 2
