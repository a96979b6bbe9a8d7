"""Runs uv, Poetry or pex, and kills that tool if torchld fails or is interrupted meanwhile."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from textwrap import shorten

from torchld.errors import InputError
from torchld.sources.locks import secrets

# How uv, Poetry and pex say that no releases meet all the requirements.
_CONFLICT = re.compile(
    r"No solution found|version solving failed|Could not find a matching version"
    r"|ResolutionImpossible|No matching distribution|could not be satisfied"
)
# How a tool quotes a line of a file in an error, as in `12 | url = ...`. It may hold a secret.
_QUOTED_SOURCE = re.compile(r"\s*\d*\s*\|")
_SHORT_REASON_LENGTH = 600


class ToolError(InputError):
    """uv, Poetry or pex has failed.

    `reason` is the tool's own explanation, on one line and without secrets. `is_conflict` is true
    if the tool worked, but found no releases that meet the requirements.
    """

    def __init__(self, tool: str, reason: str) -> None:
        super().__init__(f"{tool} failed: {reason}")
        self.reason = reason
        self.is_conflict = _CONFLICT.search(reason) is not None

    @property
    def short_reason(self) -> str:
        """The reason, cut to the length of a paragraph. A resolver's explanation can fill pages."""
        return shorten(self.reason, _SHORT_REASON_LENGTH)


class _PoolProcesses:
    """The processes that the threads of one pool have started."""

    def __init__(self) -> None:
        self.started: list[subprocess.Popen[str]] = []
        self.is_stopped = False


# In a thread of `thread_pool`, the attribute `pool_processes` is that pool's `_PoolProcesses`.
_thread_state = threading.local()


@contextlib.contextmanager
def thread_pool(thread_count: int | None) -> Iterator[ThreadPoolExecutor]:
    """Provide threads in which to call `run`.

    Leaving the block, as on an error or an interrupt, kills every process that they still run.
    """
    pool_processes = _PoolProcesses()

    def initialise_thread() -> None:
        _thread_state.pool_processes = pool_processes

    with ThreadPoolExecutor(thread_count, initializer=initialise_thread) as executor:
        try:
            yield executor
        finally:
            pool_processes.is_stopped = True
            executor.shutdown(wait=False, cancel_futures=True)
            for process in list(pool_processes.started):
                _kill(process)


def run(
    command: Sequence[str],
    folder: str,
    variables: Mapping[str, str],
    on_line: Callable[[str], None] | None = None,
    timeout_seconds: float | None = None,
) -> str:
    """Run a command in a folder and return its standard output. Raise `ToolError` if it fails.

    `variables` is the command's whole environment. `on_line` is called with each line of its
    standard error, as that line arrives.
    """
    tool = os.path.basename(command[0])
    error_lines = []
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,  # So that its own children can be killed with it.
            )
        except OSError as error:
            raise ToolError(tool, f"it cannot be started ({error.strerror})") from error
        timed_out = threading.Event()

        def on_timeout() -> None:
            timed_out.set()  # Before the kill, since the waiting thread goes on right after it.
            _kill(process)

        timer = threading.Timer(timeout_seconds or 0, on_timeout)
        with process:
            try:
                pool_processes = getattr(_thread_state, "pool_processes", _PoolProcesses())
                pool_processes.started.append(process)
                if pool_processes.is_stopped:
                    _kill(process)
                if timeout_seconds:
                    timer.start()
                for line in process.stderr or ():
                    error_lines.append(line)
                    if on_line:
                        on_line(line)
                process.wait()
            finally:
                timer.cancel()
                _kill(process)
        output.seek(0)
        if not process.returncode:
            return output.read()
        if timed_out.is_set():
            raise ToolError(tool, f"it took over {timeout_seconds} seconds")
        raise ToolError(tool, _extract_reason("".join(error_lines) or output.read()))


def _kill(process: subprocess.Popen[str]) -> None:
    """Kill a process that is still running, with its children where the system allows that."""
    if process.returncode is not None:
        return
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def _extract_reason(output: str) -> str:
    """Reduce a tool's output to one line of printable ASCII that starts at its error message."""
    error_mark = re.search(r"(?m)^\s*(error:|\N{MULTIPLICATION SIGN})", output)
    if error_mark:
        output = output[error_mark.end() :]
    lines = (secrets.redact(line) for line in output.splitlines() if not _QUOTED_SOURCE.match(line))
    printable = re.sub(r"[^ -~]", " ", " ".join(lines))
    return " ".join(printable.split()) or "it gave no cause"
