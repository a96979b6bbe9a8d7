"""Changing `py_binary` to `py_torch_binary` breaks nothing, in repositories of other kinds."""

import shutil
from pathlib import Path

import packaging
import pytest

from harness import bazel, tools, wheel
from harness.small import Wheels

BUILD = """
load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary", "py_torch_test")

[
    py_library(name = name, data = glob(["wheels/%s/**" % name]), imports = ["wheels/" + name])
    for name in ("app", "dep")
]

py_torch_binary(name = "whole", srcs = ["job.py"], main = "job.py", deps = [":app", ":dep"])

py_torch_binary(name = "lossy", srcs = ["job.py"], main = "job.py", deps = [":app"])
"""
JOB = """
import multiprocessing

def work(_):
    from app import core
    return "loaded"

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("the child has", *pool.map(work, [0]))
"""


@pytest.fixture(scope="module")
def folders(module_folder):
    """A workspace and its output base. The tests share them, so that Bazel's server starts once."""
    folder, output_base = module_folder("drop-in"), module_folder("drop-in-output")
    with bazel.Workspace(folder, folder, output_base):
        yield folder, output_base


@pytest.fixture
def user(folders):
    """A repository with two wheels checked in, and none from pip."""
    folder, output_base = folders
    # Empty the folder but keep it, because the running Bazel server uses it.
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    app, _ = Wheels(folder).split()
    app.text("app/__init__.py", "from . import core")
    (folder / "requirements_lock.txt").touch()
    (folder / "BUILD.bazel").write_text(BUILD)
    (folder / "job.py").write_text(JOB)
    return bazel.Workspace(folder, folder, output_base)


def append(workspace, name, text):
    with (workspace.folder / name).open("a") as file:
        file.write(text + "\n")


def assert_checks_work(workspace, *flags):
    status, log = workspace.test(*flags, "//:whole.check")
    assert status == 0 and "OK: 0 errors" in log, log
    status, log = workspace.test(*flags, "//:lossy.check")
    assert status == 3 and "error[missing-library]: libdep.so.1" in log, log


def test_no_python_or_pip_of_the_host_is_used(user, module_folder):
    programs = module_folder("bin")
    for program in Path("/usr/bin").iterdir():
        if not program.name.startswith(("python", "pip")):
            (programs / program.name).symlink_to(program)
    user.env |= {"PATH": str(programs), "PIP_REQUIRE_VIRTUALENV": "1", "PIP_CONSTRAINT": "/absent"}
    user.must("query", "deps(//:whole)")
    user.must("build", "//...")
    assert_checks_work(user)


def test_the_user_supplies_the_checkers_dependencies(user):
    shutil.copytree(Path(packaging.__file__).parent, user.folder / "own/packaging")
    library = 'py_library(name = "{}", srcs = glob(["own/**/*.py"])[:{}], imports = ["own"], {})'
    public = 'visibility = ["//visibility:public"]'
    append(user, "BUILD.bazel", library.format("packaging", "None", public))
    append(user, "BUILD.bazel", library.format("nothing", "0", public))
    append(
        user,
        "MODULE.bazel",
        'ld = use_extension("@rules_pytorch//rules:extensions.bzl", "torchld")',
    )
    append(user, "MODULE.bazel", 'ld.checker(deps = ["//:nothing"])')
    status, log = user.test("//:whole.check")
    assert status and "the `deps` of `torchld.checker` lack packaging" in log, log
    append(user, "MODULE.bazel", 'ld.checker(deps = ["//:packaging"])')
    assert_checks_work(user)
    fetched = Path(user.logged("info", "output_base")[1].split()[-1], "external")
    (repository,) = fetched.glob("[!@]*torchld_checker_deps")
    assert not (repository / "lib").exists()


ARM = """
platform(name = "arm", constraint_values = ["@platforms//os:linux", "@platforms//cpu:aarch64"])

# rules_python asks for a C++ toolchain, and runs none.
toolchain(
    name = "any_cc",
    toolchain = "@local_config_cc//:cc-compiler-armeabi-v7a",
    toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
)
"""


