"""The check's helpers, for tests of what it can tell without importing anything."""

from functools import partial

from harness import commands

check = partial(commands.check, "--no-live")
errors = partial(commands.errors, "--no-live")
faults = partial(commands.faults, "--no-live")
only_error = partial(commands.only_error, "--no-live")
only_fault = partial(commands.only_fault, "--no-live")
run_check = partial(commands.torchld, "check", "--no-live")
