"""Decides the exit status of every front end, and defines the error for bad input."""

from __future__ import annotations

import sys

from torchld.runtime.launcher.environment import UnrepresentableValue
from torchld.runtime.launcher.log import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable


class InputError(ValueError):
    """A path, option or setting cannot be used. The message names it and says why.

    Every front end shows it as one line, and exits with status 2.
    """


def worst_status(statuses: Iterable[int]) -> int:
    """Return the exit status for several checks, which is 0 if there are none.

    A failure (1) is worse than a check that is undecided or cannot run (2), since it is certain.
    Any other status comes from a check that was interrupted or killed, and is the worst.
    """
    rank = {0: 0, 2: 1, 1: 2}
    return max(statuses, key=lambda status: rank.get(status, len(rank)), default=0)


def run_main(main: Callable[[], int]) -> int:
    """Call a front end's main function, and return the exit status for the process.

    Bad input is reported in one line, and neither bad input nor Ctrl-C shows a traceback.
    """
    try:
        return main()
    except (InputError, UnrepresentableValue, Refused) as error:
        return report_error(" ".join(str(error).removeprefix("torchld: ").splitlines()))
    except KeyboardInterrupt:
        return 130


def report_error(message: str) -> int:
    """Print an error message on stderr, and return the exit status for bad input."""
    if sys.stderr:  # If stderr is closed, `print` would write to stdout, where the report goes.
        print(f"torchld: {message}", file=sys.stderr)
    return 2
