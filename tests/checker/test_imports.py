"""How the check grades and explains an import that it has really run."""

import json
import shutil

import pytest

from harness import images, tools
from harness.commands import (
    check,
    faults,
    imports,
    launched,
    only_error,
    only_fault,
    output,
    plain,
    refusal,
    run,
    torchld,
)
from harness.index import Index
from harness.wheel import Wheel, compile_elf, merge, pack

# It fails if another module has run it before, as a type does that two pybind11 modules register.
CLAIMS = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "core"};
PyMODINIT_FUNC PyInit_core(void) {
    if (PySys_GetObject("claimed")) return PyErr_Format(PyExc_ImportError, "REASON");
    PySys_SetObject("claimed", Py_True);
    return PyModule_Create(&module);
}
"""


def claiming(wheels, name, code="from . import core", reason="already registered"):
    (wheel := wheels.add(name)).text(f"{name}/__init__.py", code)
    wheel.library(f"{name}/core.abi3.so", source=CLAIMS.replace("REASON", reason))
    return wheel


def failing_to_start(wheels, name="app", **options):
    return claiming(wheels, name, "import sys; sys.claimed = True; from . import core", **options)


def wrapper(wheels, code, name="app", *requires):
    (wheel := wheels.add(name, *requires)).text(
        f"{name}/__init__.py", f"import ctypes.util\n{code}"
    )
    return wheel


def last_line(*arguments, **options):
    return torchld("check", *arguments, **options).stdout.splitlines()[-1]


def test_last_line_counts_the_wheels_that_were_imported(wheels):
    claiming(wheels, "one")
    wrapper(wheels, "", "two")
    wheels.add("pure").text("pure/__init__.py", "import os; os.abort()")
    assert last_line(*wheels.roots) == "OK: 0 errors, 0 warnings, 0 notes. Imported 2 wheels."
    assert last_line(*wheels.roots, "--no-live").endswith(
        "Nothing was imported, because the check was told only to read."
    )


def test_module_that_fails_as_it_starts(wheels):
    failing_to_start(wheels)
    assert not imports(wheels.roots) and not faults(*wheels.roots, "--no-live")
    fault = only_error(*wheels.roots)
    assert (fault["code"], fault["distribution"]) == ("live-failure", "app")
    assert "app/core.abi3.so" in fault["message"] and "already registered" in fault["message"]


@pytest.mark.parametrize(
    "code",
    [
        "def stop(e):\n raise RuntimeError from e\n"
        "try:\n from . import core\nexcept ImportError as e:\n stop(e)",
        "try:\n from ._other import core\nexcept ImportError:\n from . import core",
        "try:\n from . import core\nexcept ImportError:\n import core",
        "try:\n from . import core\nexcept ImportError:\n pass\nVERSION = core.VERSION",
        "import importlib; importlib.import_module('app.' + 'eroc'[::-1])",
    ],
    ids=["helper", "fallback", "absolute fallback", "later use", "computed"],
)
def test_graph_names_the_cause_however_python_gets_to_the_file(wheels, code):
    (app := wheels.add("app")).text("app/__init__.py", code)
    app.extension("app.core", needs=["libgone.so.1"])
    app.extension("app.fine")
    assert not imports(wheels.roots)
    fault = only_fault(*wheels.roots)
    assert (fault["code"], fault["severity"]) == ("missing-library", "error")
    assert fault["library"] == "libgone.so.1" and fault["searched"]


def test_import_that_works_overrules_what_was_read(wheels):
    code = "import contextlib\nQuiet = contextlib.suppress\nwith Quiet(ImportError):\n"
    (app := wheels.add("app")).text("app/__init__.py", code + " from . import core")
    app.extension("app.core", needs=["libgone.so.1"])
    assert imports(wheels.roots) and not check(*wheels.roots, "--no-live")["ok"]
    assert not faults(*wheels.roots)


def test_symbol_from_a_global_load_is_proved(wheels):
    code = "ctypes.CDLL(__path__[0] + '/lib' + 'own'.lower() + '.so', 256)\nfrom . import core"
    (app := wrapper(wheels, code)).library("app/libown.so", defines=["answer"])
    app.extension("app.core", calls=["answer"])
    assert imports(wheels.roots)
    report = check(*wheels.roots)
    assert not (report["findings"] or report["not_checked"])


OPENS = {
    "by name": "ctypes.CDLL('lib' + '{stem}' + '.so.2')",
    "search": "if not ctypes.util.find_library('{stem}'):\n raise OSError('no luck')",
    "search, then a use": "ctypes.CDLL(ctypes.util.find_library('{stem}')).{stem}_start",
    "search, another load, then a use": "own = ctypes.CDLL(ctypes.util.find_library('{stem}'))\n"
    "ctypes.CDLL('libc.so.6'), own.start_it",
    "search for paths too": "names = '{stem}', 'bin/lib{stem}-2.dll', 'lib/lib{stem}.dylib'\n"
    "if not any(map(ctypes.util.find_library, names)):\n raise OSError('no luck')",
    "after another that it can do without": """
