"""Closed streams and a full disk."""

import pytest

from harness.commands import TORCHLD, output, run


@pytest.mark.parametrize("script", ['exec "$@" >&-', 'exec "$@" 2>&-', 'ulimit -f 0; exec "$@"'])
def test_verdict_needs_no_stream_and_no_disk(wheels, script):
    wheels.split()
    done = run("sh", "-c", script, "sh", TORCHLD, "check", *wheels.roots)
    assert "Traceback" not in output(done) + done.stderr
