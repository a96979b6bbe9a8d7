"""Tests of how the watcher treats edits, the keyboard, crashes and signals."""

import os
import re
import signal
import termios

import pytest

from harness import tools
from harness.commands import output, refusal, torchld
from harness.wheel import Wheel

SLEEPER = """
import time
try:
    print("started", flush=True)
    time.sleep(600)
finally:
    print("tidied")
"""
# It starts a child in a session of its own, which outlives its parent unless it is stopped.
# It waits for the child's first line, because until then /proc may not show the child's variables,
# by which the tests find it.
DAEMON = """\
import subprocess, sys
child = [sys.executable, "-I", "-c", "import time; print(flush=True); time.sleep(600)"]
subprocess.Popen(child, stdout=subprocess.PIPE, start_new_session=True).stdout.readline()
"""


def start_warm(project, main, **options):
    """Start a warm run of this main, and do not wait for its end."""
    project.watch("", **options)
    project.write("main.py", main)
    return project.session


def find_daemons(session):
    """Return the watcher's processes that have started a Unix session of their own."""
    return [pid for pid in session.list_processes() if os.getsid(pid) != session.process.pid]


def test_editors_that_write_in_place_or_rename(project):
    project.watch("print(0)")
    main = project.folder / "main.py"
    with main.open("r+") as file:
        file.write("print(9)")
    assert project.session.next_result().output == "9"
    project.write("main.py.new", "print(1)").rename(main)
    assert project.session.next_result().output == "1"
    main.rename(project.folder / "main.py~")  # As Vim does.
    run = project.edit(text="print(2)")
    while run.output != "2":  # On a busy machine, a run may start before the file is back.
        run = project.session.next_result()
    project.write(".main.py.swp", "")
    project.write("notes.txt", "")
    assert project.session.stays_idle()


def test_data_is_watched_and_outputs_are_not(project):
    project.write("data.txt", "one")
    project.watch("""
        import subprocess
        print(open("data.txt").read())
        open("log.txt", "a").write("x"); open("log.txt").read()
    """)
    assert project.session.stays_idle()
    assert project.edit("data.txt", "two").output == "two"


def test_a_file_that_another_program_of_the_run_rewrites_causes_no_loop(project):
    project.write("state", "")
    project.watch("import os; open('state').read(); os.system('echo x >> state')")
    project.session.next_result()
    project.session.read_until("state changes in every run")
    assert project.session.stays_idle()


def test_a_missing_module_is_waited_for(project):
    assert project.watch("import model").status == 1
    assert project.edit("model.py", "print('here')")[1:3] == (0, "here")


def test_a_new_folder_counts_once_it_has_python_code(project):
    assert project.watch("import models.small").status == 1
    project.write("models/notes.txt", "")
    assert project.session.stays_idle()
    run = project.edit("models/small.py", "print('here')")
    assert (run.status, run.output) == (0, "here")


@pytest.mark.parametrize("kind", ["cold", "warm"])
def test_an_edit_during_a_run_restarts_it(project, kind):
    if kind == "warm":
        start_warm(project, DAEMON + SLEEPER)
    else:
        project.write("main.py", DAEMON + SLEEPER)
        project.start()
    project.session.read_until("started")
    assert find_daemons(project.session)
    run = project.edit(text="print('new')")
    assert run.output == "new" and "stopped the run" in run.messages
    assert not find_daemons(project.session)


def test_a_crash_ends_only_the_run(project):
    project.watch("")
    crash = project.edit(text=DAEMON + "import os; os.kill(os.getpid(), 11)")
    assert "the warm run was ended by signal 11 (Segmentation fault)" in crash.messages
    assert not find_daemons(project.session)
    assert project.edit(text="import atexit; atexit.register(print, 'end'); exit(3)")[:3] == (
        "warm",
        3,
        "end",
    )


