"""Who is to blame comes first, and what green rests on is in the last line."""

import pytest
import tomllib

from harness import commands, images
from harness.commands import imports, output, refusal
from harness.reading import check, faults, only_fault, run_check
from harness.wheel import Wheel, compile_elf

WAYS = {
    "imported": "from . import _core",
    "guarded": "try:\n    from . import _core\nexcept ImportError:\n    pass",
    "in a function": "def load():\n    from . import _core",
    "not imported": "",
}


def app_with(wheels, way="imported", requires=("dep",), **options):
    (app := wheels.add("app", *requires)).text("app/__init__.py", WAYS[way])
    app.extension("app._core", runpath="$ORIGIN/../dep/lib", **options)
    return app


def test_lost_wheel_that_a_required_wheel_requires_is_one_finding(wheels):
    app_with(wheels, needs=["libtiny_logger.so"])
    wheels.add("dep", "tiny-logger").extension("dep._core", needs=["libtiny_logger.so"])
    assert "Add `tiny-logger`" in only_fault(*wheels.roots)["fix"]


def last_line(*arguments):
    return run_check(*arguments).stdout.splitlines()[-1]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("damage", ["lost", "deleted", "renamed", "older"])
def test_broken_promise_is_an_error_however_the_file_is_reached(wheels, way, damage):
    app_with(wheels, way, needs=["libengine.so.1"], calls=["answer"], requires=["engine"])
    dep = wheels.add("engine", code=False)
    library = dep.library("dep/lib/libengine.so.1", defines=["answer"])
    assert imports(wheels.roots, "app._core") and not faults(*wheels.roots)
    library.unlink()
    if damage == "lost":
        wheels.roots.remove(dep.root)
    elif damage != "deleted":
        dep.library(f"dep/lib/libengine.so.{2 if damage == 'renamed' else 1}")
    assert not imports(wheels.roots, "app._core")
    fault = only_fault(*wheels.roots)
    assert fault["severity"] == "error" and "engine" in fault["fix"]
    assert "host-libraries" not in fault["fix"]


def test_one_of_several_builds_is_the_excuse(wheels):
    app, dep = wheels.add("app", "dep"), wheels.add("dep", code=False)
    app.text("app/__init__.py", "import ctypes\nctypes.CDLL(f'{__path__[0]}/libkernel_v{2}.so')")
    dep.library("dep/lib/libdep.so.2")
    for release in (1, 2):
        app.library(f"app/libkernel_v{release}.so", needs=[f"libdep.so.{release}"])
    assert imports(wheels.roots) and not faults(*wheels.roots)
    assert not imports([app.root]) and only_fault(app.root)["severity"] == "error"


@pytest.mark.parametrize(("newest", "loads"), [("2.5.1", True), ("2.4.0", False)])
def test_builds_that_are_named_for_releases_of_torch(stack, newest, loads):
    ops = stack.wheel("ops")
    opens = "ctypes.CDLL(f'{__path__[0]}/libops_for_{release}.so')"
    ops.text("ops/__init__.py", f"import ctypes, torch\nrelease = '2.5.1'\n{opens}")
    ops.library("ops/libops_for_2.0.0.so", needs=["libc10.so"], calls=["_ZN2at4goneEv"])
    ops.library(f"ops/libops_for_{newest}.so", needs=["libc10.so"])
    assert imports(stack.roots, "ops") == loads
    assert ["`torch==2.4.0`" in each["fix"] for each in faults(*stack.roots)] == [True] * (
        not loads
    )


def test_settings_excuse_a_broken_promise(wheels, tmp_path):
    app = app_with(wheels, "guarded", needs=["libdep.so.1"])
    app.extension("app.other")
    wheels.add("dep", code=False).library("dep/lib/libdep.so.2")
    (tmp_path / "torchld.toml").write_text('optional = ["_core.*"]')
    assert not check(*wheels.roots)["ok"] and check(*wheels.roots, cwd=tmp_path)["ok"]


@pytest.mark.parametrize(
    "name", ["app/libengine.so.2", "app.libs/libindex-e5350069.so", "app/_x.so"]
)
def test_deleted_native_file_is_an_error_though_nothing_names_it(wheels, tmp_path, name):
    (app := wheels.add("app")).library(name).unlink()
    fault = only_fault(app.root)
    assert (fault["severity"], fault["library"]) == ("error", name.partition("/")[2])
    (tmp_path / "torchld.toml").write_text(f"optional = [{name!r}]")
    assert not faults(app.root, cwd=tmp_path)


