"""A check imports the wheels, and requires what the program imports. The oracle is to run it."""

import shutil
from pathlib import Path

import pytest

from harness import bazel, images, tools
from harness.commands import check, only_error, output, run
from harness.small import Wheels

BUILD = """
load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_runtime", "py_runtime_pair")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary", "py_torch_test", "torch_check_test")

[
    py_library(name = name, data = glob(["wheels/%s/**" % name]), imports = ["wheels/" + name])
    for name in ("wrapper", "only_39")
]

genrule(name = "generate", outs = ["src/made/schema.py"], cmd = "echo 'import wrapper' > $@")

py_library(
    name = "library",
    srcs = ["src/made/schema.py", "src/written.py"],
    data = ["src/assets/logo.txt"],
    imports = ["src"],
    deps = [":wrapper"],
)

py_library(name = "helper", srcs = ["helper.py"])

py_library(name = "serving", srcs = ["serving.py"])

py_torch_binary(
    name = "healthy",
    srcs = ["healthy.py", "unused.py"],
    deps = [":helper", ":library", "@rules_python//python/runfiles"],
)

py_torch_binary(name = "unlinked", main_module = "made.schema", deps = [":library"])

py_torch_binary(name = "submodule", srcs = ["submodule.py"], deps = [":wrapper"])

py_torch_binary(
    name = "only_read",
    srcs = ["submodule.py"],
    live = False,
    main = "submodule.py",
    deps = [":wrapper"],
)

py_torch_test(name = "test", srcs = ["submodule.py"], main = "submodule.py", deps = [":wrapper"])

py_torch_binary(name = "undeclared", srcs = ["undeclared.py"], deps = [":serving"])

py_torch_binary(name = "by_module", main_module = "importing.serving", deps = [":serving"])

py_binary(name = "plain", srcs = ["undeclared.py"], main = "undeclared.py", deps = [":serving"])

py_torch_test(name = "other_source", srcs = ["other_source.py", "unused.py"])

torch_check_test(name = "of_others", targets = [":plain", ":serving"], live = False)

torch_check_test(name = "in_slim_image", targets = [":healthy"], image = "slim.tar")

torch_check_test(name = "no_python", targets = [":healthy"], image = "glibc.tar", live = True)

py_torch_binary(name = "old", srcs = ["old.py"], deps = [":only_39"])

# Only targets get this toolchain, since Bazel builds its tools, such as the checker, with `-c opt`.
config_setting(name = "debug", values = {"compilation_mode": "dbg"})

py_runtime(
    name = "runtime",
    files = glob(["python/lib/*.so*", "python/lib/python3.9/**"], ["**/*.pyc", "**/site-*/**"]),
    interpreter = "python/bin/python3.9",
    python_version = "PY3",
)

py_runtime_pair(name = "pair", py3_runtime = ":runtime")

toolchain(
    name = "python_39",
    target_settings = [":debug"],
    toolchain = ":pair",
    toolchain_type = "@rules_python//python:toolchain_type",
)
"""
WITH_PYTHON_VERSION = """
config_setting(
    name = "version",
    flag_values = {"@rules_python//python/config_settings:python_version": "3.9"},
)

toolchain(
    name = "by_version",
    target_settings = [":version"],
    toolchain = ":pair",
    toolchain_type = "@rules_python//python:toolchain_type",
)

py_torch_binary(name = "new", main_module = "only_39", deps = [":only_39"], python_version = "3.9")

torch_check_test(name = "two_versions", targets = [":new", ":old"])
"""
SOURCES = {
    "healthy.py": """
import assets, torchld, written
from importing import helper
from made import schema
from python.runfiles import runfiles
""",
    "helper.py": "import json",
    "src/written.py": "try:\n    import absent\nexcept ImportError:\n    pass",
    "src/assets/logo.txt": "",
    "unused.py": "import uvicorn",
    "submodule.py": "import wrapper.extra",
    "serving.py": "import uvicorn",
    "undeclared.py": "from importing import serving",
    "other_source.py": "",
    "old.py": "import only_39",
}
# The names of the libraries are in data files, so that no reading of the wheel can find them.
OPENS = "import ctypes, pathlib\nctypes.CDLL((pathlib.Path(__file__).parent / {!r}).read_text())"
OF_THE_HOST, OF_NO_HOST = "libgomp.so.1", "libgone-0123abcd.so.1"
NOTHING_IMPORTED = "Nothing was imported, because the check was told only to read"


@pytest.fixture(scope="module", autouse=True)
def package(workspace):
    wheels = Wheels(folder := workspace.folder / "importing")
    wrapper = wheels.add("wrapper")
    wrapper.text("wrapper/__init__.py", OPENS.format("names/29.txt"))
    for number in range(30):  # So many files of a kind travel in an archive.
        wrapper.text(f"wrapper/names/{number}.txt", OF_THE_HOST)
    wrapper.text("wrapper/extra.py", OPENS.format("extra.name"))
    wrapper.text("wrapper/extra.name", OF_NO_HOST)
    crash = "import ctypes, os, sys\nif sys.version_info[:2] != (3, 9):\n    os.abort()"
    wheels.add("only_39").text("only_39/__init__.py", crash)
    images.root_folder(folder, {"BUILD.bazel": BUILD, **SOURCES})
    prefix = tools.conda("python-3.9", "60 MB", "python=3.9")
    tools.run("cp", "-al", prefix, folder / "python")
    images.base_for_bazel(folder / "slim.tar")
    (folder / "glibc.tar").write_bytes(images.layer(images.glibc()))
    yield
    shutil.rmtree(folder)


def checked(workspace, name, *flags):
    """Return the status of a check, and its log with each run of white space as one space."""
    status, log = workspace.test(*flags, f"//importing:{name}")
    return status, " ".join(log.split())


