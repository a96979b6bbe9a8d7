"""A program that works under plain Python works the same under the launcher."""

import ctypes.util
import os
import sys
from pathlib import Path

import pytest

from harness import tools
from harness.commands import launched, output, plain, run, torchld
from harness.small import ASK, CALL, OPENS_BY_NAME
from harness.wheel import FOREIGN, LOCKED, Wheel, compile_elf, merge

FINDS_ITS_DATA = {
    "dladdr": """
        Dl_info info;
        char path[4096];
        dladdr((void *)here, &info);
        sprintf(path, "%s/model.bin", dirname(strdup(info.dli_fname)));
        return access(path, R_OK) == 0;
    """,
    "origin": 'return dlopen("$ORIGIN/model.bin", RTLD_NOW) != 0;',
}
HEADERS = "".join(f"#include <{x}.h>\n" for x in ("dlfcn", "libgen", "stdio", "string", "unistd"))
SYSTEMS = "libselinux.so.1"  # Every Debian has it, and no list of ours.


def with_env(roots, code, **options):
    """Plain Python, after `eval "$(torchld env ...)"`."""
    exports = torchld("env", *roots, **options)
    script = f'{output(exports)}\nexec "$0" -c "$1"'
    env = {**options.get("env", {}), "PYTHONPATH": ":".join(map(str, roots))}
    return output(run("sh", "-c", script, tools.bare_python(), code, env=env)), exports.stderr


@pytest.mark.parametrize("way", FINDS_ITS_DATA)
@pytest.mark.parametrize("setting", ["beside a system's library", "after 60 other folders"])
def test_library_finds_the_files_beside_it(wheels, strategy, way, setting):
    wheels.asker()
    if "60" in setting:
        model = compile_elf(wheels.folder / "libmore.so")
        for number in range(60):
            wheels.add(f"more{number}", code=False).text(f"more{number}/lib/README")
            os.link(model, wheels.roots[-1] / f"more{number}/lib/libmore{number}.so")
    dep = wheels.add("dep", code=False)
    source = f"{HEADERS}static void here(void) {{}}\nint answer(void) {{ {FINDS_ITS_DATA[way]} }}"
    dep.library("dep/lib/libengine.so.1", source=f"#define _GNU_SOURCE\n{source}")
    dep.library("dep/lib/model.bin")
    if "system" in setting:
        dep.library("dep/lib/libsqlite3.so.0")
    done = launched(wheels.roots, "-c", ASK.format("libengine.so.1"), strategy=strategy)
    assert output(done) == "1"


@pytest.mark.parametrize("way", ["links", "links through the host's library", "ctypes"])
@pytest.mark.parametrize("unused", ["alone", "required by another"])
def test_unused_wheel_does_not_displace_the_hosts_library(wheels, strategy, way, unused):
    app, env = wheels.add("app"), wheels.host("libfont.so.6")
    front = {"needs": ["libfont.so.6"], "calls": ["answer"]}
    compile_elf(env["LD_LIBRARY_PATH"] / "libfront.so.1", **front)
    app.extension("app.core", **front if way == "links" else {"needs": ["libfront.so.1"]})
    app.text("app/opens.py", "import ctypes; print(ctypes.CDLL('libfont.so.6').answer())")
    library = wheels.add("unused", code=False)
    library.library("unused/lib/libfont.so.6", defines=["older"])
    library.library("unused/lib/libown.so.1")
    if unused != "alone":
        wheels.add("user", "unused")
    code = "import app.opens" if way == "ctypes" else CALL
    assert output(plain(wheels.roots, "-c", code, env=env)) == str(FOREIGN)
    done = launched(wheels.roots, "-c", code, strategy=strategy, env=env)
    assert (output(done), done.stderr) == (str(FOREIGN), "")
    assert with_env(wheels.roots, code, env=env)[0] == str(FOREIGN)


