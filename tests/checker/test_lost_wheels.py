"""A lock that has lost a wheel, or has another release of it, in packages other than torch."""

import re

import pytest

from harness.commands import check, faults, imports, only_fault, torchld

CUDA_EXTRA = 'nvidia-cuda-runtime-cu12; extra == "with-cuda"'
ELSE_HELPER = "try:\n    import {}\nexcept ModuleNotFoundError:\n    pass\nelse:\n    import helper"


def opening(wheel, *libraries, **options):
    opens = [(name, f"f{number}") for number, name in enumerate(libraries)]
    wheel.extension(f"{wheel.root.name.replace('-', '_')}.core", opens=opens, **options)
    return wheel


def test_wheel_with_a_library_that_is_linked(wheels):
    app, _ = wheels.split()
    app.text("app/__init__.py", "from . import core")
    assert imports(wheels.roots) and not imports([app.root])
    fault = only_fault(app.root)
    assert fault["severity"] == "error" and fault["fix"].startswith("Add `dep`")


def test_wheel_with_another_release_of_that_library(wheels):
    app, dep = wheels.add("app", "dep>=2"), wheels.add("dep", code=False)
    app.text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libdep.so.2"])
    dep.library("dep/lib/libdep.so.1")
    assert not imports(wheels.roots)
    fault = only_fault(*wheels.roots)
    assert fault["severity"] == "error" and fault["fix"].startswith("Pin `dep>=2`")


@pytest.mark.parametrize(
    ("code", "severity"),
    [
        ("import helper", "error"),
        ("try:\n    import helper\nexcept ImportError:\n    pass", "warning"),
        ("def later():\n    import helper", "warning"),
        (ELSE_HELPER.format("absent"), "warning"),
        (ELSE_HELPER.format("app.api"), "error"),
    ],
)
def test_wheel_with_a_module_that_is_imported(wheels, code, severity):
    app = wheels.add("app", "the-helper>=1")
    app.text("app/__init__.py", code)
    app.extension("app.core")
    assert imports(wheels.roots) == (severity == "warning")
    fault = only_fault(app.root)
    assert (fault["code"], fault["severity"]) == ("unmet-requirement", severity)
    assert "`the-helper>=1`" in fault["fix"]


@pytest.mark.parametrize(
    ("line", "severity"), [("import helper", "error"), ("cimport helper", "warning")]
)
def test_wheel_with_a_module_that_cython_imports(wheels, line, severity):
    app = wheels.add("app", "helper")
    app.text("app/__init__.py", "from . import core")
    app.text("app/core.pyx", f"import cython\n{line}\ncdef int count = 0")
    app.extension("app.core")
    assert only_fault(app.root)["severity"] == severity


def test_wheel_with_a_part_of_the_same_package(wheels):
    app, core = wheels.add("app", "app-core"), wheels.add("app-core", code=False)
    spread = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)"
    app.text("app/__init__.py", f"{spread}\nimport app.core")
    core.extension("app.core")
    assert imports(wheels.roots) and not faults(*wheels.roots) and not imports([app.root])
    assert only_fault(app.root)["severity"] == "error"


def test_wheel_with_a_c_interface_that_a_module_imports(wheels):
    app = wheels.add("app", "helper")
    app.text("app/__init__.py", "from . import core")
    source = """
    __attribute__((constructor)) static void start(void) { PyCapsule_Import("helper._C_API", 0); }
    """
    app.extension("app.core", source=source)
    assert not imports(wheels.roots)
    assert only_fault(app.root)["severity"] == "error"


@pytest.mark.parametrize("at_start", [True, False])
def test_native_import_of_a_lost_wheel_is_undecided(wheels, tmp_path, at_start):
    app = wheels.add("app", "helper", "unnamed")
    app.text("app/__init__.py", "from . import core")
    when = "__attribute__((constructor))" * at_start
    app.extension("app.core", source=when + ' void use(void) { PyImport_ImportModule("helper"); }')
    assert imports(wheels.roots) != at_start
    done = torchld("check", app.root)
    assert done.returncode == 2 and "Add `helper`" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("UNDECIDED: 0 errors, 2 warnings")
    assert check(app.root)["not_checked"] == {"imports": 1}
    assert torchld("check", "--live", app.root).returncode == int(at_start)
    assert check(app.root, wheels.add("helper").root)["ok"]
    (tmp_path / "torchld.toml").write_text(re.search(r"waivers = .*", done.stdout)[0])
    assert check(app.root, cwd=tmp_path)["ok"]


def test_wheel_with_a_library_that_python_opens(wheels):
    app, dep = wheels.add("app", "nvidia-speed-cu12"), wheels.add("nvidia-speed-cu12", code=False)
    app.text("app/__init__.py", "import ctypes\nctypes.CDLL('libspeed.so.1')")
    dep.library("nvidia/speed/lib/libspeed.so.1")
    assert imports(wheels.roots) and not faults(*wheels.roots) and not imports([app.root])
    fault = only_fault(app.root)
    assert fault["severity"] == "error" and fault["fix"].startswith("Add `nvidia-speed-cu12`")


def test_wheel_that_is_named_like_a_locked_one(wheels):
    app = wheels.add("app", "pool==1.0")
    pool, libpool = wheels.add("pool", "libpool==1.0"), wheels.add("libpool", code=False)
    app.text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libpool.so"])
    libpool.library("libpool/lib64/libpool.so")
    assert imports(wheels.roots) and not imports([app.root, pool.root])
    fault = only_fault(app.root, pool.root)
    assert fault["severity"] == "error" and fault["fix"].startswith("Add `libpool==1.0`")


