"""Programs get their wheels' bytecode from the build, and behave as they do without it."""

import colorsys
import shutil

import pytest

from harness import bazel, small, tools, wheel
from harness.commands import output, plain, run

OFF = "--@rules_pytorch//rules:bytecode=false"
BUILD = """
load("@rules_python//python:defs.bzl", "py_binary")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary", "py_torch_test")

[
    rule(name = name, srcs = ["job.py"], main = "job.py", deps = ["@pypi//app"])
    for name, rule in {"plain": py_binary, "ours": py_torch_binary, "test": py_torch_test}.items()
]

py_torch_binary(name = "picky", main_module = "picky", deps = ["@pypi//picky"])
"""
# Its import ends the process if Python has to compile a module.
PICKY = """
import ctypes, os, sys
sys.addaudithook(lambda event, details: event == "compile" and "picky" in details[1] and os.abort())
import picky.api
"""
JOB = """
import inspect, multiprocessing, subprocess, sys, traceback

def compiled():
    files = []
    sys.addaudithook(lambda event, details: event == "compile" and files.append(str(details[1])))
    import app.api, dep.api
    return f"compiled {sum('site-packages' in each for each in files)} files"

def standard():
    files = []
    sys.addaudithook(lambda event, details: event == "compile" and files.append(str(details[1])))
    import colorsys
    return len(files)

def children():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        child = subprocess.check_output([sys.executable, __file__, "compiled"], text=True)
        return pool.apply(compiled), child.strip()

def portrait():
    import app.api as api
    print(api.__file__, api.__cached__, type(api.__loader__), api.fail.__code__.co_filename)
    print(api.__doc__, inspect.getsource(api.fail))
    for step in (api.fail, lambda: __import__("app.newer")):
        try:
            step()
        except Exception:
            traceback.print_exc(file=sys.stdout)

if __name__ == "__main__":
    print(globals()[[*sys.argv, "compiled"][1]]())
"""
API = '"""Its docstring."""\ndef fail():\n    assert 1 in {"a", "b", "c", "d"}, "as written"\n'
READ_ONLY = {"PYTHONDONTWRITEBYTECODE": 1}


@pytest.fixture(scope="module")
def user(module_folder):
    folder = module_folder("bytecode")
    wheels = small.Wheels(folder)
    (app := wheels.add("app", "dep")).text("app/api.py", API)
    app.text("app/newer.py", "def f(:\n")
    wheels.add("dep")
    wheels.add("picky").text("picky/__init__.py", PICKY)
    for root in wheels.roots:
        wheel.pack(root, folder / "files")
    (workspace := folder / "workspace").mkdir()
    lock = "app==1.0\ndep==1.0\npicky==1.0"
    texts = {"BUILD.bazel": BUILD, "job.py": JOB, "requirements_lock.txt": lock}
    for name, text in texts.items():
        (workspace / name).write_text(text)
    with bazel.Workspace(workspace, folder / "files", folder / "output") as workspace:
        yield workspace


@pytest.fixture
def built(user):
    user.must("build", "//:ours", "//:plain")
    return (user.folder / "bazel-bin").resolve()


def test_sandboxed_test_compiles_nothing_unless_the_flag_is_off(user):
    assert "compiled 4 files" in user.test(OFF, "//:test")[1]
    assert "compiled 0 files" in user.test("//:test")[1]


def test_check_compiles_nothing_unless_the_flag_is_off(user):
    assert "error[live-crash]" in user.test(OFF, "//:picky.check")[1]
    assert "Imported 1 wheel." in user.test("//:picky.check")[1]


def test_children_compile_nothing(built):
    assert output(run(built / "plain", "compiled", env=READ_ONLY)) == "compiled 4 files"
    assert output(run(built / "ours", "children", env=READ_ONLY)).count("compiled 0 files") == 2


@pytest.mark.parametrize("env", [{}, {"PYTHONOPTIMIZE": 2}])
def test_program_cannot_tell(built, env):
    def portrait(name):
        text = output(run(built / name, "portrait", env=READ_ONLY | env))
        return text.replace(f"{name}.runfiles", "").replace(f"_{name}.venv", "")

    assert portrait("ours") == portrait("plain")
    assert "SyntaxError" in portrait("ours")
    assert ("AssertionError: as written" in portrait("ours")) == (not env)


def test_edited_source_and_damaged_archive(built, tmp_path):
    tree = shutil.copytree(built / "ours.runfiles", tmp_path / "ours.runfiles")
    (tree / "MANIFEST").unlink()
    program = shutil.copy(built / "ours", tmp_path)
    for file in tree.glob("*/site-packages/app/api.py"):
        file.write_text(API.replace("as written", "as changed"))
    assert "AssertionError: as changed" in output(run(program, "portrait", env=READ_ONLY))
    assert output(run(program, "compiled", env=READ_ONLY)) == "compiled 1 files"
    for archive in tree.rglob("*.torchld-bytecode"):
        archive.write_bytes(archive.read_bytes()[:-9])
    assert output(run(program, "compiled", env=READ_ONLY)) == "compiled 4 files"


def test_another_python_and_a_program_with_only_a_manifest(built, tmp_path):
    tree = built / "ours.runfiles"
    roots = list(tree.glob("*/site-packages"))
    env = {"PYTHONPATH": ":".join(map(str, roots)), **READ_ONLY}
    done = run(tools.bare_python("3.9"), tree / "_main/ours.torchld.py", "compiled", env=env)
    assert output(done) == "compiled 4 files"
    manifest = shutil.copy(built / "ours.runfiles_manifest", tmp_path)
    env = {"RUNFILES_MANIFEST_FILE": manifest, **READ_ONLY}
    assert output(plain(roots, built / "ours.torchld.py", "compiled", env=env)).startswith(
        "compiled 0"
    )


TOOLCHAIN = """
load("@rules_python//python:defs.bzl", "py_runtime", "py_runtime_pair")

py_runtime(name = "runtime", files = glob(["*.py"]), interpreter = "python", python_version = "PY3")

py_runtime_pair(name = "pair", py3_runtime = ":runtime")

TYPE = "@rules_python//python:toolchain_type"

toolchain(name = "own", toolchain = ":pair", toolchain_type = TYPE)
"""


def test_toolchain_that_brings_its_standard_library(user, built, tmp_path):
    env = {"PYTHONPYCACHEPREFIX": tmp_path, **READ_ONLY}  # This hides the host's bytecode.
    assert output(run(built / "ours", "standard", env=env)) == "1"
    (folder := user.folder / "own").mkdir()
    (folder / "BUILD.bazel").write_text(TOOLCHAIN)
    (folder / "python").symlink_to(tools.python())
    shutil.copy(colorsys.__file__, folder)
    user.must("build", "--extra_toolchains=//own", "//:ours")
    assert output(run(built / "ours", "standard", env=env)) == "0"


def test_one_action_for_each_wheel_gives_the_same_bytes_each_time(user, built):
    def archives():
        files = (built / "ours.runfiles").rglob("*.torchld-bytecode")
        return {file.resolve(): file.read_bytes() for file in files}

    _, log = user.logged("aquery", 'mnemonic("TorchldBytecode", deps(//:ours + //:test))')
    assert log.count("Mnemonic: TorchldBytecode") == len(first := archives()) == 3
    user.must("clean")
    user.must("build", "//:ours")
    assert archives() == first
