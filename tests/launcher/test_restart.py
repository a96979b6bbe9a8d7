"""The search path is set as an interpreter starts, and reaches no other program."""

import ast
import os
import sys
import sysconfig

import pytest

from harness import tools
from harness.commands import launched, output, plain, run, torchld
from harness.small import ASK
from harness.wheel import FOREIGN, LOCKED, compile_elf, merge

CODE = ASK.format("libdep.so.1")
CHILDREN = f"""
import multiprocessing, sys
def work():
    {CODE}
if __name__ == "__main__":
    child = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    child.start(), child.join()
"""
EMBEDS = """
#include <Python.h>
int main(int count, char **argv) {
    puts("once"), fflush(0), Py_Initialize(), PyRun_SimpleString(argv[1]);
}
"""


@pytest.fixture
def roots(wheels):
    wheels.asker()
    wheels.add("dep", code=False).library("dep/lib/libdep.so.1", defines=["answer"])
    return wheels.roots


def venv(folder, roots):
    tools.run(tools.python(), "-m", "venv", "--without-pip", folder)
    return merge(roots, next(folder.glob("lib/*/site-packages")))


@pytest.mark.parametrize("users", [None, "/mine:"])
def test_program_and_its_native_children_see_only_the_users_library_path(roots, users):
    code = f"import os; {CODE}; os.system('echo ${{LD_LIBRARY_PATH-None}}')"
    env = {"LD_LIBRARY_PATH": users} if users else {}
    assert output(launched(roots, "-uc", code, env=env)).split() == [str(LOCKED), str(users)]


def test_children_see_only_the_variables_that_start_the_launcher(roots):
    code = "import os; print(*os.environ)"
    before, after = (set(output(way(roots, "-c", code)).split()) for way in (plain, launched))
    assert after - before == {"_TORCHLD_HOOK"}


def test_python_children(roots, wheels):
    other = wheels.host()["LD_LIBRARY_PATH"]
    for number, expected in ((2, LOCKED), (1, FOREIGN)):  # The second has other wheels.
        path = os.pathsep.join(map(str, roots[:number]))
        code = f"""
import os, subprocess, sys
os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].split(":")[0] + ":{path}"
subprocess.run([sys.executable, "-c", {CODE!r}])
"""
        assert output(launched(roots, "-c", code, env={"LD_LIBRARY_PATH": other})) == str(expected)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(roots, tmp_path, method):
    (script := tmp_path / "main.py").write_text(CHILDREN)
    assert output(launched(roots, script, method)) == str(LOCKED)


def test_program_that_replaces_itself(roots):
    code = f"import os, sys; os.execl(sys.executable, sys.executable, '-c', {CODE!r})"
    assert output(launched(roots, "-c", code)) == str(LOCKED)


def test_restart_keeps_arguments_streams_and_descriptors(roots):
    code = f"import os, sys; {CODE}; print([sys.argv, input(), os.read(3, 9), sys.flags.optimize])"
    shell = 'exec 3<<END\nthree\nEND\nexec "$@"'
    command = ["sh", "-c", shell, "sh", tools.bare_python(), "-O", "-c", code, "", "a b"]
    paths = [f"--path={root}" for root in roots]
    done = torchld("run", *paths, "--", *command, input="typed", env={"TORCHLD_LOG": 1})
    answer, portrait = output(done).splitlines()
    assert (answer, done.stderr.count("restarting")) == (str(LOCKED), 1)
    assert ast.literal_eval(portrait) == [["-c", "", "a b"], "typed", b"three\n", 1]


def test_no_restart_if_run_knows_the_wheels_or_there_are_none(roots, tmp_path):
    venv(tmp_path / "venv", roots)
    log = {"TORCHLD_LOG": 1}
    done = torchld("run", "--", tmp_path / "venv/bin/python", "-c", CODE, env=log)
    assert output(done) == str(LOCKED) and "restarting" not in done.stderr
    assert "restarting" not in torchld("run", "--", "env", sys.executable, "-c", "", env=log).stderr


def test_shim_that_starts_a_venvs_python(roots, tmp_path):
    venv(tmp_path / "venv", roots)
    (shim := tmp_path / "python").write_text(f'#!/bin/sh\nexec {tmp_path}/venv/bin/python "$@"')
    shim.chmod(0o755)
    assert output(torchld("run", "--", shim, "-c", CODE)) == str(LOCKED)


def test_program_that_runs_site_itself_is_not_started_again(roots):
    code = "print('once', flush=True); import site; site.main()"
    assert (
        output(
            launched(
                roots,
                "-c",
                f"import os, sys; os.execl(sys.executable, sys.executable, '-Sc', {code!r})",
            )
        )
        == "once"
    )


def test_program_that_embeds_python_is_not_started_again(roots, tmp_path):
    variable = sysconfig.get_config_var
    library = f"{variable('LIBDIR')}/{variable('LDLIBRARY')}"
    link = [library, f"-Wl,-rpath,{variable('LIBDIR')}", "-lm", "-rdynamic"]
    program = compile_elf(
        tmp_path / "embeds", source=EMBEDS, soname=False, flags=("-Wl,--no-as-needed", *link)
    )
    code = "import ctypes; print(ctypes.CDLL('libdep.so.1').answer(), flush=True)"
    env = {"PYTHONHOME": sys.base_prefix}
    done = torchld("run", *(f"--path={root}" for root in roots), "--", program, code, env=env)
    assert output(done).split() == ["once", str(LOCKED)]


@pytest.mark.parametrize("python", ["its own", "another"])
@pytest.mark.parametrize("env", [{}, {"TORCHLD_DISABLE": 1}], ids=["on", "off"])
def test_path_runs_a_venvs_pth_files_once(roots, tmp_path, python, env):
    site = venv(tmp_path / "venv", roots)
    (site / "note.pth").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1\n")
    own, code = tmp_path / "venv/bin/python", "import sys; print(sys.runs)"
    expected = output(run(own, "-c", code)) if python == "its own" else "1"
    command = [own if python == "its own" else tools.bare_python(), "-c", code]
    assert output(torchld("run", "--path", tmp_path / "venv", "--", *command, env=env)) == expected
