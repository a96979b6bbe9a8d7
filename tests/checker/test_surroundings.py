"""Signals, closed streams and a full disk."""

import signal
import subprocess
import time

import pytest

from harness.commands import TORCHLD, environment, output, run
from harness.wheel import pack


@pytest.mark.parametrize("script", ['exec "$@" >&-', 'exec "$@" 2>&-', 'ulimit -f 0; exec "$@"'])
def test_verdict_needs_no_stream_and_no_disk(wheels, script):
    wheels.split()
    done = run("sh", "-c", script, "sh", TORCHLD, "check", *wheels.roots)
    assert "Traceback" not in output(done) + done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_signal_leaves_no_scratch_folder(wheels, tmp_path, number):
    app, marker, scratch = wheels.add("app"), tmp_path / "loading", tmp_path / "scratch"
    slow = f'__attribute__((constructor)) void slow(void) {{ creat("{marker}", 0600); sleep(60); }}'
    app.library("app/libslow.so", source=f"#include <fcntl.h>\n#include <unistd.h>\n{slow}")
    scratch.mkdir()
    with subprocess.Popen(
        [TORCHLD, "check", "--live", pack(app.root, tmp_path / "dist")],
        env=environment({"TMPDIR": scratch}),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        while not marker.exists() and process.poll() is None:
            time.sleep(0.02)
        assert any(scratch.iterdir())
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode not in (0, 1) and not any(scratch.iterdir())