@pytest.mark.parametrize("name", ["libapp.so.1-gdb.py", "libapp.so.1.hmac", "for_windows.dll"])
def test_deleted_file_that_is_no_library_here(wheels, name):
    (app := wheels.add("app")).text(f"app/{name}").unlink()
    assert not faults(app.root)


@pytest.mark.parametrize("way", ["imported", "in a function"])
def test_no_host_has_a_library_with_a_hashed_name(wheels, way):
    app = app_with(wheels, way, requires=(), needs=["libblas-86127935.so.3"])
    app.extension("app.other")
    assert not imports(wheels.roots, "app._core")
    fault = only_fault(app.root)
    assert (fault["severity"], fault["library"]) == ("error", "libblas-86127935.so.3")
    assert "host" not in fault["fix"] and not check(app.root)["assumed_libraries"]


@pytest.mark.parametrize("imports_dep", [True, False])
def test_hashed_library_that_a_required_wheel_also_has(wheels, imports_dep):
    name = "libblas-86127935.so.3"
    (dep := wheels.add("dep")).text("dep/__init__.py", "from . import core")
    dep.library(f"dep.libs/{name}")
    dep.extension("dep.core", needs=[name], runpath="$ORIGIN/../dep.libs")
    app = app_with(wheels, needs=[name])
    app.text("app/__init__.py", "import dep\n" * imports_dep + WAYS["imported"])
    assert imports(wheels.roots) == imports_dep
    fault = only_fault(*wheels.roots)
    assert fault["severity"] == "warning" and "The copy in dep 1.0" in fault["message"]
    assert commands.check(*wheels.roots, "--import=app")["ok"] == imports_dep


def test_date_in_a_librarys_version_is_no_hash(wheels):
    app = app_with(wheels, "in a function", requires=(), needs=["libsolver.so.20230125.0"])
    app.extension("app.other")
    assert only_fault(app.root)["severity"] == "warning"


def test_deleted_library_of_a_wheels_program(wheels):
    app = wheels.add("app")
    library = app.library("tools/libview.so.1")
    app.program("tools/view", "", needs=["libview.so.1"], runpath="$ORIGIN")
    library.unlink()
    fault = only_fault(app.root)
    assert (fault["distribution"], fault["needed_by"]) == ("app", "tools/view")


def test_one_lost_wheel_is_one_finding(wheels):
    app = app_with(wheels, needs=["libdep_core.so.1", "libdep_more.so.1"])
    app.extension("app.other", needs=["libdep_third.so.1"])
    fault = only_fault(app.root)
    assert len({fault["library"], *fault["also_missing"]}) == 3


def test_one_wheel_of_another_release_is_one_finding(wheels):
    app, dep = wheels.add("app", "dep"), wheels.add("dep", code=False)
    for name in ("one", "two"):
        dep.library(f"dep/lib/lib{name}.so.1", defines=[f"{name}_function_old"])
        app.extension(f"app.{name}", needs=[f"lib{name}.so.1"], calls=[f"{name}_function_new"])
    fault = only_fault(*wheels.roots)
    assert fault["severity"] == "error" and len(fault["symbols"]) == 2


def test_wheel_that_an_extra_asks_for(wheels):
    app = app_with(wheels, needs=["libapp.so"], requires=['app-cpu==1.0; extra == "cpu"'])
    fault = only_fault(app.root)
    assert fault["severity"] == "error" and "app-cpu" in fault["message"]
    assert "`app[cpu]`" in fault["fix"]


@pytest.mark.parametrize(
    ("way", "usual", "unknown"),
    [
        ("imported", "warning", "error"),
        ("in a function", "warning", "warning"),
        ("guarded", "note", "note"),
    ],
)
def test_library_that_nobody_has_promised(wheels, way, usual, unknown):
    for library, severity in (("libpq.so.5", usual), ("libgone.so.1", unknown)):
        app = app_with(wheels, way, requires=(), needs=[library])
        app.extension("app.other")
        assert check(app.root)["findings"][0]["severity"] == severity
        is_named = last_line(app.root).startswith(f"OK if the host has {library}")
        assert is_named == (severity == "warning")


def test_last_line_counts_what_was_not_checked(wheels):
    app = app_with(wheels, requires=(), needs=["libGL.so.1"], calls=["glFlush"])
    assert last_line(app.root).startswith("OK if the host has libGL.so.1:")
    assert "Not checked: the symbols that 1 file may" in last_line(app.root)


