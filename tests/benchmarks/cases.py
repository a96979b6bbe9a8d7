"""The benchmarks. Each group takes a scratch folder and yields table rows."""

import shutil
import time

from benchmarks.measure import compare, process
from harness import bazel, mini, stacks, tools, wheel

_IMPORT = ("-c", "import torch")
_NO_CACHE = {"TORCHLD_CACHE": 0}


def _torchld(scratch):
    """As users have it: installed, with its bytecode."""
    tools.run(tools.python(), "-m", "venv", scratch / "venv")
    tools.run(scratch / "venv/bin/pip", "install", tools.REPOSITORY)
    return scratch / "venv/bin/torchld"


def check(scratch):
    roots, torchld = list(stacks.newest().values()), _torchld(scratch)
    libraries = [path for root in roots for glob in ("*.so", "*.so.*") for path in root.rglob(glob)]
    ldd = process("ldd", "-r", *libraries, may_fail=True)
    again = process(torchld, "check", *roots, env={"XDG_CACHE_HOME": scratch / "cache"})

    def first():
        tools.remove(scratch / "cache")
        return again()

    yield compare("check, empty cache", first, f"`ldd -r`, {len(libraries)} files", ldd, pairs=11)
    yield compare("check, nothing changed", again, "the same", ldd, pairs=11)


def wheels(scratch):
    tools.system_packages({"unzip": "unzip"})
    files = stacks.wheel_files(stacks.newest().values(), scratch / "wheels")
    ours = process(_torchld(scratch), "check", files)
    unzip = process("unzip", "-tq", files / "*.whl")
    yield compare("check of the `.whl` files", ours, "`unzip -tq`", unzip, pairs=2)


def run(scratch):
    roots, python = stacks.newest().values(), tools.bare_python()
    paths = [f"--path={root}" for root in roots]
    ours = process(_torchld(scratch), "run", *paths, "--", python, *_IMPORT)
    flat = process(python, *_IMPORT, env={"PYTHONPATH": stacks.merge(roots, scratch / "flat")})
    yield compare("`torchld run`, importing torch", ours, "Python, flat install", flat, pairs=31)


_BUILD = """
load("@rules_python//python:defs.bzl", "py_binary", "py_library")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary")

SPLIT = {split}

[py_library(name = name, data = glob(["wheels/%s/**" % name]), imports = ["wheels/" + name])
 for name in SPLIT + ["merged"]]

py_torch_binary(name = "ours", srcs = ["job.py"], main = "job.py", deps = SPLIT)
py_binary(name = "peer", srcs = ["job.py"], main = "job.py", deps = ["merged"])
py_torch_binary(name = "ours_idle", srcs = ["idle.py"], main = "idle.py")
py_binary(name = "peer_idle", srcs = ["idle.py"], main = "idle.py")
"""


def binary(scratch):
    roots, folder = stacks.newest(), scratch / "workspace"
    for name, root in roots.items():
        stacks.merge([root], folder / "wheels" / name)
    stacks.merge(roots.values(), folder / "wheels/merged")
    (folder / "BUILD.bazel").write_text(_BUILD.format(split=list(roots)))
    (folder / "job.py").write_text("import torch\n")
    for name in ("idle.py", "requirements_lock.txt"):
        (folder / name).touch()
    with bazel.Workspace(folder, scratch, scratch / "output") as workspace:
        names = ("ours", "peer", "ours_idle", "peer_idle")
        workspace.must("build", "--incompatible_default_to_explicit_init_py", *names)
    ours, peer, ours_idle, peer_idle = (process(folder / "bazel-bin" / each) for each in names)
    what = "`py_torch_binary`, importing"
    yield compare(f"{what} torch", ours, "`py_binary`, merged wheels", peer, pairs=31)
    yield compare(f"{what} nothing", ours_idle, "`py_binary`", peer_idle, pairs=101)


def _monorepo(stack, folder, size):
    """`size` times 50 import roots, 20,000 files and 120 libraries, beside the small torch."""
    library = wheel.compile_elf(folder / "model.so", needs=["libcudart.so.12"], soname=False)
    for number in range(50 * size):
        package = wheel.Wheel(folder / f"p{number}", f"p{number}", "1.0").root / f"p{number}"
        for file in range(400):
            (package / f"m{file % 20}").mkdir(parents=True, exist_ok=True)
            (package / f"m{file % 20}/f{file}.py").touch()
        (package / "api.py").touch()
        for copy in range(2 + (number % 5 < 2)):
            shutil.copy(library, package / f"_e{copy}.abi3.so")
    return [*stack.roots, *folder.glob("p*")]


def scale(scratch):
    stack, torchld = mini.build(scratch / "mini"), _torchld(scratch)
    small, large = (_monorepo(stack, scratch / str(size), size) for size in (1, 10))
    ours, peer = (process(torchld, "check", *roots, env=_NO_CACHE) for roots in (large, small))
    what = "check of 500 roots, 200,000 files, 1,200 libraries"
    yield compare(what, ours, "a tenth of that", peer, pairs=5)


_MANY = """
load("@rules_python//python:defs.bzl", "py_binary")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary", "torch_check_test")

NAMES = ["t%d" % number for number in range(500)]

[{rule}(name = name, srcs = ["job.py"], main = "job.py", deps = ["//:wheels"], {more})
 for name in NAMES]
"""
_WHEELS = """
load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "wheels",
    data = glob(["wheels/**"]),
    imports = glob(["wheels/*"], exclude_directories = 0),
    visibility = ["//visibility:public"],
)
"""


def targets(scratch):
    """Each target has the small torch and 1,000 more files: 500 real ones would take 40 GB."""
    folder = scratch / "workspace"
    stack = mini.build(folder)
    for number in range(1000):
        (stack["torch"] / f"torch/m{number % 50}").mkdir(exist_ok=True)
        (stack["torch"] / f"torch/m{number % 50}/f{number}.py").touch()
    (folder / "BUILD.bazel").write_text(_WHEELS)
    (folder / "requirements_lock.txt").touch()
    packages = {
        "plain": _MANY.format(rule="py_binary", more=""),
        "each": _MANY.format(rule="py_torch_binary", more=""),
        "shared": _MANY.format(rule="py_torch_binary", more="check = False")
        + 'torch_check_test(name = "check", targets = NAMES)',
    }
    for name, text in packages.items():
        (folder / name).mkdir()
        (folder / name / "BUILD.bazel").write_text(text)
        (folder / name / "job.py").touch()
    with bazel.Workspace(folder, scratch, scratch / "output") as workspace:

        def build(package, *flags):
            def once():
                workspace.must("clean")
                started = time.perf_counter()
                workspace.must("build", *flags, f"//{package}:all")
                return time.perf_counter() - started, 0

            return once

        for name, what in (("shared", "one shared check"), ("each", "a check each")):
            for phase, flags in (("analysis", ["--nobuild"]), ("analysis and build", [])):
                ours, peer = build(name, *flags), build("plain", *flags)
                title = f"{phase} of 500 `py_torch_binary`, {what}"
                yield compare(title, ours, "500 `py_binary`", peer, pairs=5, memory=False)


GROUPS = {group.__name__: group for group in (check, wheels, run, binary, scale, targets)}
