"""`torchld run` is invisible to the program, and plain about its own bad input."""

import signal
import subprocess

import pytest

from harness import tools
from harness.commands import launch_command, launched, output, plain, refusal, run, torchld
from harness.tools import bare_python
from harness.wheel import pack

SELF_PORTRAIT = """
import signal, sys
print(sys.argv, __name__, globals().get("__file__"), sys.path, sys.stdin.read(), sys.flags)
print(sorted(globals()), signal.getsignal(signal.SIGINT))
def fail():
    raise ValueError("mine")
sys.exit(7) if "exit" in sys.argv else fail()
"""


@pytest.mark.parametrize("start", [["main.py"], ["-m", "main"], ["-c", SELF_PORTRAIT]])
@pytest.mark.parametrize("arguments", [["exit", "--path", "a b", "--"], []])
def test_program_cannot_tell(stack, strategy, tmp_path, start, arguments):
    (tmp_path / "main.py").write_text(SELF_PORTRAIT)
    options = {"input": "typed", "cwd": tmp_path}
    expected = plain(stack.roots, *start, *arguments, **options)
    done = launched(stack.roots, *start, *arguments, strategy=strategy, **options)
    assert "typed" in expected.stdout
    assert (done.returncode, done.stdout) == (expected.returncode, expected.stdout)
    assert done.stderr == expected.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_reach_the_program(stack, number):
    command = launch_command(stack.roots, "-c", "import torch; print(flush=True); input()")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell starts background jobs with SIGINT ignored.
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, **pipes, **restore) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == -number


def test_native_command_does_not_inherit_pythons_ignored_signals():
    command = ["grep", "SigIgn", "/proc/self/status"]
    assert output(torchld("run", "--", *command)) == output(run(*command))


def test_bad_input_gets_one_line(stack, tmp_path):
    python = bare_python()
    assert "/no/such: no such file" in refusal(torchld("run", "--path=/no/such", "--", python))
    assert "/no/such: no such file" in refusal(torchld("env", "/no/such"))
    assert "no-such-python: no such program" in refusal(torchld("run", "--", "no-such-python"))
    assert "nothing to run" in refusal(torchld("run", "--"))
    assert "-I" in refusal(launched(stack.roots, "-I", "-c", "pass"))
    assert "must be installed" in refusal(launched([pack(stack["torch"], tmp_path)], "-V"))


def test_path_brings_in_roots_right_below_it_but_no_deeper(stack):
    output(launched([stack.folder / "wheels"], "-c", "import torch"))
    assert "No module named 'torch'" in launched([stack.folder], "-c", "import torch").stderr


def test_folder_that_library_path_cannot_hold(stack, tmp_path):
    roots = sorted((stack.folder.rename(tmp_path / "a;b") / "wheels").iterdir())
    assert "a;b" in refusal(launched(roots, "-c", "pass", strategy="env"))
    assert "a;b" in refusal(torchld("env", *roots))
    output(launched(roots, "-c", "import torch"))


def test_pip_install_gives_a_working_command(stack, tmp_path):
    tools.run(tools.python("3.9"), "-m", "venv", tmp_path / "venv")
    tools.run(tmp_path / "venv/bin/pip", "install", tools.REPOSITORY)
    command = tmp_path / "venv/bin/torchld"
    assert output(run(command, "--version")).startswith("torchld 0.")
    assert "check" in output(run(command, "--help"))
    assert ": 0 errors" in output(run(command, "check", *stack.roots))
    paths = [f"--path={root}" for root in stack.roots]
    load = f"import ctypes; ctypes.CDLL('{stack.file('libtorch_cuda.so')}'); import packaging"
    output(run(command, "run", *paths, "--", tmp_path / "venv/bin/python", "-c", load))
    # Another interpreter gets the launcher, but nothing else of the venv that torchld is in.
    done = run(command, "run", *paths, "--", bare_python(), "-c", load)
    assert "No module named 'packaging'" in done.stderr
