"""A program finds its process as it would without the launcher."""

import ast
import os
import shutil
import sys
from pathlib import Path

import coverage
import pytest

from harness import tools
from harness.commands import TORCHLD, launched, output, plain, run, torchld
from harness.small import CALL
from harness.wheel import LOCKED, merge

MODULES = """
import sys
before = {*sys.modules, *sys.builtin_module_names}
import app.core
print(sorted(name for name in set(sys.modules) - before if not name.startswith(("app", "torchld"))))
"""


def assert_same(*command, **options):
    expected, done = run(*command, **options), torchld("run", "--", *command, **options)
    assert (output(done), done.stderr) == (output(expected), expected.stderr)
    return expected.stdout.strip()


@pytest.mark.parametrize("value", [":/x", "/x:", "/x::/y", "", "/x:/x"])
def test_pythonpath_keeps_its_meaning(tmp_path, value):
    (script := tmp_path / "scripts/main.py").parent.mkdir()
    script.write_text("import sys; print(sys.path)")
    path = assert_same(tools.bare_python(), script, env={"PYTHONPATH": value}, cwd=tmp_path)
    assert (str(tmp_path) in ast.literal_eval(path)) == (value != "" and "" in value.split(":"))


def test_pythonpath_with_no_room_for_more():
    value = ":".join(["/" + "x" * 199] * 700)[: 32 * os.sysconf("SC_PAGE_SIZE") - 12]
    code = "import os; print(os.system('true'))"
    done = torchld("run", "--", tools.bare_python(), "-c", code, env={"PYTHONPATH": value})
    assert output(done) == "0" and "PYTHONPATH has no room" in done.stderr


@pytest.mark.parametrize("python", ["3.9", "3.11", "3.15"])
def test_first_load_imports_no_module_that_a_user_could_have(wheels, python):
    app, _ = wheels.split()
    next(app.root.glob("app/core*")).rename(app.root / "app/core.so")
    assert output(launched(wheels.roots, "-c", MODULES, python=python)) == "[]"
    start = "import sys; print(*sys.modules)"
    added = set(output(launched([], "-c", start, python=python)).split())
    added -= set(output(run(tools.bare_python(python), "-c", start)).split())
    assert all(name.startswith(("_", "torchld", "sitecustomize")) for name in added), added


@pytest.mark.parametrize("name", ["json", "typing", "struct", "argparse", "dataclasses"])
@pytest.mark.parametrize("where", ["beside the script", "on PYTHONPATH"])
def test_users_file_with_a_standard_modules_name_is_not_run(wheels, tmp_path, name, where):
    app, _ = wheels.split()
    (script := tmp_path / "main.py").write_text("import app.core; print('ran')")
    folder = tmp_path if where == "beside the script" else app.root
    (folder / f"{name}.py").write_text("print('this file was run')")
    env = {"PYTHONPATH": os.pathsep.join(map(str, wheels.roots))}
    assert output(torchld("run", "--", tools.bare_python(), script, env=env)) == "ran"


@pytest.mark.parametrize("fate", ["rmdir ../here", "chmod 0 ."])
def test_current_directory_that_is_gone_or_closed(wheels, tmp_path, fate):
    wheels.split()
    (here := tmp_path / "here").mkdir()
    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (not os.geteuid())
    (script := tmp_path / "main.py").write_text(CALL)
    command = [TORCHLD, "run", "--", tools.bare_python(), script]
    env = {"PYTHONPATH": os.pathsep.join(map(str, wheels.roots)), "LD_LIBRARY_PATH": ":."}
    done = run(*unprivileged, "sh", "-c", f'{fate} && exec "$@"', "sh", *command, cwd=here, env=env)
    assert output(done) == str(LOCKED)


@pytest.mark.parametrize("env", [{"LANG": "C"}, {"LC_CTYPE": "POSIX"}, {"LC_CTYPE": "C.UTF-8"}])
def test_locale_is_the_callers(env):
    assert_same("sh", "-c", 'echo "${LC_CTYPE-unset}"', env=env)
    assert_same(tools.bare_python(), "-c", "import sys; print(sys.flags.utf8_mode)", env=env)


@pytest.mark.parametrize("level", [1, 2, 3, 9])
def test_warning_from_a_modules_start_keeps_its_origin(wheels, level):
    warn = f'PyErr_WarnEx(PyExc_RuntimeWarning, "size changed", {level});'
    source = f"__attribute__((constructor)) void start(void) {{ {warn} }}"
    wheels.add("app").extension("app.core", source=source)
    expected, done = (way(wheels.roots, "-c", "import app.core") for way in (plain, launched))
    assert "size changed" in expected.stderr and done.stderr == expected.stderr


def test_launcher_stays_out_of_a_coverage_report(wheels, tmp_path):
    wheels.split()
    tools.run(tools.python(), "-m", "venv", "--without-pip", tmp_path / "venv")
    site = merge(wheels.roots, next(tmp_path.glob("venv/lib/*/site-packages")))
    shutil.copytree(Path(coverage.__file__).parent, site / "coverage")
    (tmp_path / "train.py").write_text(f"{CALL}; ctypes.CDLL('libdep.so.1')")
    measure = [tmp_path / "venv/bin/python", "-m", "coverage"]
    assert torchld("run", "--", *measure, "run", "train.py", cwd=tmp_path).stderr == ""
    rows = output(run(*measure, "report", cwd=tmp_path)).splitlines()
    assert [row.split()[0] for row in rows if ".py " in row] == ["train.py"]


def test_loader_can_still_be_subclassed_and_called_by_hand(wheels):
    app, _ = wheels.split()
    code = f"""
import importlib.machinery as m, importlib.util as u
class Loader(m.ExtensionFileLoader):
    def create_module(self, spec):
        return m.ExtensionFileLoader.create_module(self, spec)
path = "{next(app.root.glob("app/core*"))}"
print(u.module_from_spec(u.spec_from_loader("core", Loader("core", path))).__name__)
"""
    assert run(sys.executable, "-c", code).returncode
    assert output(launched(wheels.roots, "-c", code)) == "core"


def test_find_library_is_still_the_standard_librarys_to_look_at():
    code = "from ctypes.util import find_library as f; import inspect, pickle"
    code += "; print(f('c'), inspect.signature(f), pickle.loads(pickle.dumps(f)) is f)"
    assert assert_same(tools.bare_python(), "-c", code) == "libc.so.6 (name) True"