def test_this_machine_checks_a_target_of_another(user):
    append(user, "BUILD.bazel", ARM)
    extension = 'use_extension("@rules_cc//cc:extensions.bzl", "cc_configure_extension")'
    append(user, "MODULE.bazel", f'use_repo({extension}, "local_config_cc")')
    flags = ["--platforms=//:arm", "--extra_toolchains=//:any_cc"]
    status, log = user.test(*flags, "//:whole.check")
    assert status == 3 and "Lock or build it for linux_aarch64" in log, log
    for file in user.folder.glob("wheels/*/**/*.so*"):
        wheel.set_machine(file, 183)
    for file in user.folder.glob("wheels/*/**/*x86_64*"):
        file.rename(file.with_name(file.name.replace("x86_64", "aarch64")))
    for file in user.folder.glob("wheels/*/*.dist-info/*"):
        file.write_text(file.read_text().replace("x86_64", "aarch64"))
    user.must("build", *flags, "//...")
    assert_checks_work(user, *flags)
    log = user.test(*flags, "//:whole.check")[1]
    assert "_aarch64" in log and "Nothing was imported, because the wheels are for aarch64" in log
    append(user, "torchld.toml", 'platform = "manylinux_2_28_x86_64"')
    append(user, "BUILD.bazel", 'exports_files(["torchld.toml"])')
    settings = "--@rules_pytorch//rules:settings=//:torchld.toml"
    status, log = user.test(*flags, settings, "//:whole.check")
    assert status == 3 and "built for linux_aarch64, but is to be checked for the platform" in log


# In place of the validator of rules_python 2.3, which needs a newer Bazel than the tests have.
VALIDATOR = """
import sys

options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "main()" not in open(options["--src"]).read():
    sys.exit("{--label} will not run any tests: {--src_name!r}".format_map(options))
open(options["--output"], "w").close()
"""
FLAG = """
load("@bazel_skylib//rules:common_settings.bzl", flag = "string_flag")

flag(
    name = "validate_test_main",
    build_setting_default = "auto",
    visibility = ["//visibility:public"],
)
"""


def add_validator(user, rules):
    shutil.copytree(bazel.modules() / "rules_python", rules)
    (rules / "python/private/py_test_main_validator.py").write_text(VALIDATOR)
    group = 'name = "py_test_main_validator", srcs = ["py_test_main_validator.py"]'
    group = f'filegroup({group}, visibility = ["//visibility:public"])'
    append(user, rules / "python/private/BUILD.bazel", group)
    append(user, rules / "python/config_settings/BUILD.bazel", FLAG)
    append(user, "offline.bazelrc", f"common --override_module=rules_python={rules}")


def test_validate_test_main_sees_the_real_main(user, module_folder):
    if not bazel.OTHER:
        add_validator(user, module_folder("modules") / "rules_python")
    for name, text in {"inert": "def unused(): pass", "active": "def main(): pass\nmain()"}.items():
        append(user, f"{name}.py", text)
        append(user, "BUILD.bazel", f'py_torch_test(name = "{name}", srcs = ["{name}.py"])')
    enabled = "--@rules_python//python/config_settings:validate_test_main=enabled"
    user.must("test", "//:inert")
    user.must("test", enabled, "//:active")
    status, log = user.test(enabled, "//:inert")
    assert status == 1 and "//:inert will not run any tests" in log and "'inert.py'" in log, log


OTHER_RULES = """
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary")
load(":rules_py.bzl", "py_library", "py_venv_exec")

[
    py_library(name = name, data = glob(["wheels/%s/**" % name]), imports = ["wheels/" + name])
    for name in ("app", "dep")
]

DEP = {":dep": "dep"}

py_venv_exec(name = "plain", srcs = ["job.py"], main = "job.py", resolutions = DEP, deps = [":app"])

[
    py_torch_binary(
        name = name,
        srcs = ["job.py"],
        main = "job.py",
        py_rule = py_venv_exec,
        resolutions = resolutions,
        deps = [":app"],
    )
    for name, resolutions in {"whole": DEP, "lossy": {}}.items()
]
"""


def test_rules_like_those_of_rules_py(user):
    shutil.copy(tools.REPOSITORY / "tests/bazel/rules_py.bzl.in", user.folder / "rules_py.bzl")
    (user.folder / "BUILD.bazel").write_text(OTHER_RULES)
    status, log = user.logged("run", "//:plain")
    assert status and "libdep.so.1: cannot open" in log, log
    status, log = user.logged("run", "//:whole")
    assert status == 0 and "the child has loaded" in log, log
    assert_checks_work(user)