try:
    ctypes.CDLL('libax25.so.0')
except OSError:
    pass
ctypes.CDLL('lib' + '{stem}.so')
""",
    "every system's name": """
for name in ('{stem}-2.dll', 'lib{stem}.so.2', 'lib{stem}.2.dylib'):
    try:
        library = ctypes.CDLL(name)
        break
    except OSError:
        pass
else:
    ctypes.CDLL('{stem}-2.dll')
""",
}


@pytest.mark.parametrize("way", OPENS)
def test_library_that_only_python_opens(wheels, way):
    app = wrapper(wheels, OPENS[way].format(stem="gone"))
    assert not imports(wheels.roots) and not faults(app.root, "--no-live")
    fault = only_error(app.root)
    assert fault["code"] == "missing-library" and fault["library"].startswith("libgone.so")
    assert fault["needed_by"] == "app/__init__.py"


def test_library_that_distributions_package_is_left_to_the_host(wheels):
    app = wrapper(wheels, OPENS["by name"].format(stem="ax25"))
    assert not imports(wheels.roots)
    report = check(app.root)
    assert report["ok"] and report["assumed_libraries"] == ["libax25.so.2"]
    assert list(report["imports"]["not_imported"]) == ["app"]
    assert not check(app.root, "--host")["ok"]


def test_library_that_the_settings_leave_to_the_host(wheels, tmp_path):
    app = wrapper(wheels, OPENS["by name"].format(stem="site"))
    (tmp_path / "torchld.toml").write_text('host-libraries = ["libsite.so.2"]')
    assert last_line(app.root, cwd=tmp_path) == (
        "OK if the host has libsite.so.2: 0 errors, 0 warnings, 0 notes. Imported 0 wheels."
        " Not imported: app (this machine lacks a library, or has an older one)."
    )
    assert only_error(app.root, "--host", cwd=tmp_path)["library"] == "libsite.so.2"
    env = {"LD_LIBRARY_PATH": compile_elf(tmp_path / "host/libsite.so.2").parent}
    assert check(app.root, "--host", cwd=tmp_path, env=env)["imports"]["imported"] == ["app"]


def test_library_of_this_machine_that_python_opens_is_named(wheels):
    app = wrapper(wheels, "ctypes.CDLL('libz' + '.so.1'); ctypes.CDLL('libm.so.6')")
    assert check(app.root)["assumed_libraries"] == ["libz.so.1"]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("ctypes.CDLL('libnvidia-opticalflow.so.1')", "there is no GPU or driver"),
        ("raise RuntimeError('Cannot open display')", "there is no display"),
        ("open(__file__, 'a')", "the files are read-only"),
        ("import os; os.environ['API_KEY']", "Python code raises an error: KeyError: 'API_KEY'"),
        ("import undeclared", "a module is missing"),
        ("raise SystemExit(3)", "Python code raises an error"),
    ],
)
def test_failure_that_proves_nothing_counts_as_not_imported(wheels, code, reason):
    wrapper(wheels, code)
    claiming(wheels, "other")
    report = check(*wheels.roots, "--strict")
    assert report["ok"] and report["imports"]["imported"] == ["other"]
    assert report["imports"]["not_imported"]["app"].startswith(reason)


def test_module_that_wants_a_gpu_as_it_starts(wheels):
    failing_to_start(wheels, reason="no CUDA-capable device is detected")
    assert "app (there is no GPU or driver)" in last_line(*wheels.roots)
    assert not faults(*wheels.roots)


@pytest.mark.parametrize("crash", ["ctypes.string_at(0)", "import os; os._exit(0)"])
def test_crash_costs_only_its_own_wheel(wheels, crash):
    claiming(wheels, "after")
    wrapper(wheels, crash)
    wrapper(wheels, "", "later")
    report = check(*wheels.roots)
    assert [(x["code"], x["severity"]) for x in report["findings"]] == [("live-crash", "error")]
    assert report["imports"]["imported"] == ["after", "later"]


def test_hang_ends_at_the_limit_once_for_all_who_require_it(wheels):
    wrapper(wheels, "while True: pass")
    wrapper(wheels, "import app", "user", "app")
    claiming(wheels, "other")
    report = check(*wheels.roots, "--timeout=2")
    assert [(x["code"], x["severity"]) for x in report["findings"]] == [("live-timeout", "warning")]
    assert report["imports"]["imported"] == ["other"]
    assert report["imports"]["not_imported"]["user"].endswith("it took over 2 seconds")


def test_two_wheels_that_fail_only_together(wheels):
    for name in ("before", "between", "last"):
        wrapper(wheels, "", name)
    claiming(wheels, "beta")
    claiming(wheels, "gamma")
    assert imports(wheels.roots, "gamma") and not imports(wheels.roots, "beta, gamma")
    fault = only_fault(*wheels.roots, "--import=beta")
    assert (fault["code"], fault["severity"]) == ("import-order", "warning")
    assert "`gamma` (gamma 1.0) can be imported alone, but not after `beta`" in fault["message"]
    assert "other order fails too" in fault["message"]
    assert only_fault(*wheels.roots, "--import=beta", "--import=gamma")["severity"] == "error"


def test_two_copies_of_a_library_are_named_with_the_order_that_works(wheels):
    for name, defines in (("old", ["answer"]), ("new", ["answer", "more"])):
        (wheel := wheels.add(name)).text(f"{name}/__init__.py", "from . import core")
        wheel.library(f"{name}/libsolver.so.1", defines=defines)
        wheel.extension(f"{name}.core", needs=["libsolver.so.1"], calls=defines, runpath="$ORIGIN")
    assert imports(wheels.roots, "new, old") and not imports(wheels.roots, "old, new")
    fault = only_fault(*wheels.roots, "--import=old", "--import=new")
    assert (fault["severity"], fault["library"]) == ("error", "libsolver.so.1")
    assert "old/libsolver.so.1" in fault["message"] and "new/libsolver.so.1" in fault["message"]
    assert fault["fix"] == "Import new before old."
    assert check(*wheels.roots, "--import=new", "--import=old")["ok"]


def test_release_that_breaks_a_requirement_and_an_import(wheels):
    wrapper(wheels, "from dep import newer", "app", "dep>=2")
    wheels.add("dep")
    assert check(*wheels.roots, "--no-live")["ok"]
    assert only_error(*wheels.roots)["fix"] == "Pin `dep>=2` and lock again."


def beside_its_data(wheels):
    """The code of `app` reads a file of `data`, by a path that assumes one folder."""
    wheels.add("data").text("data/table.txt")
    return wrapper(wheels, "open(__path__[0] + '/../data/table.txt')", "app", "data")


def test_wheels_that_work_only_when_merged(wheels, tmp_path):
    beside_its_data(wheels)
    assert not imports(wheels.roots)
    fault = only_error(*wheels.roots)
    assert fault["code"] == "split-package" and fault["fix"].startswith("Install app, data into")
    for given in (
        [merge(wheels.roots, tmp_path / "site")],
        [pack(x, tmp_path) for x in wheels.roots],
    ):
        assert check(*given)["imports"]["imported"] == ["app"]


def test_crash_of_one_wheel_does_not_hide_that_the_next_works_when_merged(wheels):
    wrapper(wheels, "import os; os.abort()", "aborts")
    beside_its_data(wheels)
    assert "split-package" in [fault["code"] for fault in faults(*wheels.roots)]


def test_wheel_files_are_imported_as_an_installer_lays_them_out(wheels, tmp_path):
    code = "import sys, added\nopen(sys.prefix + '/share/app/table.txt')"
    (app := wrapper(wheels, code)).text("app-1.0.data/data/share/app/table.txt")
    app.text("app.pth", "app/more")
    app.text("app/more/added.py")
    assert check(pack(app.root, tmp_path))["imports"]["imported"] == ["app"]


def test_venv_is_imported_by_its_own_python_and_a_lock_by_its_release(wheels, tmp_path):
    code = "import sys\nassert sys.version_info[:2] == (3, 9), sys.version"
    app = wrapper(wheels, code)
    tools.run(tools.python("3.9"), "-m", "venv", "--without-pip", tmp_path / "venv")
    merge([app.root], tmp_path / "venv/lib/python3.9/site-packages")
    assert check(tmp_path / "venv")["imports"]["imported"] == ["app"]
    env = {"PATH": str(tools.python("3.9").parent)}
    assert check(app.root, "--python=3.9", env=env)["imports"]["imported"] == ["app"]
    assert "there is no Python 3.14 on PATH" in last_line(app.root, "--python=3.14", env=env)
    assert "Python 3.14" in refusal(torchld("check", app.root, "--python=3.14", "--live", env=env))


def test_packages_of_the_interpreter_do_not_stand_in_for_a_lost_wheel(wheels):
    app = wrapper(wheels, "import importlib; importlib.import_module('pack' + 'aging')")
    assert "No module named 'packaging'" in check(app.root)["imports"]["not_imported"]["app"]


def test_lock_is_imported_and_fix_finds_a_release_that_starts(tmp_path):
    index = Index(tmp_path)
    codes = {
        "1.0": "import sys; sys.claimed = True; from . import core",
        "1.1": "from . import core; raise TypeError",
        "2.0": "from . import core",
    }
    for version, code in codes.items():
        wheel = Wheel(tmp_path / version, "app", version, tag="py3-none-any")
        wheel.library("app/core.abi3.so", source=CLAIMS)
        wheel.text("app/__init__.py", code)
        pack(wheel.root, index.served / "app")
    (lock := tmp_path / "requirements.txt").write_text("app==1.0\n")
    assert only_error(lock, env=index.env)["code"] == "live-failure"
    assert not faults(lock, "--no-live", env=index.env)
    text = output(torchld("fix", lock, env=index.env))
    assert "app 1.0 -> 2.0" in text and text.endswith("Imported 1 wheel.")


@pytest.fixture(scope="module")
def slim(module_folder):
    root = images.apply_layers(module_folder("slim") / "root", images.with_python())
    for path in list(root.rglob("libresolv.so*")):
        path.unlink()
    return root


@pytest.mark.parametrize("form", ["folder", "layout"])
def test_library_that_this_machine_has_and_the_image_lacks(wheels, slim, tmp_path, form):
    app, image = wrapper(wheels, OPENS["by name"].format(stem="resolv")), slim
    if form == "layout":
        tools.run("tar", "-cf", tmp_path / "slim.tar", "-C", slim, ".")
        image = images.configured(tmp_path / "oci", [tmp_path / "slim.tar"])
    other = claiming(wheels, "other")
    assert imports(wheels.roots) and check(app.root, "--image", image, "--no-live")["ok"]
    report = check(app.root, other.root, "--image", image)
    (fault,) = (each for each in report["findings"] if each["severity"] == "error")
    assert fault["library"] == "libresolv.so.2" and "the image does not have it" in fault["message"]
    assert report["imports"]["imported"] == ["other"]


@pytest.mark.parametrize("is_in_image", [False, True], ids=["beside the image", "in the image"])
def test_python_error_that_only_the_image_causes(wheels, slim, tmp_path, is_in_image):
    needs_compiler = "import shutil\nif not shutil.which('gcc'):\n raise RuntimeError('Bad gcc')"
    wrapper(wheels, needs_compiler)
    wrapper(wheels, "import os; os.environ['API_KEY']", "other")
    assert imports(wheels.roots)
    arguments = [*wheels.roots, "--image", slim]
    if is_in_image:
        root = shutil.copytree(slim, tmp_path / "root", symlinks=True)
        merge(wheels.roots, root / "usr/local/lib/python3.11/dist-packages")
        arguments = ["--image", root]
    fault = only_error(*arguments)
    assert (fault["code"], fault["distribution"]) == ("live-failure", "app")
    assert "works on this machine but fails in the image" in fault["message"]
    assert fault["message"].endswith("RuntimeError: Bad gcc")


def test_environment_inside_an_image_gets_the_images_variables(wheels, slim, tmp_path):
    app = wrapper(wheels, "ctypes.CDLL('libsite.so.2')")
    root = shutil.copytree(slim, tmp_path / "root", symlinks=True)
    merge([app.root], root / "usr/local/lib/python3.11/dist-packages")
    compile_elf(root / "opt/site/libsite.so.2")
    tools.run("tar", "-cf", tmp_path / "root.tar", "-C", root, ".")
    assert only_error("--image", tmp_path / "root.tar")["library"] == "libsite.so.2"
    variable = "--config.env=LD_LIBRARY_PATH=/opt/site"
    image = images.configured(tmp_path / "oci", [tmp_path / "root.tar"], variable)
    assert check("--image", image)["imports"]["imported"] == ["app"]


def test_cache_sees_a_change_to_any_file_that_an_import_reads(wheels, tmp_path):
    code = "import app.api\nctypes.CDLL(open(__path__[0] + '/name.txt').read())"
    name = wrapper(wheels, code).text("app/name.txt", "libm.so.6")

    def ask():
        run("sleep", "0.06")  # A file that has only just changed is not trusted.
        env = {"XDG_CACHE_HOME": tmp_path / "cache", "TORCHLD_LOG": 1}
        done = torchld("check", "--format=json", *wheels.roots, env=env)
        return json.loads(done.stdout)["ok"], "nothing has changed" in done.stderr

    assert [ask(), ask()] == [(True, False), (True, True)]
    for file, text in ((name, "libgone.so.6"), (name.with_name("api.py"), "import os; os.abort()")):
        before = file.read_text()
        file.write_text(text)
        assert ask() == (False, False)
        file.write_text(before)
        assert ask() == (True, False)


def test_import_goes_through_the_launcher_unless_there_is_none(wheels):
    app, _ = wheels.split()
    app.text("app/__init__.py", "from . import core")
    assert plain(wheels.roots, "-c", "import app").returncode
    output(launched(wheels.roots, "-c", "import app"))
    assert check(*wheels.roots)["imports"]["imported"] == ["app"]
    assert "torchld run" in only_error(*wheels.roots, "--no-launcher")["fix"]


@pytest.mark.parametrize(("number", "severity"), [("SIGILL", "error"), ("SIGABRT", "warning")])
def test_crash_after_a_complaint_about_the_gpu_is_still_reported(wheels, number, severity):
    code = f"import signal; print('No GPU found', flush=True); signal.raise_signal(signal.{number})"
    fault = only_fault(wrapper(wheels, code).root)
    assert (fault["code"], fault["severity"]) == ("live-crash", severity)


def test_venv_whose_python_dies_as_it_starts(wheels, tmp_path):
    wrapper(wheels, "").text("app.pth", "import os; os.abort()")
    tools.run(tools.python(), "-m", "venv", "--without-pip", tmp_path / "venv")
    merge(wheels.roots, tmp_path / "venv/lib/python3.11/site-packages")
    assert "Python did not start (Aborted)" in only_fault(tmp_path / "venv")["message"]


def test_plain_library_that_is_named_like_a_top_level_module(wheels):
    """setuptools gives that name to a library for `ctypes` that it builds as an extension."""
    app = wrapper(wheels, "ctypes.CDLL(__path__[0] + '/../libapp.abi3.so')")
    app.library("libapp.abi3.so", defines=["answer"])
    assert imports(wheels.roots)
    assert not faults(app.root) and not faults(app.root, "--no-live")


def test_no_host_can_supply_a_library_that_is_opened_by_its_path_in_the_wheel(wheels):
    fault = only_error(wrapper(wheels, "ctypes.CDLL(__path__[0] + '/libax25.so.0')").root)
    assert fault["library"] == "libax25.so.0" and fault["fix"].startswith("Reinstall `app==1.0`")


@pytest.mark.parametrize(
    ("name", "is_hosts"),
    [("libax25.so.1", True), ("libax25.so", False), ("libax25.so.3.2.3", False)],
)
def test_linked_name_that_no_distribution_would_give_a_library(wheels, name, is_hosts):
    wrapper(wheels, "from . import core").extension("app.core", needs=[name])
    for mode in ((), ["--no-live"]):
        assert check(*wheels.roots, *mode)["ok"] == is_hosts


def test_library_that_is_tried_in_a_child_process(wheels):
    code = """