@pytest.mark.parametrize("requires", [[], ["nvidia-nvtiff-cu12"]])
def test_cuda_that_a_plugin_opens_as_it_is_imported(wheels, tmp_path, requires):
    app, dep = (
        wheels.add("app-cu12", *requires, code=False),
        wheels.add("nvidia-nvtiff-cu12", code=False),
    )
    load = "ctypes.CDLL('libnvtiff.so.0')"
    app.text("app/__init__.py", f"import ctypes\n{load}")
    app.extension("app.core")
    dep.library("nvidia/nvtiff/lib/libnvtiff.so.0")
    assert imports(wheels.roots) and not faults(*wheels.roots) and not imports([app.root])
    fault = only_fault(app.root)
    assert fault["severity"] == "error" and fault["fix"].startswith("Add `nvidia-nvtiff-cu12`")
    for entry in ["nvidia-*", *["libnvtiff.so.0"] * (not requires)]:
        (tmp_path / "host.toml").write_text(f"host-libraries = [{entry!r}]")
        assert check(app.root, "--settings", tmp_path / "host.toml")["ok"]
    app.text("app/__init__.py", f"import ctypes\ntry:\n    {load}\nexcept OSError:\n    pass")
    assert imports([app.root]) and check(app.root)["ok"]


def test_wheel_with_symbols_that_no_link_shows(wheels):
    app = wheels.add("app", "engine")
    app.text("app/__init__.py", "from . import core")
    app.extension("app.core", calls=["start_engine"])
    assert not imports(wheels.roots)
    fault = only_fault(app.root)
    assert fault["code"] == "missing-symbol" and fault["fix"].startswith("Add `engine`")


def test_deleted_module_that_an_optional_plugin_links(wheels):
    app = wheels.add("app")
    app.text("app/__init__.py", "from . import libcore")
    core = app.extension("app.libcore", suffix=".so")
    app.library("app/plugins/libsample.so", needs=["libcore.so"], runpath="$ORIGIN/..")
    assert imports(wheels.roots) and not faults(*wheels.roots)
    core.unlink()
    assert not imports(wheels.roots)
    (finding,) = check(*wheels.roots)["findings"]
    assert (finding["severity"], finding["library"]) == ("error", "libcore.so")


@pytest.mark.parametrize("count", [1, 3, 6])
def test_each_lost_wheel_is_one_error(wheels, count):
    names = [f"helper{number}" for number in range(count)]
    app = wheels.add("app", *names)
    app.text("app/__init__.py", f"import {', '.join(names)}")
    app.extension("app.core")
    assert not imports(wheels.roots)
    assert [each["severity"] for each in faults(app.root)] == ["error"] * count


def test_library_that_is_opened_by_name(wheels):
    app = opening(wheels.add("app"), "libcublas.so.12")
    assert [each["severity"] for each in check(app.root)["findings"]] == ["note"]
    wheels.add("nvidia-cublas", code=False).library("nvidia/cu13/lib/libcublas.so.13")
    fault = only_fault(*wheels.roots)
    assert fault["severity"] == "warning" and "libcublas.so.13" in fault["message"]
    assert "nvidia-cublas-cu12" in fault["fix"]
    opening(app, "libcublas.so.12", "libcublas.so.13")
    assert not faults(*wheels.roots)


@pytest.mark.parametrize("way", ["links", "opens"])
def test_plugin_that_lost_its_cuda(wheels, way):
    plugin = wheels.add("speed-cuda12", CUDA_EXTRA, code=False)
    guarded = "try:\n    from . import core\nexcept ImportError:\n    pass"
    plugin.text("speed_cuda12/__init__.py", guarded)
    if way == "links":
        opening(plugin, needs=["libcudart.so.12"])
    else:
        opening(plugin, "libcudart.so.12")
    assert imports(wheels.roots, "speed_cuda12")
    fault = only_fault(*wheels.roots)
    assert fault["severity"] == "error" and "`speed-cuda12[with-cuda]`" in fault["fix"]
    wheels.add("nvidia-cuda-runtime-cu12", code=False).library("nvidia/rt/lib/libcudart.so.12")
    assert not faults(*wheels.roots)


@pytest.mark.parametrize(
    ("library", "pin"),
    [
        ("libcudnn.so.8", "nvidia-cudnn-cu12<9"),
        ("libnppicc.so.12", "nvidia-npp-cu12"),
        ("libcublasmp.so.0", "nvidia-cublasmp-cu12"),
        ("libnvToolsExt.so.1", "nvidia-nvtx-cu12<12.9"),
    ],
)
def test_pin_that_has_the_library(wheels, library, pin):
    wheels.add("app").extension("app.core", needs=[library])
    assert f"`{pin}`" in only_fault(*wheels.roots)["fix"]


def test_rest_of_a_try_block_after_an_absent_import(wheels):
    app = wheels.add("app")
    code = "try:\n    import helper\n    from . import core\nexcept ModuleNotFoundError:\n    pass"
    app.text("app/__init__.py", code)
    app.extension("app.core", needs=["libgone.so.1"])
    assert imports(wheels.roots) and not faults(app.root)
    wheels.add("helper")
    assert not imports(wheels.roots) and only_fault(*wheels.roots)["severity"] == "error"
