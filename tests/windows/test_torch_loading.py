"""Torch's two ways of loading DLLs, under Wine: a release's own loading code, on small DLLs."""

import ast
import json

import pytest

from harness import stacks, wine
from harness.commands import check, faults, only_fault, output
from harness.dll import WindowsWheel, compile_pe
from harness.marks import repeat
from harness.wheel import FOREIGN, merge

pytestmark = pytest.mark.real

NEW, OLD = "2.16.0", "2.5.1"
RELEASES = [NEW, OLD, *(repeat(x) for x in ("2.15.0", "2.0.1"))]
CALL = ("-c", "import torch; print(torch._C.call())")


def small_torch(folder, release, needs=None, cuda=None):
    """Its module returns the mark of the DLL that it `needs`."""
    # The file is the same for every system, and other tests download this release for Linux.
    platform = stacks.LINUX if release == OLD else stacks.WINDOWS
    text = (stacks.root(f"torch=={release}", platform=platform) / "torch/__init__.py").read_text()
    tests = (node for node in ast.parse(text).body if isinstance(node, ast.If))
    block = next(node for node in tests if "add_dll_directory" in ast.unparse(node))
    torch = WindowsWheel(folder / "torch", "torch", release)
    imports = "import builtins, ctypes, glob, os, platform, sys, textwrap, warnings"
    torch.text("torch/__init__.py", f"{imports}\n{ast.unparse(block)}\nfrom torch import _C\n")
    torch.text("torch/version.py", f"cuda, xpu = {cuda!r}, None")
    source = f"int run(void) {{ return {'work()' if needs else 1}; }}"
    options = {"source": source, "exports": ["run"], "imports": needs and {needs: ["work"]}}
    torch.library("torch/lib/torch_python.dll", **options)
    torch.extension("torch._C", "run()", imports={"torch_python.dll": ["run"]})
    return torch


def check_on_windows(*roots, env):
    done = wine.torchld("check", "--no-launcher", "--format=json", *roots, env=env)
    return json.loads(done.stdout)


def pathfinder():
    return stacks.root("cuda-pathfinder==1.10.2", platform=stacks.WINDOWS)


@pytest.mark.parametrize("release", RELEASES)
def test_broken_dll_that_nothing_links(tmp_path, release):
    torch = small_torch(tmp_path, release)
    torch.library("torch/lib/spare.dll", imports={"absent.dll": ["f"]})
    assert (not wine.launched([torch.root], *CALL).returncode) == (release == NEW)
    assert check(torch.root)["ok"] == (release == NEW)


@pytest.mark.parametrize("release", RELEASES)
def test_dll_that_is_only_on_path(tmp_path, release):
    root = small_torch(tmp_path, release, needs="dep.dll").root
    host = compile_pe(tmp_path / "host/dep.dll", defines=["work"]).parent
    env = {"WINEPATH": wine.windows_path(host)}
    assert (not wine.plain([root], *CALL, env=env).returncode) == (release != NEW)
    assert check_on_windows(root, env=env)["ok"] == (release != NEW)
    if release == NEW:
        error = wine.launched([root], *CALL, env=env).stderr
        assert "torchld: dep.dll, needed by torch/lib/torch_python.dll" in error


@pytest.mark.parametrize("release", RELEASES)
def test_dll_in_another_package_with_code(tmp_path, release):
    dep = WindowsWheel(tmp_path / "dep", "dep")
    dep.text("dep/api.py")
    dep.library("dep/dep.dll", defines=["work"])
    roots = [small_torch(tmp_path, release, needs="dep.dll").root, dep.root]
    assert wine.plain(roots, *CALL).returncode and faults("--no-launcher", *roots)
    assert (not wine.launched(roots, *CALL).returncode) == (release == NEW)
    assert check(*roots)["ok"] == (release == NEW)


@pytest.mark.parametrize("release", RELEASES)
def test_extension_that_needs_a_dll_which_torch_itself_does_not(tmp_path, release):
    torch, ops = small_torch(tmp_path, release), WindowsWheel(tmp_path / "ops", "ops")
    torch.library("torch/lib/torch.dll", defines=["f"])
    torch.library("torch/lib/spare.dll", defines=["work"])
    ops.extension("ops.ext", "work()", imports={"torch.dll": ["f"], "spare.dll": ["work"]})
    other = WindowsWheel(tmp_path / "other", "other")
    other.text("other/api.py")
    other.library("other/spare.dll", defines=["work"], mark=FOREIGN)
    roots, code = [torch.root, ops.root, other.root], "import ops.ext; print(ops.ext.call())"
    assert output(wine.plain(roots, "-c", f"import torch; {code}")) == "1"
    assert output(wine.launched(roots, "-c", code)) == "1"
    assert check(*roots)["ok"] and check("--no-launcher", *roots)["ok"]


@pytest.mark.parametrize("place", ["torch/lib", "nvidia/cu13/bin/x86_64"])
def test_pathfinder_gets_the_locked_cuda_and_not_the_hosts(tmp_path, place):
    torch = small_torch(tmp_path, NEW, needs="cudart64_13.dll", cuda="13.0")
    runtime = WindowsWheel(tmp_path / "runtime", "nvidia-cuda-runtime", "13.0")
    (torch if "torch" in place else runtime).library(f"{place}/cudart64_13.dll", defines=["work"])
    host = compile_pe(tmp_path / "host/cudart64_13.dll", defines=["work"], mark=FOREIGN).parent
    roots, env = [torch.root, runtime.root, pathfinder()], {"WINEPATH": wine.windows_path(host)}
    assert output(wine.plain(roots, *CALL, env=env)) == str(FOREIGN)
    assert output(wine.launched(roots, *CALL, env={**env, "TORCHLD_STRICT": 1})) == "1"
    assert not faults(*roots)


def test_pathfinder_finds_nvidias_wheels_only_in_site_packages(tmp_path):
    torch = small_torch(tmp_path, NEW, needs="cudart64_13.dll", cuda="13.0")
    runtime = WindowsWheel(tmp_path / "runtime", "nvidia-cuda-runtime", "13.0")
    runtime.library("nvidia/cu13/bin/x86_64/cudart64_13.dll", defines=["work"])
    roots = [torch.root, runtime.root, pathfinder()]
    assert wine.plain(roots, *CALL).returncode
    assert only_fault("--no-launcher", *roots)["library"] == "cudart64_13.dll"

    output(wine.plain([], "-m", "venv", "--without-pip", venv := tmp_path / "venv"))
    site = merge(roots[:2], venv / "Lib/site-packages")
    assert wine.run(venv / "Scripts/python.exe", *CALL).returncode
    assert only_fault("--no-launcher", site)["library"] == "cudart64_13.dll"
    merge([pathfinder()], site)
    assert output(wine.run(venv / "Scripts/python.exe", *CALL)) == "1"
    assert not faults("--no-launcher", site)
