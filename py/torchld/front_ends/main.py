"""Starts the `torchld` command."""

import os
import sys

from torchld import errors


def main() -> int:
    # PYTHONPATH is meant for the user's program. A `json.py` there must not stand in for ours, and
    # a thousand entries there must not slow down our own imports.
    home = os.path.dirname(os.__file__)
    standard = [e for e in sys.path if e == home or os.path.basename(e) in ("lib-dynload", "DLLs")]
    rest = [entry for entry in sys.path if entry not in standard]
    sys.path[:] = standard if home in standard else sys.path
    if sys.argv[1:3] == ["run", "--"] and sys.argv[3:]:  # The parser would add a third to its time.
        from torchld.front_ends import launch

        sys.path[:] = standard + rest
        return errors.exit_status(lambda: launch.run(sys.argv[3:]))
    from torchld.front_ends import cli

    sys.path[:] = standard + rest
    return cli.main()
