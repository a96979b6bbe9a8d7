"""`tests/gpu/run`, as far as it goes on this machine."""

import os

from harness import stacks, tools
from harness.commands import output, plain

RUN = tools.REPOSITORY / "tests/gpu/run"


def test_rehearsal_splits_an_installed_torch():
    roots = [*stacks.newest().values(), stacks.root("packaging==26.3")]
    text = output(plain(roots, RUN, "--rehearse"))
    assert text.count("libcusolver.so.12: nvidia-cusolver") == 2 and "REHEARSED" in text
    assert (
        "sm_90a on H100, driver 580: runs" in text and "sm_80 on H100, driver 580: does not" in text
    )


def test_proof_passes_or_says_why_it_skips():
    roots = [*stacks.newest().values(), stacks.root("packaging==26.3")]
    last = output(plain(roots, RUN)).splitlines()[-1]
    assert last.startswith("PASSED" if os.path.exists("/dev/nvidiactl") else "SKIPPED: th")