def test_unused_wheel_does_not_reach_a_standard_module(wheels):
    """Its library is one that the module's own library links, as Tk does FreeType."""
    env, folder = wheels.host("libfont.so.6"), wheels.folder / "python/lib-dynload"
    compile_elf(env["LD_LIBRARY_PATH"] / "libfront.so.1", needs=["libfont.so.6"], calls=["answer"])
    Wheel(folder, "standard", "1").extension("standard", needs=["libfront.so.1"])
    wheels.add("unused", code=False).library("unused/lib/libfont.so.6", defines=["older"])
    code = f"import sys; sys.path.append('{folder}'); import standard"
    output(launched(wheels.roots, "-c", code, env=env))


@pytest.mark.parametrize("is_required", [False, True])
def test_native_dlopen_of_a_systems_library(wheels, is_required):
    assert ctypes.util.find_library("selinux") == SYSTEMS
    wheels.add("app", *["dep"] * is_required).extension("app.core", source=OPENS_BY_NAME)
    wheels.add("dep", code=False).library(f"dep/lib/{SYSTEMS}", defines=["answer"])
    code = "import app.core, ctypes; libc = ctypes.CDLL(None)"
    code += f"; libc.dlopen(b'{SYSTEMS}', 2); print('dep/lib' in open('/proc/self/maps').read())"
    assert output(launched(wheels.roots, "-c", code)) == str(is_required)


def test_interpreter_keeps_the_libraries_that_it_links(wheels, strategy):
    wheels.asker()
    dep = wheels.add("dep", code=False)
    dep.library("dep/lib/libdep.so.1", defines=["answer"])
    dep.library("dep/lib/libm.so.6")
    code = f"import os; {ASK.format('libdep.so.1')}; print(os.environ.get('LD_PRELOAD'))"
    assert plain(
        [], "-c", "print(2**0.5)", env={"LD_LIBRARY_PATH": dep.root / "dep/lib"}
    ).returncode
    done = launched(wheels.roots, "-c", code, strategy=strategy)
    assert output(done).split() == [str(LOCKED), "None"]


@pytest.mark.parametrize("use", ["links", "opens"])
@pytest.mark.parametrize("is_linked_elsewhere", [False, True])
def test_env_displaces_no_wheels_own_copy(wheels, use, is_linked_elsewhere):
    wheels.split()
    del wheels.roots[: not is_linked_elsewhere]
    (own := wheels.add("own")).library("own/lib/libdep.so.1", defines=["answer"], mark=3)
    how = {"needs": ["libdep.so.1"], "calls": ["answer"]}
    how = how if use == "links" else {"opens": [("libdep.so.1", "answer")]}
    own.extension("own.core", runpath="$ORIGIN/lib", **how)
    code = CALL.replace("app.", "own.").replace("call_", "call_" if use == "links" else "open_")
    answer, said = with_env(wheels.roots, code)
    assert answer == "3" and "own/lib/libdep.so.1" in said
    assert output(launched(wheels.roots, "-c", code, strategy="env")) == "3"
    if is_linked_elsewhere:
        assert output(launched(wheels.roots, "-c", CALL, strategy="env")) == str(LOCKED)


@pytest.mark.parametrize("wrapper", [[], ["env"]], ids=["directly", "with a restart"])
@pytest.mark.parametrize("entry", [".", "", "../dep", "absolute"])
def test_relative_entry_of_pythonpath(wheels, entry, wrapper):
    _, dep = wheels.split()
    dep.info.rename(wheels.folder / "not installed")  # Only being on PYTHONPATH makes it a root.
    env = {**wheels.host(), "PYTHONPATH": f"{dep.root if entry == 'absolute' else entry}:../app"}
    command = [*wrapper, tools.bare_python(), "-c", CALL]
    assert output(run(*command, env=env, cwd=dep.root)) == str(FOREIGN)
    assert output(torchld("run", "--", *command, env=env, cwd=dep.root)) == str(LOCKED)


def test_relative_entry_is_planned_for_without_a_restart(wheels):
    wheels.asker()
    wheels.add("dep", code=False).library("dep/lib/libdep.so.1", defines=["answer"])
    env = {"PYTHONPATH": "wheels/app:wheels/dep", "TORCHLD_LOG": 1}
    command = [tools.bare_python(), "-c", ASK.format("libdep.so.1")]
    done = torchld("run", "--", *command, env=env, cwd=wheels.folder)
    assert output(done) == str(LOCKED) and "restarting" not in done.stderr


