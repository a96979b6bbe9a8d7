"""The program that the rules' build actions run."""

import sys

from torchld.bazel import actions

sys.exit(actions.main(*sys.argv[1:]))
