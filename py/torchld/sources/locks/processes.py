"""Runs uv, Poetry or pex, and makes sure that the process ends when torchld does."""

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

from torchld.errors import InputError
from torchld.sources.locks import secrets

# How uv, Poetry and pex say that no releases meet all the requirements.
_CONFLICT = re.compile(
    r"No solution found|version solving failed|Could not find a matching version"
    r"|ResolutionImpossible|No matching distribution|could not be satisfied"
)
_QUOTED_SOURCE = re.compile(r"\s*\d*\s*\|")  # A line of a file, which may hold a secret.


class Failed(InputError):
    """A tool has failed. `cause` is its own explanation, on one line and without secrets."""

    def __init__(self, tool: str, cause: str) -> None:
        super().__init__(f"{tool} failed: {cause}")
        self.cause = cause
        self.is_conflict = _CONFLICT.search(cause) is not None


class _Group:
    """The processes that the threads of one pool have started."""

    def __init__(self) -> None:
        self.running: list[subprocess.Popen[str]] = []
        self.is_stopped = False


_thread = threading.local()


@contextlib.contextmanager
def pool(threads: int | None) -> Iterator[ThreadPoolExecutor]:
    """Give threads in which to call `run`. An error or an interrupt stops all their processes."""
    group = _Group()
    with ThreadPoolExecutor(
        threads, initializer=setattr, initargs=(_thread, "group", group)
    ) as own:
        try:
            yield own
        finally:
            group.is_stopped = True
            own.shutdown(wait=False, cancel_futures=True)
            for process in list(group.running):
                _kill(process)


def run(
    command: Sequence[str],
    folder: str,
    variables: Mapping[str, str],
    on_line: Callable[[str], None] | None = None,
    seconds: float | None = None,
) -> str:
    """Return the command's standard output. `on_line` gets each line of its standard error."""
    tool, errors = os.path.basename(command[0]), []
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
                start_new_session=True,  # So that its own children can be stopped with it.
            )
        except OSError as error:
            raise Failed(tool, f"it cannot be started ({error.strerror})") from error
        timer = threading.Timer(seconds or 0, _kill, [process])
        with process:
            try:
                group = getattr(_thread, "group", _Group())
                group.running.append(process)
                if group.is_stopped:
                    _kill(process)
                if seconds:
                    timer.start()
                for line in process.stderr or ():
                    errors.append(line)
                    if on_line:
                        on_line(line)
                process.wait()
            finally:
                is_late = timer.finished.is_set()
                timer.cancel()
                _kill(process)
        output.seek(0)
        if not process.returncode:
            return output.read()
        cause = _cause("".join(errors) or output.read())
        raise Failed(tool, f"it took over {seconds} seconds" if is_late else cause)


def _kill(process: subprocess.Popen[str]) -> None:
    if process.returncode is not None:
        return
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def _cause(errors: str) -> str:
    """Reduce a tool's output to one line that starts at its error."""
    start = re.search(r"(?m)^\s*(error:|\N{MULTIPLICATION SIGN})", errors)
    lines = errors[start.end() if start else 0 :].splitlines()
    kept = (secrets.hidden(line) for line in lines if not _QUOTED_SOURCE.match(line))
    return " ".join(re.sub(r"[^ -~]", " ", " ".join(kept)).split()) or "it gave no cause"
