"""`--no-launcher` and `--live`, and what the default leaves alone."""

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
from harness.wheel import compile_elf


def on_load(statement):
    return f"#include <stdio.h>\n__attribute__((constructor)) void on_load(void) {{ {statement}; }}"


def test_default_opens_no_host_library_and_runs_no_inspected_code(stack, tmp_path):
    ran = tmp_path / "ran"
    stack.wheel("ops").library(
        "ops/ops.so", needs=["libc10.so"], source=on_load(f'fopen("{ran}", "w")')
    )
    spy = f"""
import sys, torchld
sys.addaudithook(lambda event, args: event in ("open", "ctypes.dlopen") and print(args[0]))
assert torchld.check(*{list(map(str, stack.roots))})
"""
    opened = output(
        run(sys.executable, "-c", spy, env={"LD_LIBRARY_PATH": stack.folder / "foreign"})
    )
    libraries = [path for path in opened.splitlines() if ".so" in path]
    assert libraries and all(path.startswith(str(stack.folder / "wheels")) for path in libraries)
    assert not ran.exists()
    assert check(*stack.roots, "--live")["ok"] and ran.exists()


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


def test_live_survives_a_crash_and_a_hang(stack):
    stack.wheel("crash").library("crash/libcrash.so", source=on_load("*(volatile int *)0 = 0"))
    stack.wheel("hang").library("hang/libhang.so", needs=["libc10.so"], source=on_load("for (;;)"))
    assert not faults(*stack.roots)
    found = faults(*stack.roots, "--live", "--timeout=5")
    assert [(f["code"], f["severity"], f["library"]) for f in found] == [
        ("live-timeout", "error", "libhang.so"),
        ("live-crash", "warning", "libcrash.so"),
    ]
    assert "Segmentation fault" in found[1]["message"]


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


def test_live_finds_that_an_allowed_host_library_is_not_there(stack, tmp_path):
    stack.wheel("ops").library("ops/ops.so", needs=["libc10.so", "libsite.so.1"])
    (tmp_path / "torchld.toml").write_text('host-libraries = ["libsite.so.1"]')
    assert not faults(*stack.roots, cwd=tmp_path)
    assert only_fault(*stack.roots, "--live", cwd=tmp_path)["code"] == "live-failure"
    env = {"LD_LIBRARY_PATH": compile_elf(tmp_path / "host/libsite.so.1").parent}
    assert not faults(*stack.roots, "--live", cwd=tmp_path, env=env)


def test_live_sees_that_the_launcher_refuses_ld_preload(stack):
    env = {"LD_PRELOAD": stack.host("libnccl.so.2") / "libnccl.so.2"}
    fault = only_fault(*stack.roots, "--live", env=env)
    assert fault["code"] == "live-failure" and "LD_PRELOAD" in fault["message"]


def test_live_compares_what_was_mapped(wheels):
    """A package's own copy of a common library loses to one that is loaded already."""
    (app := wheels.add("app")).library("app/libdep.so.1")
    app.text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libdep.so.1"], runpath="$ORIGIN")
    env = {"LD_PRELOAD": wheels.host()["LD_LIBRARY_PATH"] / "libdep.so.1"}
    fault = only_fault(*wheels.roots, "--live", env=env)
    assert (fault["code"], fault["library"]) == ("live-mismatch", "libdep.so.1")
