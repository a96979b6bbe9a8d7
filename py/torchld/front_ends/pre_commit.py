"""The hook for pre-commit, which passes all changed files at once. Each lock gets its own check."""

from __future__ import annotations

import subprocess
import sys

from torchld.sources.locks import is_lock


def main(arguments: list[str]) -> int:
    options = [argument for argument in arguments if not is_lock(argument)]
    status = 0
    for lock in filter(is_lock, arguments):
        print(f"{lock}:", flush=True)
        command = [sys.executable, "-I", "-m", "torchld", "check", *options, "--", lock]
        status = max(status, abs(subprocess.call(command)))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
