"""Where reading cannot be sure, the check does not say a plain OK."""

import re

import pytest

from harness import fat_binaries, images
from harness.commands import imports, launched, output, plain
from harness.reading import check, faults, only_fault, run_check
from harness.wheel import compile_elf

GUARDED = "try:\n    from . import core\nexcept ImportError as error:\n    {}"
UNPROVEN = {
    "helper": "def stop(error):\n    raise RuntimeError from error\n"
    + GUARDED.format("stop(error)"),
    "fallback": "try:\n    from ._other import core\nexcept ImportError:\n    from . import core",
    "goes on": GUARDED.format("pass"),
    "no raise": "def do_not_raise():\n    pass\n" + GUARDED.format("do_not_raise()"),
}
OPENS_ALL = "import ctypes, glob\n[ctypes.CDLL(x) for x in glob.glob(__path__[0] + '/*.so')]"


def last_line(*arguments, **options):
    return run_check(*arguments, **options).stdout.splitlines()[-1]


def app_with(wheels, code, *requires, **options):
    (app := wheels.add("app", *requires)).text("app/__init__.py", code)
    app.extension("app.core", **options)
    return app


@pytest.mark.parametrize("way", UNPROVEN)
def test_wheel_whose_only_extension_cannot_load(wheels, tmp_path, way):
    app = app_with(wheels, UNPROVEN[way], needs=["libgone.so.1"])
    assert imports(wheels.roots) == (way in ("goes on", "no raise"))
    done = run_check(app.root)
    assert done.returncode == 2 and "UNDECIDED: 0 errors, 1 warning, 0 notes" in done.stdout
    fault = only_fault(app.root)
    assert (fault["library"], fault["distribution"]) == ("libgone.so.1", "app")
    assert "No extension module of app 1.0 loads" in fault["message"]
    for settings in (re.search(r"waivers = .*", fault["fix"])[0], 'optional = ["core.*"]'):
        (tmp_path / "torchld.toml").write_text(settings)
        assert check(app.root, cwd=tmp_path)["ok"]


@pytest.mark.parametrize("code", [OPENS_ALL, ""], ids=["opened", "only shipped"])
def test_wrapper_whose_only_library_cannot_load(wheels, code):
    (app := wheels.add("app")).text("app/__init__.py", code)
    app.library("app/libengine.so", needs=["libgone.so.1"])
    assert imports(wheels.roots) == check(app.root)["ok"] == (not code)


def test_no_doubt_about_builds_that_a_wrapper_can_do_without(wheels):
    load = "ctypes.CDLL(f'{__path__[0]}/libaddon_v{3}.so')"
    (app := wheels.add("app")).text(
        "app/__init__.py", f"import ctypes\ntry:\n    {load}\nexcept OSError:\n    pass"
    )
    for release in (1, 2):
        app.library(f"app/libaddon_v{release}.so", needs=[f"libgone.so.{release}"])
    assert imports(wheels.roots) and check(app.root)["ok"]


def test_no_doubt_if_another_extension_loads(wheels):
    app = app_with(wheels, UNPROVEN["goes on"], needs=["libgone.so.1"])
    app.extension("app.old", suffix=".cpython-38-x86_64-linux-gnu.so")
    assert not check(app.root, "--python=3.11")["ok"]
    app.extension("app.other")
    assert check(app.root, "--python=3.11")["ok"]


def test_no_doubt_about_a_library_that_a_host_may_have(wheels, tmp_path):
    app = app_with(wheels, UNPROVEN["helper"], needs=["libpq.so.5"])
    assert check(app.root)["ok"]
    image = images.layout(tmp_path / "image", images.glibc())
    assert check(app.root, "--image", image)["not_checked"] == {"imports": 1}


def test_comment_that_mentions_rtld_global(wheels):
    code = '"""RTLD_GLOBAL is gone."""\n# We no longer use RTLD_GLOBAL.\nfrom . import core'
    app = app_with(wheels, code, calls=["answer"])
    app.library("app/libown.so", defines=["answer"])
    assert not imports(wheels.roots)
    assert only_fault(app.root)["symbols"] == ["answer"] and not check(app.root)["ok"]