def built(workspace, name, *flags):
    workspace.must("build", *flags, f"//importing:{name}")
    return workspace.folder / "bazel-bin/importing" / name


def test_own_modules_of_every_kind_are_found_and_the_result_is_cached(workspace):
    output(run(program := built(workspace, "healthy")))
    status, log = checked(workspace, "healthy.check")
    assert status == 0 and "0 notes. Imported 1 wheel." in log and "linux-sandbox" in log, log
    assert "(cached) PASSED" in checked(workspace, "healthy.check")[1]
    assert "names/29.txt" not in Path(f"{program}.check.runfiles_manifest").read_text()
    report = check(program)
    assert report["ok"] and report["imports"]["imported"] == ["wrapper"]


def test_only_an_import_sees_that_the_programs_submodule_fails(workspace):
    assert OF_NO_HOST in run(program := built(workspace, "submodule")).stderr
    status, log = checked(workspace, "submodule.check")
    assert status == 3 and f"`import wrapper.extra` needs {OF_NO_HOST}" in log, log
    assert only_error(program)["library"] == OF_NO_HOST


@pytest.mark.parametrize("name", ["only_read", "test"])
def test_check_that_only_reads_says_so(workspace, name):
    status, log = checked(workspace, f"{name}.check")
    assert status == 0 and NOTHING_IMPORTED in log, log


def test_build_and_audit_import_nothing(workspace):
    workspace.must("build", "//importing:submodule.check")
    program = built(workspace, "submodule", *bazel.AUDIT)
    assert NOTHING_IMPORTED in " ".join(Path(f"{program}.torchld-audit.txt").read_text().split())


@pytest.mark.parametrize(
    ("name", "count"),
    [("undeclared.check", 1), ("by_module.check", 1), ("other_source.check", 1), ("of_others", 2)],
)
def test_module_that_is_missing_from_deps(workspace, name, count):
    status, log = checked(workspace, name)
    assert status == 3 and log.count("error[missing-module]") == count, log
    assert "Add the target that has `uvicorn` to the `deps`" in log


@pytest.mark.parametrize("name", ["undeclared", "by_module", "plain"])
def test_command_finds_the_main_of_a_built_program(workspace, name):
    assert "No module named 'uvicorn'" in run(program := built(workspace, name)).stderr
    assert "serving.py imports uvicorn" in only_error(program)["message"]


@pytest.mark.parametrize("form", ["manifest", "tar", "zip"])
def test_command_finds_the_main_in_other_forms(workspace, tmp_path, form):
    def shipped(name):
        program = built(workspace, name, *["--build_python_zip"] * (form == "zip"))
        if form == "tar":
            tar = tmp_path / f"{name}.tar"
            tools.run("tar", "-chf", tar, "-C", program.parent, name, f"{name}.runfiles")
            return tar
        if form == "manifest":  # As with --nobuild_runfile_links.
            shutil.copy(f"{program}.runfiles_manifest", tmp_path)
            return shutil.copy(program, tmp_path)
        return f"{program}.zip"

    report = check(shipped("healthy"))
    assert report["ok"] and report["imports"]["imported"] == ["wrapper"]
    assert only_error(shipped("undeclared"))["code"] == "missing-module"


def test_import_runs_in_the_image(workspace):
    status, log = checked(workspace, "in_slim_image")
    assert status == 3 and OF_THE_HOST in log and "apt-get install libgomp1" in log, log
    status, log = checked(workspace, "no_python")
    assert status == 3 and "nothing can be imported, because the image has no Python" in log, log


def test_import_runs_where_namespaces_are_forbidden(workspace):
    tools.system_packages({"bwrap": "bubblewrap"})
    under = "--run_under=bwrap --dev-bind / / --unshare-user --disable-userns"
    status, log = checked(workspace, "submodule.check", under)
    assert status == 3 and f"`import wrapper.extra` needs {OF_NO_HOST}" in log, log
    status, log = checked(workspace, "in_slim_image", under)
    assert status == 0 and "Nothing was imported, because this machine forbids" in log, log


def test_import_takes_the_targets_own_python(workspace):
    status, log = checked(workspace, "old.check")
    assert status == 3 and "error[live-crash]" in log, log
    flags = ["--compilation_mode=dbg", "--extra_toolchains=//importing:python_39"]
    status, log = checked(workspace, "old.check", *flags)
    assert status == 0 and "Imported 1 wheel." in log, log
    output(run(program := built(workspace, "old", *flags)))
    assert check(program)["imports"]["imported"] == ["only-39"]


@pytest.mark.skipif(not bazel.OTHER, reason="rules_python 0.22.1 has no such python_version")
def test_each_target_is_imported_with_its_python_version(workspace):
    with (workspace.folder / "importing/BUILD.bazel").open("a") as file:
        file.write(WITH_PYTHON_VERSION)
    _, log = checked(workspace, "two_versions", "--extra_toolchains=//importing:by_version")
    with_39, _, with_default = log.partition("//importing:old Checked")
    assert "Imported 1 wheel." in with_39 and "error[live-crash]" in with_default, log


def test_program_and_check_work_with_no_runfiles_tree_from_the_build(workspace):
    flag = "--nobuild_runfile_links"
    program = built(workspace, "unlinked", flag)
    assert not Path(f"{program}.runfiles/_main/importing/src/made/schema.py").exists()
    assert check(program)["imports"]["imported"] == ["wrapper"]
    for strategy in ("sandboxed", "local"):
        flags = [flag, f"--strategy=TestRunner={strategy}", "--nocache_test_results"]
        status, log = checked(workspace, "unlinked.check", *flags)
        assert status == 0 and "Imported 1 wheel." in log, log
    workspace.must("run", flag, "//importing:unlinked")