def test_disable_gets_past_bad_settings(tmp_path):
    (tmp_path / "torchld.toml").write_text("key-of-a-newer-release = true")
    assert launched([], "-c", "print('ran')", cwd=tmp_path).returncode == 2
    done = launched([], "-c", "print('ran')", cwd=tmp_path, env={"TORCHLD_DISABLE": 1})
    assert output(done) == "ran"


@pytest.fixture
def busy(wheels, tmp_path):
    """A venv's Python with a script, whose function `work` runs for a second after its load."""
    wheels.asker()
    wheels.add("dep", code=False).library("dep/lib/libdep.so.1", defines=["answer"])
    tools.run(tools.python(), "-m", "venv", "--without-pip", tmp_path / "venv")
    merge(wheels.roots, next(tmp_path.glob("venv/lib/*/site-packages")))
    work = "def work():\n    end = time.time() + 1\n    while time.time() < end: pass"
    (tmp_path / "main.py").write_text(f"import time; {ASK.format('libdep.so.1')}\n{work}\nwork()")
    return [tmp_path / "venv/bin/python", tmp_path / "main.py"]


def test_under_py_spy(busy, tmp_path):
    spy = [Path(sys.executable).with_name("py-spy"), "record", "-fraw", "-o", tmp_path / "out"]
    done = torchld("run", "--", *spy, "--", *busy)
    assert str(LOCKED) in done.stdout.split(), done.stderr
    assert "work (main.py" in (tmp_path / "out").read_text()


def test_under_pdb(busy):
    python, script = busy
    done = torchld(
        "run", "--", python, "-m", "pdb", script, input="break work\ncont\nwhere\nquit\n"
    )
    assert f"(Pdb) {LOCKED}\n" in output(done) and "work()" in done.stdout
    assert "torchld" not in done.stdout


def test_under_gdb(busy):
    tools.system_packages({"gdb": "gdb"})
    commands = ["set breakpoint pending on", "break answer", "run", "info symbol $pc", "continue"]
    gdb = ["gdb", "-nx", "-batch", *(word for each in commands for word in ("-ex", each)), "--args"]
    launch = [sys.executable, "-m", "torchld", "run", "--"]
    for command in ([*launch, *gdb, *busy], [*gdb, *launch, *busy]):
        said = output(run(*command))
        assert "dep/lib/libdep.so.1" in said and f"\n{LOCKED}\n" in said, said


def test_many_roots_import_as_they_do_in_plain_python(wheels):
    """Python notices a module that is written beside a wheel while the program runs."""
    for number in range(10):
        wheels.add(f"p{number}").text(f"shared/part{number}.py")
    code = f"""
import importlib.util, os, pathlib, pkgutil, p9, shared.part3
print(p9.__file__, list(shared.__path__), importlib.util.find_spec("late"))
print([each.name for each in pkgutil.iter_modules({list(map(str, wheels.roots))})])
(file := pathlib.Path("{wheels.roots[4]}/late.py")).touch()
os.utime(file.parent, (1, file.parent.stat().st_mtime + 1))  # The clock may not have moved yet.
import late
print(late.__file__, file.unlink())
"""
    assert output(launched(wheels.roots, "-c", code)) == output(plain(wheels.roots, "-c", code))


# Each round makes garbage that only a full collection can free, and then loads a module afresh,
# as a loader of plugins does. It prints how many of the 100 jobs were freed.
KEEPS_LOADING_MODULES = """
import importlib.util, weakref, app.api

class Job:
    def __init__(self):
        self.cycle, self.rows = self, [[] for _ in range(10_000)]

jobs = []
for _ in range(100):
    jobs.append(weakref.ref(job := Job()))
    spec = importlib.util.spec_from_file_location("plugin", app.api.__file__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
print(sum(each() is None for each in jobs))
"""


def test_garbage_is_collected_in_a_program_that_keeps_loading_modules(wheels):
    wheels.add("app")
    assert int(output(plain(wheels.roots, "-c", KEEPS_LOADING_MODULES))) > 80
    assert int(output(launched(wheels.roots, "-c", KEEPS_LOADING_MODULES))) > 80