def test_ctrl_c_interrupts_a_run_and_then_quits(project):
    session = start_warm(project, SLEEPER, terminal=True)
    session.read_until("started")
    session.type("\x03")
    run = session.next_result()
    assert (
        run.kind == "warm" and "tidied" in run.output and run.output.count("KeyboardInterrupt") == 1
    )
    session.type("\n")
    session.read_until("started")
    assert project.edit(text="print('done')").output == "done"
    session.type("\x03")
    assert session.process.wait(60) == 130


def test_pdb_reads_the_terminal_and_an_edit_waits_for_it(project):
    session = start_warm(project, "value = 6\nbreakpoint()\nprint('after')", terminal=True)
    session.read_until(r"\(Pdb\) ")
    project.write("main.py", "print('edited')")
    assert session.stays_idle()
    session.type("p value * 7\nc\n")
    assert re.search(r"(?s)\b42\n.*after", session.next_result().output)
    assert session.next_result().output == "edited"


def test_the_terminal_is_reset_and_an_import_sees_it(project):
    project.wheel("heavy", "import sys; HAS_COLOUR = sys.stdout.isatty(); print('hello')")
    main = "import heavy, tty; print(heavy.HAS_COLOUR); tty.setcbreak(0)"
    project.watch(main, terminal=True)
    assert project.edit()[:3] == ("warm", 0, "hello\nTrue")
    assert termios.tcgetattr(project.session.stream)[3] & termios.ECHO


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_watcher(project, number):
    session = start_warm(project, DAEMON + SLEEPER)
    session.read_until("started")
    assert find_daemons(session)
    session.process.send_signal(number)
    assert not session.find_survivors()
    assert session.process.wait() == (-number if number == signal.SIGKILL else 128 + number)


def test_a_run_that_ignores_sigterm_is_killed_even_if_the_worker_is(project):
    stubborn = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
    session = start_warm(project, stubborn + SLEEPER)
    session.read_until("started")
    (worker,) = (pid for pid in session.list_processes() if read_parent(pid) == session.process.pid)
    os.kill(worker, signal.SIGKILL)
    assert not session.find_survivors()


def read_parent(pid):
    with open(f"/proc/{pid}/stat") as file:
        return int(file.read().rpartition(")")[2].split()[1])


def test_a_template_that_is_killed_is_replaced(project):
    project.watch("print(1)")
    session = project.session
    session.wait_until_warm()
    (template,) = (
        pid for pid in session.list_processes() if os.getpgid(pid) != session.process.pid
    )
    os.kill(template, signal.SIGKILL)
    session.read_until("the next run starts cold")
    assert [project.edit().kind for _ in range(2)] == ["cold", "warm"]


def test_memory_does_not_grow_over_200_reruns(project):
    project.wheel("heavy", "leaked = []")
    project.watch("import heavy; heavy.leaked.append(b'x' * 2**20); print(len(heavy.leaked))")
    project.assert_no_growth(expected_output="1")


def test_the_launcher_serves_warm_runs(project, stack):
    project.env["PYTHONPATH"] = os.pathsep.join(map(str, stack.roots))
    project.watch(
        "import torch, torchvision; print(open('/proc/self/maps').read().count('libcudnn'))"
    )
    assert int(project.expect("warm").output)
    # The launcher has listed this folder during the import, but an unrelated file changes nothing.
    project.write("checkpoint.pt", "")
    project.expect("warm")


def test_it_works_with_the_launcher_off(project):
    project.env["TORCHLD_DISABLE"] = 1
    project.watch("print(1)")
    project.expect("warm")


def test_a_program_that_does_not_watch_loads_none_of_it(tmp_path):
    Wheel(tmp_path, "heavy", "1.0").text("heavy.py")
    code = "import heavy, sys; print([name for name in sys.modules if 'watch' in name])"
    assert output(torchld("run", "--path", tmp_path, "--", tools.bare_python(), "-c", code)) == "[]"


def test_bad_input():
    python = tools.bare_python()
    assert "absent: no such program" in refusal(torchld("run", "--watch", "--", "absent"))
    assert "started with -I" in refusal(torchld("run", "--watch", "--", python, "-I", "main.py"))
    assert "absent.toml" in refusal(torchld("run", "--watch", "--settings=absent.toml", python))
