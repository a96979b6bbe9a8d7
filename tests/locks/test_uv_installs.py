"""Which installs a `uv.lock` has, and what each of them holds."""

import json

from harness import fat_binaries
from harness.commands import output, refusal
from harness.index import faults
from harness.lock_tools import member, uv_lock
from harness.wheel import Wheel, pack

WORKSPACE = '[tool.uv.workspace]\nmembers = ["a", "b"]\n'


def verdicts(report):
    return {x["checked"].partition(" with")[0]: x["ok"] for x in report["installs"]}


def test_member_does_not_hide_what_the_root_lacks(index):
    index.add("plugin", needs=["libdep.so.1"])
    member(index, "a", "dep", "plugin")
    member(index, "b", "plugin", more='[project.optional-dependencies]\nfull = ["dep"]')
    lock = uv_lock(index, "plugin", more=WORKSPACE)
    output(index.tool("uv", "sync", "--frozen"))
    assert not list(index.folder.glob(".venv/**/libdep.so.1"))
    assert verdicts(index.report(lock)) == {
        "uv.lock": False,
        "uv.lock (package a)": True,
        "uv.lock (package b)": False,
        "uv.lock (package b, extra full)": True,
    }
    assert index.report(lock, "--package=A")["ok"] and index.report(lock, "--extra=full")["ok"]
    assert "It has a, b, project" in refusal(index.torchld("check", lock, "--package=c"))
    assert "uv.lock" in refusal(index.run("dep==1.0", "--package=a"))


def test_finding_that_installs_share_is_printed_once(index):
    index.add("plugin", needs=["libgone.so.2"])
    member(index, "a", "plugin")
    member(index, "b", "plugin", "app")
    text = index.torchld("check", uv_lock(index, "plugin", more=WORKSPACE)).stdout
    assert text.count("libgone.so.2 is needed by") == 1
    assert "The same holds for uv.lock (package a)" in text and "0 of 3 installs passed" in text
    assert "findings from above too: error[missing-library] of plugin." in text


def test_members_that_conflict(index):
    index.add("dep", "2.0")
    member(index, "a", "app", "dep==1.0")
    member(index, "b", "app", "dep==2.0")
    conflicts = '[tool.uv]\nconflicts = [[{package = "a"}, {package = "b"}]]\n'
    report = index.report(uv_lock(index, more=conflicts + WORKSPACE))
    assert verdicts(report) == {"uv.lock (package a)": True, "uv.lock (package b)": False}


def test_root_that_is_no_project(index):
    member(index, "a", "app")
    member(index, "b")
    index.add("viewer")
    groups = '[dependency-groups]\ndev = ["viewer"]\n'
    index.write(f"{groups}{WORKSPACE}", "pyproject.toml")
    output(index.tool("uv", "lock", UV_DEFAULT_INDEX=index.url))
    assert [x["distributions"] for x in index.report("uv.lock")["installs"]] == [3, 2]


def test_many_extras_with_the_same_wheels_are_fetched_once(index):
    extras = "".join(f'e{number} = ["app"]\n' for number in range(200))
    lock = uv_lock(index, more=f"[project.optional-dependencies]\n{extras}")
    index.fetched.clear()
    done = index.torchld("check", lock, UV_NO_CACHE=1)
    assert "200 of 200 installs passed" in output(done) and len(done.stdout.splitlines()) < 15
    assert sorted(index.fetched) == [index.app.name, index.dep.name]


def test_package_that_the_project_builds_from_source(index):
    index.add_source("dep", "1.0")
    index.add("viewer")
    lock = uv_lock(index, "dep", "viewer")
    with (index.folder / "pyproject.toml").open("a") as file:
        file.write('[tool.uv]\nno-binary-package = ["dep"]\n')
    assert faults(index.report(lock)) == [("not-checked", "warning")]


def test_wheels_for_other_pythons_that_uv_has_left_out_of_the_lock(index):
    index.add("old", tag="cp39-cp39-manylinux_2_17_x86_64")
    for name in ("old", "raw"):
        index.add_source(name, "1.0")
    stated = "".join(f'[[tool.uv.dependency-metadata]]\nname = "{x}"\n' for x in ("old", "raw"))
    lock = uv_lock(index, "old", "raw", "dep", more=stated)
    assert "cp39" not in (index.folder / lock).read_text()
    assert faults(index.report(lock)) == [("cannot-install", "error"), ("not-checked", "warning")]


def test_wheels_that_uv_merges_need_no_launcher(index, wheels):
    wheels.split()[0].text("app/__init__.py", "from . import core")
    for file in (index.app, index.dep):
        file.unlink()
    for root, name in zip(wheels.roots, ("app", "dep")):
        pack(root, index.served / name)
    lock = uv_lock(index, "app")
    output(index.tool("uv", "run", "python", "-c", "import app"))
    assert not index.report(lock)["needs_launcher"]
    assert index.check("app==1.0\ndep==1.0")["needs_launcher"]  # Bazel does not merge them.


def test_declared_gpus_apply_to_the_installs_that_have_a_gpu_build(index):
    for version, code in (("2.0+cpu", ""), ("2.0+cu128", fat_binaries.section("sm_90"))):
        torch = Wheel(index.folder / version, "torch", version)
        torch.library("torch/lib/libtorch_global_deps.so", source=code)
        pack(torch.root, index.served / "torch")
    more = """
[project.optional-dependencies]
cpu = ["torch==2.0+cpu"]
gpu = ["torch==2.0+cu128"]
[tool.uv]
conflicts = [[{ extra = "cpu" }, { extra = "gpu" }]]
"""
    lock = uv_lock(index, more=more)
    assert [x["gpus"] != [] for x in index.report(lock, "--gpu=H100")["installs"]] == [False, True]
    assert index.report(lock, "--gpu=H100")["ok"]
    assert [x["ok"] for x in index.report(lock, "--gpu=B200")["installs"]] == [True, False]
    assert not index.report(lock, "--gpu=H100", "--extra=cpu")["ok"]
    assert index.torchld("fix", lock, "--gpu=H100", "--extra=cpu").returncode == 1


def test_on_a_mac_the_lock_is_checked_for_linux(index):
    """This machine is no Mac, so its Python is told that it is one."""
    index.add("colour", needs=["libabsent.so"])
    lock = uv_lock(index, "app; sys_platform == 'linux'", "colour; sys_platform == 'darwin'")
    code = f"""
import platform, sys, sysconfig, urllib.request
sysconfig.get_config_vars()
sys.platform, platform.machine, platform.system = "darwin", lambda: "arm64", lambda: "Darwin"
from torchld.front_ends import cli
sys.exit(cli.main(["check", "--format=json", "{lock}"]))
"""
    report = json.loads(output(index.tool("python", "-c", code)))
    assert report["distributions"] == 2 and report["platform"].endswith("_x86_64")