@pytest.mark.parametrize("symbol", ["dequantize_f32", "svc_train", "inflate_boxes", "inflate"])
def test_symbol_that_only_resembles_the_hosts(wheels, symbol):
    app = app_with(wheels, requires=(), calls=[symbol])
    assert symbol == "inflate" or not imports(wheels.roots)  # Some Pythons link zlib.
    assert only_fault(app.root)["symbols"] == [symbol]


def test_symbols_that_the_host_does_define(wheels):
    app = app_with(wheels, requires=(), needs=["libz.so.1"], calls=["zlibVersion"])
    flags = ("-shared", "-nostdlib", "-fno-builtin")
    app.extension("app.bare", calls=["gnu_get_libc_release", "_IO_list_lock"], flags=flags)
    assert imports(wheels.roots, "app.bare") and not faults(app.root)


@pytest.mark.parametrize("is_imported", [True, False])
def test_module_without_its_init_function(wheels, is_imported):
    app = wheels.add("app")
    opens = "import ctypes\nctypes.CDLL(__path__[0] + '/_core.abi3.so')"
    app.text("app/__init__.py", WAYS["imported"] if is_imported else opens)
    app.library("app/_core.abi3.so")
    assert imports(wheels.roots) != is_imported
    assert ["PyInit__core" in each["message"] for each in faults(app.root)] == [True] * is_imported


def test_plain_library_in_a_wheel_with_another_pythons_tag(tmp_path):
    app = Wheel(tmp_path / "app", "app", "1.0", tag="cp36-cp36m-linux_x86_64")
    app.text("app/__init__.py", "import ctypes\nctypes.CDLL(__path__[0] + '/libapp.so')")
    app.library("app/libapp.so")
    assert imports([app.root]) and not faults(app.root, "--python=3.11")


def test_two_builds_of_torch(stack, tmp_path):
    cpu = Wheel(tmp_path / "other-hub", "torch", "2.5.1+cpu")
    cpu.library("torch/lib/libtorch_cpu.so")
    for roots in ([cpu.root, *stack.roots], [*stack.roots, cpu.root]):
        (fault,) = (x for x in faults(*roots) if x["code"] == "duplicate-distribution")
        assert fault["severity"] == "error" and "torch 2.5.1+cpu" in fault["message"]


def test_torch_for_the_cpu_on_a_declared_gpu(wheels):
    wheels.add("torch").library("torch/lib/libtorch_cpu.so")
    assert not faults(*wheels.roots)
    fault = only_fault(*wheels.roots, "--gpu=H100")
    assert (fault["code"], fault["severity"]) == ("no-gpu-code", "error")
    assert "torch" in fault["message"] and "H100" in fault["message"]


def test_fix_has_the_settings_to_paste(wheels, tmp_path):
    app = app_with(wheels, requires=(), needs=["libgone.so.1"])
    pasted = only_fault(app.root)["fix"].rpartition(": ")[2]
    assert tomllib.loads(pasted) == {"host-libraries": ["libgone.so.1"]}
    (tmp_path / "torchld.toml").write_text(pasted)
    assert "if the host has libgone.so.1" in output(run_check(app.root, cwd=tmp_path))


def test_misspelt_code_in_a_waiver(wheels, tmp_path):
    (tmp_path / "torchld.toml").write_text('[[waivers]]\ncode = "missing-libary"\nreason = "x"')
    line = refusal(run_check(wheels.add("app").root, cwd=tmp_path))
    assert "torchld.toml" in line and 'did you mean "missing-library"' in line


def test_this_host_that_lacks_a_usual_library(wheels, tmp_path):
    app = app_with(wheels, requires=(), needs=["libpq.so.99"])
    assert not imports(wheels.roots) and check(app.root)["ok"]
    assert not check(app.root, "--host")["ok"]
    env = {"LD_LIBRARY_PATH": compile_elf(tmp_path / "host/libpq.so.99").parent}
    assert check(app.root, "--host", env=env)["ok"]


def test_live_imports_a_package_whose_python_does_not_tell(wheels):
    app = app_with(wheels, requires=(), calls=["gone"])
    app.text("app/__init__.py", "exec('from . import _' + 'eroc'[::-1])")
    assert not imports(wheels.roots) and check(app.root)["not_checked"] == {"imports": 1}
    fault = commands.only_fault(app.root, "--live")
    assert (fault["severity"], fault["symbols"]) == ("error", ["gone"])


def test_declared_image_that_lacks_a_usual_library(wheels, tmp_path):
    app = app_with(wheels, requires=(), needs=["libpq.so.5"])
    image = images.layout(tmp_path / "image", images.glibc())
    assert only_fault(app.root, "--image", image)["severity"] == "error"
