"""`--no-launcher` and `--host`, and what `--no-live` leaves alone."""

import sys

from harness.commands import (
    assert_fails_to_load,
    check,
    faults,
    launched,
    only_fault,
    output,
    plain,
    run,
)


def on_load(statement):
    return f"#include <stdio.h>\n__attribute__((constructor)) void on_load(void) {{ {statement}; }}"


def test_reading_opens_no_host_library_and_runs_no_inspected_code(stack, tmp_path):
    ran = tmp_path / "ran"
    (ops := stack.wheel("ops")).extension("ops.core", source=on_load(f'fopen("{ran}", "w")'))
    ops.text("ops/__init__.py", "from . import core")
    spy = f"""
import sys, torchld
sys.addaudithook(lambda event, args: event in ("open", "ctypes.dlopen") and print(args[0]))
assert torchld.check(*{list(map(str, stack.roots))}, live=False)
"""
    opened = output(
        run(sys.executable, "-c", spy, env={"LD_LIBRARY_PATH": stack.folder / "foreign"})
    )
    libraries = [path for path in opened.splitlines() if ".so" in path]
    assert libraries and all(path.startswith(str(stack.folder / "wheels")) for path in libraries)
    assert not ran.exists()


def test_no_launcher_is_green_on_a_flat_install(stack):
    assert not faults(stack.flat(), "--no-launcher", "--live")


def test_no_launcher_names_the_host_library_that_breaks_a_load(stack):
    site, env = stack.flat(), {"LD_LIBRARY_PATH": stack.host("libnvJitLink.so.12")}
    assert plain([site], "-c", "import torch", env=env).returncode
    assert not faults(site, env=env)
    fault = only_fault(site, "--no-launcher", env=env)
    assert (fault["severity"], fault["library"]) == ("error", "libnvJitLink.so.12")
    assert f"{stack.host()}/libnvJitLink.so.12, reached through LD_LIBRARY_PATH" in fault["message"]


def test_no_launcher_warns_of_a_host_library_that_loads(stack):
    env = {"LD_LIBRARY_PATH": stack.host("libcudnn_ops.so.9")}
    fault = only_fault(stack.flat(), "--no-launcher", env=env)
    assert (fault["code"], fault["severity"]) == ("host-library", "warning")


def test_no_launcher_on_split_wheels_points_to_the_launcher(stack):
    found = faults(*stack.roots, "--no-launcher")
    assert found and all("torchld run" in fault["fix"] for fault in found)


def test_live_is_green_with_each_strategy(stack, strategy):
    env = {"LD_LIBRARY_PATH": stack.folder / "foreign"}
    assert not faults(*stack.roots, "--live", f"--strategy={strategy}", env=env)


def test_library_that_its_package_opens_globally_is_assumed_by_both_checks(stack):
    runtime = stack.wheel("runtime")
    runtime.library("runtime/libshared.so", defines=["get_host"])
    runtime.extension("runtime.provider", calls=["get_host"])
    assert_fails_to_load(stack.roots, "undefined symbol: get_host", "import runtime.provider")
    assert only_fault(*stack.roots)["symbols"] == ["get_host"]
    opener = "import ctypes; ctypes.CDLL(__path__[0] + '/libshared.so', ctypes.RTLD_GLOBAL)"
    runtime.text("runtime/__init__.py", f"try:\n    {opener}\nexcept OSError:\n    pass")
    output(launched(stack.roots, "-c", "import runtime.provider"))
    assert not faults(*stack.roots, "--live")
    stack.file("libshared.so").unlink()
    deleted, undefined = faults(*stack.roots, "--live")
    assert (deleted["library"], undefined["symbols"]) == ("libshared.so", ["get_host"])


def test_import_on_this_host_sees_that_the_launcher_refuses_ld_preload(stack):
    env = {"LD_PRELOAD": stack.host("libnccl.so.2") / "libnccl.so.2"}
    assert not faults(*stack.roots, env=env)
    report = check(*stack.roots, "--host", "--gpu=H100", "--driver=580", env=env)
    assert not report["ok"] and "torch" in report["imports"]["not_imported"]
    assert any("LD_PRELOAD" in each["message"] for each in report["findings"])


def test_import_compares_what_was_mapped(wheels):
    """A package's own copy of a common library loses to one that is loaded already."""
    (app := wheels.add("app")).library("app/libdep.so.1")
    app.text("app/__init__.py", "import ctypes; ctypes.CDLL('libdep.so.1'); from . import core")
    app.extension("app.core", needs=["libdep.so.1"], rpath="$ORIGIN")
    fault = only_fault(*wheels.roots, "--no-launcher", env=wheels.host())
    assert (fault["code"], fault["library"]) == ("live-mismatch", "libdep.so.1")
