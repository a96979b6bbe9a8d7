"""Starts the `torchld` command."""

import os
import sys


def main() -> int:
    # PYTHONPATH is meant for the user's program. A `json.py` there must not stand in for ours.
    standard_library = os.path.dirname(os.__file__)
    sys.path.sort(key=lambda entry: entry != standard_library)
    from torchld import cli

    return cli.main()