def test_symbol_from_a_global_load_is_not_checked(wheels):
    code = "import ctypes\nctypes.CDLL(__path__[0] + '/libown.so', ctypes.RTLD_GLOBAL)"
    app = app_with(wheels, f"{code}\nfrom . import core", calls=["answer"])
    app.library("app/libown.so", defines=["answer"])
    assert imports(wheels.roots) and not faults(app.root)
    assert "Not checked: 1 symbol that only a load with RTLD_GLOBAL" in last_line(app.root)


@pytest.mark.parametrize(("old", "new"), [(",2,0,0,0,64,", ",2,0,0,0,1,"), ("{80,237,", "{1,237,")])
def test_gpu_code_that_cannot_be_read(wheels, old, new):
    code = fat_binaries.section("sm_80")
    app = app_with(wheels, "from . import core", source=code)
    assert only_fault(app.root, "--gpu=H100")["code"] == "no-gpu-code"
    app.extension("app.core", source=code.replace(old, new))
    assert "Not checked: the GPU code of 1 file" in last_line(app.root, "--gpu=H100")


@pytest.mark.parametrize("code", [OPENS_ALL, ""], ids=["preloaded", "not preloaded"])
def test_library_that_is_preloaded_under_another_file_name(wheels, code):
    (blas := wheels.add("blas")).text("blas/__init__.py", code)
    blas.library("blas/libblas-r0.3.so", soname="libfastblas.so.0", defines=["answer"])
    links = {"needs": ["libfastblas.so.0"], "calls": ["answer"]}
    app_with(wheels, "import blas\nfrom . import core", "blas", **links)
    assert imports(wheels.roots) == check(*wheels.roots)["ok"] == bool(code)
    blas.library("blas/libblas-r0.3.so", soname="libfastblas.so.0")
    assert not imports(wheels.roots) and not check(*wheels.roots)["ok"]


@pytest.mark.parametrize("options", [["--host", "--no-launcher"], ["--no-launcher"], ["--host"]])
@pytest.mark.parametrize("is_older", [True, False])
def test_ld_preload_on_this_host(wheels, tmp_path, options, is_older):
    links = {"needs": ["libown.so.1"], "calls": ["answer"], "runpath": "$ORIGIN"}
    app = app_with(wheels, "from . import core", **links)
    app.library("app/libown.so.1", defines=["answer"])
    assert not faults(app.root, *options)
    hosts = compile_elf(tmp_path / "host/libown.so.1", defines=[] if is_older else ["answer"])
    env = {"LD_PRELOAD": hosts}
    assert bool(plain(wheels.roots, "-c", "import app", env=env).returncode) == is_older
    fault = only_fault(app.root, *options, env=env)
    assert fault["severity"] == ("error" if is_older else "warning")
    assert str(hosts) in fault["message"] and fault["fix"] == f"Take {hosts} out of LD_PRELOAD."
    assert not faults(app.root, env=env)


def test_ld_preload_supplies_a_symbol(wheels, tmp_path):
    app = app_with(wheels, "from . import core", calls=["answer"])
    hosts = compile_elf(tmp_path / "host/libextra.so", defines=["answer"])
    env = {"LD_PRELOAD": hosts.name, "LD_LIBRARY_PATH": hosts.parent}
    output(plain(wheels.roots, "-c", "import app", env=env))
    assert faults(app.root, "--host") and not faults(app.root, "--host", env=env)


def test_ld_preload_that_the_launcher_refuses(wheels):
    app, _ = wheels.split()
    app.text("app/__init__.py", "from . import core")
    env = {"LD_PRELOAD": wheels.host()["LD_LIBRARY_PATH"] / "libdep.so.1"}
    assert "LD_PRELOAD" in launched(wheels.roots, "-c", "import app", env=env).stderr
    assert only_fault(*wheels.roots, "--host", env=env)["severity"] == "error"
