"""The launcher in Windows CPython under Wine. Each repair first fails without it."""

import json

import pytest

from harness import stacks, tools, wine
from harness.commands import faults, only_fault, output
from harness.dll import OPENER, WindowsWheel, compile_pe
from harness.wheel import FOREIGN

IMPORT = "import app.ext; print(app.ext.call())"


def split(wheels, folder="nvidia/dep/bin"):
    wheels.add("dep").library(f"{folder}/Dep64_12.dll", defines=["work"])
    app = wheels.add("app")
    app.extension("app.ext", "work()", imports={"DEP64_12.dll": ["work"]})
    app.extension("app.late", 'open_and_call("dep64_12.dll", "work")')
    app.extension("app.delayed", "work()", delayed=("dep64_12.dll", "work"))
    return app


@pytest.mark.parametrize("folder", ["nvidia/dep/bin", "nvidia/cu13/bin/x86_64", "Library/bin"])
def test_import_from_another_wheel(wheels, folder):
    split(wheels, folder)
    assert "DLL load failed" in wine.plain(wheels.roots, "-c", IMPORT).stderr
    assert output(wine.launched(wheels.roots, "-c", IMPORT)) == "1"


def test_data_folder_beside_the_root(wheels, tmp_path):
    compile_pe(tmp_path / "mkl/data/Library/bin/mkl_rt.2.dll", defines=["work"])
    mkl = WindowsWheel(tmp_path / "mkl/site-packages", "mkl")
    wheels.add("app").extension("app.ext", "work()", imports={"mkl_rt.2.dll": ["work"]})
    roots = [*wheels.roots, mkl.root]
    assert wine.plain(roots, "-c", IMPORT).returncode
    assert output(wine.launched(roots, "-c", IMPORT)) == "1"
    assert not faults(*roots)


@pytest.mark.parametrize(
    "code",
    [
        "import ctypes; print(ctypes.CDLL('dep64_12').work())",
        "import ctypes.util; print(ctypes.CDLL(ctypes.util.find_library('dep64_12')).work())",
        "import app.late; print(app.late.call())",
        "import app.delayed; print(app.delayed.call())",
        "import ctypes, app.late; ctypes.windll.kernel32.SetDefaultDllDirectories(0x1000);"
        "print(app.late.call())",
    ],
)
def test_other_ways_to_load(wheels, code):
    split(wheels)
    assert wine.plain(wheels.roots, "-c", code).stdout.strip() != "1"
    assert output(wine.launched(wheels.roots, "-c", code)) == "1"


@pytest.mark.parametrize(
    ("root", "folder"),
    [
        ("target", "target/Library/bin"),
        ("venv/Lib/site-packages", "venv/Library/bin"),
        ("repo/site-packages", "repo/data/Library/bin"),
        ("dep.whl", "dep.whl/.prefix/data/Library/bin"),
    ],
)
def test_wheel_data_is_found_by_name(wheels, tmp_path, root, folder):
    compile_pe(tmp_path / folder / "dep.dll", defines=["work"])
    source = OPENER + 'int ask(void) { return open_and_call("dep.dll", "work"); }'
    compile_pe(tmp_path / folder / "middle.dll", source=source, exports=["ask"])
    wheels.add("app").extension("app.ext", 'open_and_call("middle.dll", "ask")')
    roots = [*wheels.roots, WindowsWheel(tmp_path / root, "dep").root]
    assert output(wine.plain(roots, "-c", IMPORT)) == "-1"
    assert output(wine.launched(roots, "-c", IMPORT)) == "1"


def test_cffi(wheels):
    split(wheels)
    roots = [*wheels.roots, *stacks.split("cffi==2.1.1", platform=stacks.WINDOWS).values()]
    code = "import cffi; f = cffi.FFI(); f.cdef('int work(void);')"
    code += "; print(f.dlopen('dep64_12.dll').work())"
    assert "cannot load library" in wine.plain(roots, "-c", code).stderr
    assert output(wine.launched(roots, "-c", code)) == "1"


def test_absent_driver_is_named(wheels):
    wheels.add("app").extension("app.ext", "work()", imports={"nvml.dll": ["work"]})
    assert "comes with the NVIDIA driver" in wine.launched(wheels.roots, "-c", IMPORT).stderr


def test_children(wheels):
    app = split(wheels)
    source = OPENER + 'int main(void) { return open_and_call("dep64_12.dll", "work"); }'
    helper = wine.windows_path(app.library("app/helper.exe", source=source))
    script = app.text(
        "app/main.py",
        f"""
import multiprocessing, subprocess, sys
def call():
    import app.ext
    return app.ext.call()
if __name__ == "__main__":
    print(subprocess.call([{helper!r}]), subprocess.call([sys.executable, "-c", {IMPORT!r}]))
    with multiprocessing.Pool(1) as pool:
        print(pool.apply(call))
""",
    )
    before = wine.plain(wheels.roots, script)
    assert before.stdout.split() == [str(2**32 - 1), "1"] and before.returncode
    assert output(wine.launched(wheels.roots, script)).split() == ["1", "1", "0", "1"]