import glob, subprocess, sys
script = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
if subprocess.call([sys.executable, "-c", script, *glob.glob(__path__[0] + "/*.so")]):
    raise ImportError("Failed to load the shared library")
"""
    wrapper(wheels, code).library("app/libwindow.so", needs=["libgone.so.1"])
    assert not imports(wheels.roots)
    assert only_error(*wheels.roots)["library"] == "libgone.so.1"


@pytest.mark.parametrize(
    ("tag", "error", "is_ok"),
    [
        ("linux_x86_64", "ImportError", False),
        ("linux_x86_64", "Exception", False),
        ("linux_x86_64", "TypeError", True),
        ("any", "ImportError", True),
    ],
)
def test_wheel_that_only_looks_for_its_library(tmp_path, tag, error, is_ok):
    app = Wheel(tmp_path / "app", "app", "1.0", tag=f"py3-none-{tag}")
    app.text("app/__init__.py", f"import ctypes\nraise {error}(\"Could not find library 'pdf'\")")
    report = check(app.root)
    assert report["ok"] == is_ok and "find library" in report["imports"]["not_imported"]["app"]


def test_manylinux_wheel_is_imported_though_it_shows_no_native_code(tmp_path):
    app = Wheel(tmp_path / "app", "app", "1.0", tag="py3-none-manylinux_2_28_x86_64")
    app.text("app/__init__.py", "raise RuntimeError('Cannot find library libapp.so')")
    assert not imports([app.root])
    assert "Cannot find library libapp.so" in only_error(app.root)["message"]


def test_manylinux_wheel_must_bring_the_library_of_its_own_name(tmp_path):
    app = Wheel(tmp_path / "app", "ax25", "1.0", tag="py3-none-manylinux_2_28_x86_64")
    app.extension("ax25", needs=["libax25.so.1"])
    assert only_error(app.root)["library"] == "libax25.so.1"


@pytest.mark.parametrize(
    ("own", "is_ok"),
    [("libmupdf.so.28.6", False), ("libmupdf.so.27.1", True), ("libz.so.28.6", True)],
)
def test_manylinux_wheel_must_bring_the_rest_of_a_release(tmp_path, own, is_ok):
    app = Wheel(tmp_path / "app", "app", "1.0", tag="py3-none-manylinux_2_28_x86_64")
    app.extension("app", needs=["libmupdfcpp.so.28.6"])
    app.library(f"app.libs/{own}")
    assert check(app.root)["ok"] == is_ok


def test_package_behind_a_pth_file_is_imported(wheels, tmp_path):
    base, app = wheels.add("base", code=False), wheels.add("app", "base", code=False)
    base.text("base.pth", "import base_pth")
    add = "sys.path += glob.glob(__file__[:-11] + 'base.prefix' + '/lib/*/site-packages')"
    base.text("base_pth.py", f"import glob, sys; {add}")
    package = "base.prefix/lib/python3.11/site-packages/app"
    app.text(f"{package}/__init__.py", "import ctypes; ctypes.CDLL('1.os.dcba3210-enogbil'[::-1])")
    app.library(f"{package}/libown.so")
    assert only_error(*wheels.roots)["code"] == "split-package"
    tools.run(tools.python(), "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    merge(wheels.roots, venv / "lib/python3.11/site-packages")
    assert only_error(venv)["library"] == "libgone-0123abcd.so.1"


def test_manylinux_wheel_must_bring_a_library_that_it_has_under_a_longer_name(tmp_path):
    app = Wheel(tmp_path / "app", "app", "1.0", tag="py3-none-manylinux_2_28_x86_64")
    app.extension("app", needs=["libax25.so.1"], runpath="$ORIGIN/app.libs")
    assert check(app.root)["ok"]
    app.library("app.libs/libax25.so.1.2.3")
    assert not imports([app.root])
    assert only_error(app.root)["fix"].startswith("Reinstall `app==1.0`")


@pytest.mark.parametrize(("tag", "is_ok"), [("manylinux_2_28_x86_64", False), ("any", True)])
def test_manylinux_wheel_with_no_native_file_has_lost_its_library(tmp_path, tag, is_ok):
    app = Wheel(tmp_path / "app", "app", "1.0", tag=f"py3-none-{tag}")
    app.text("app/__init__.py", "import ctypes\nctypes.CDLL('libax25' + '.so.0')")
    assert not imports([app.root])
    assert check(app.root)["ok"] == is_ok


def test_copy_that_setuptools_brings_does_not_stand_in_for_a_project(wheels):
    vendoring = "import ctypes, sys; sys.path.append(__path__[0] + '/_vendor'); import versions"
    (installer := wheels.add("setuptools")).text("setuptools/__init__.py", vendoring)
    installer.text("setuptools/_vendor/versions.py")
    wheels.add("wrapper").text("wrapper/__init__.py", "import ctypes, versions")
    assert not imports(wheels.roots, "wrapper") and imports(wheels.roots, "setuptools, wrapper")
    imported = check(*wheels.roots)["imports"]
    assert imported["imported"] == ["setuptools"] and list(imported["not_imported"]) == ["wrapper"]


@pytest.mark.parametrize(
    ("library", "severity"),
    [("libnss3.so", "warning"), ("libplds4.so", "warning"), ("libprivate3.so", "error")],
)
def test_host_library_whose_version_is_part_of_its_name(wheels, library, severity):
    (app := wheels.add("app")).extension("app.core", needs=[library])
    app.text("app/__init__.py", "from . import core")
    assert only_fault("--no-live", *wheels.roots)["severity"] == severity
