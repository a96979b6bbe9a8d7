"""What the checks of Bazel and Pants have in common, since both run as a test with a time limit."""

from __future__ import annotations

from torchld.checking.request import IMPORT_SECONDS
from torchld.report import wording
from torchld.rules import fixes

# It leaves time to read the wheels, and to report an import that hangs before the test is killed.
_SHARE_OF_ONE_IMPORT = 0.4

WORDING: wording.FixWording = {
    fixes.Advice: lambda fix: fix.text.replace("`--timeout`", "the test's `timeout`"),
}


def import_seconds(test_seconds: float | None) -> float:
    """Return how long one import may take, in a test that may take `test_seconds`."""
    return test_seconds * _SHARE_OF_ONE_IMPORT if test_seconds else IMPORT_SECONDS