def test_dlls_in_packages_with_code_that_import_each_other(wheels):
    for own, other in ("ab", "ba"):
        wheel = wheels.add(own)
        wheel.text(f"{own}/api.py")
        wheel.library(f"{own}/{own}.dll", defines=[own], imports={f"{other}.dll": [other]})
    wheels.add("app").extension("app.ext", "a()", imports={"a.dll": ["a"]})
    assert wine.plain(wheels.roots, "-c", IMPORT).returncode
    assert output(wine.launched(wheels.roots, "-c", IMPORT)) == "1"
    assert not faults(*wheels.roots)


def test_locked_dll_beats_one_that_the_program_adds(wheels, tmp_path):
    split(wheels)
    host = compile_pe(tmp_path / "host/dep64_12.dll", defines=["work"], mark=FOREIGN).parent
    code = f"import os; os.add_dll_directory({wine.windows_path(host)!r}); {IMPORT}"
    assert output(wine.plain(wheels.roots, "-c", code)) == "2"
    assert output(wine.launched(wheels.roots, "-c", code)) == "1"


def test_host_folder_counts_only_once_it_is_allowed(wheels, tmp_path):
    toolkit = compile_pe(tmp_path / "toolkit/bin/dep.dll", defines=["work"]).parent
    wheels.add("app").extension("app.ext", "work()", imports={"dep.dll": ["work"]})
    env = {"WINEPATH": wine.windows_path(toolkit), "TOOLKIT": wine.windows_path(toolkit.parent)}
    error = wine.launched(wheels.roots, "-c", IMPORT, env=env).stderr
    assert "torchld: dep.dll, needed by app/ext.cp311-win_amd64.pyd, is in none" in error
    report = wine.torchld("check", "--no-launcher", "--format=json", *wheels.roots, env=env)
    assert "on PATH, but Python does not" in json.loads(report.stdout)["findings"][0]["message"]

    (file := tmp_path / "torchld.toml").write_text("dll-folders = ['%TOOLKIT%\\bin']")
    settings = ["--settings", file]
    assert output(wine.launched(wheels.roots, "-c", IMPORT, settings=settings, env=env)) == "1"
    variable = {"TORCHLD_DLL_FOLDERS": wine.windows_path(toolkit)}
    assert output(wine.launched(wheels.roots, "-c", IMPORT, env=variable)) == "1"
    assert only_fault(*settings, *wheels.roots)["library"] == "dep.dll"
    assert not faults(*settings, *wheels.roots, env={"TOOLKIT": toolkit.parent})


def test_command_and_api(wheels):
    split(wheels)
    code = f"{IMPORT}; import sys, torchld; print(sys.argv[1:], *torchld.loaded()); sys.exit(7)"
    done = wine.launched(wheels.roots, "-c", code, "a b", '"')
    assert done.returncode == 7 and """['a b', '"']""" in done.stdout
    assert "Dep64_12.dll: dep 1.0" in done.stdout and "kernel32.dll: host" in done.stdout
    assert wine.launched(wheels.roots, "-c", IMPORT, env={"TORCHLD_DISABLE": 1}).returncode
    folder = wine.windows_path(wheels.folder / "dep/nvidia/dep/bin")
    assert output(wine.torchld("env", *wheels.roots)) == f'set "PATH={folder};%PATH%"'


def test_real_nvjpeg(wheels):
    nvjpeg = stacks.root("nvidia-nvjpeg-cu12==12.4.0.76", platform=stacks.WINDOWS)
    major = "({ int major; ((int (*)(int, int *))nvjpegGetProperty)(0, &major); major; })"
    wheels.add("app").extension(
        "app.ext", major, imports={"nvjpeg64_12.dll": ["nvjpegGetProperty"]}
    )
    roots = [*wheels.roots, nvjpeg]
    assert "DLL load failed" in wine.plain(roots, "-c", IMPORT).stderr
    assert only_fault("--no-launcher", *roots)["library"] == "nvjpeg64_12.dll"
    assert output(wine.launched(roots, "-c", IMPORT, env={"TORCHLD_STRICT": 1})) == "12"
    assert not faults(*roots)
    assert "nvidia-nvjpeg-cu12" in only_fault(*wheels.roots)["fix"]


def test_gpu_is_kept_from_a_second_test_until_the_first_ends(tmp_path):
    reserve = "from torchld.runtime.launcher import gpus; gpus.reserve({}, 1)"
    second = f"import os; {reserve.format(1)}; print(os.environ['CUDA_VISIBLE_DEVICES'])"
    code = f"""
import os, subprocess, sys
env = dict(os.environ)
{reserve.format(1)}
subprocess.run([sys.executable, "-c", {second!r}], env=env)
both = subprocess.Popen([sys.executable, "-c", {reserve.format(2)!r}], env=env, stderr=-1)
print(both.stderr.readline().decode())
"""
    env = {"CUDA_VISIBLE_DEVICES": "4,7", "TORCHLD_GPU_LOCKS": wine.windows_path(tmp_path)}
    lines = output(wine.plain([tools.REPOSITORY / "py"], "-c", code, env=env)).splitlines()
    assert lines[0] == "7" and "waiting for other tests" in lines[1]
