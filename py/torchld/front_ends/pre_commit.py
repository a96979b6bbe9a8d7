"""The hook for pre-commit, which checks each changed lock on its own.

pre-commit passes the hook's options and all the changed files in one call.
"""

from __future__ import annotations

import subprocess
import sys

from torchld import errors
from torchld.sources.locks import is_lock


def main(arguments: list[str]) -> int:
    """Run `torchld check` once for each lock among the arguments. Return the worst status."""
    options = [argument for argument in arguments if not is_lock(argument)]
    statuses = []
    for lock in filter(is_lock, arguments):
        print(f"{lock}:", flush=True)
        command = [sys.executable, "-I", "-m", "torchld", "check", *options, "--", lock]
        statuses.append(subprocess.call(command))
    return abs(errors.worst_status(statuses))  # A check that a signal ends has a negative status.


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
