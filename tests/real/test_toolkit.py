"""The real nvcc, from split wheels."""

import glob
import os
import shutil

import pytest

from harness import bazel, pants, stacks, tools
from harness.commands import (
    faults,
    launch_command,
    launched,
    only_fault,
    output,
    plain,
    run,
    torchld,
)
from harness.marks import repeat

COMPILED = tools.REPOSITORY / "tests/gpu/compiled.py"
exhaustive = pytest.mark.exhaustive
OLDER = ("nvidia-cuda-nvcc==13.0.88", "nvidia-nvvm==13.0.88", "nvidia-cuda-runtime==13.0.96")
HOSTS = ["present", repeat("hidden")]
BUILD = """
load(":wrappers.bzl", "installed")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_test")
load("@rules_python//python:defs.bzl", "py_library")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary", "torch_cuda_library")

[py_library(
    name = "wheel_" + name,
    data = glob([name + "/**"], exclude = ["**/__pycache__/**", "**/RECORD"]),
    imports = [name],
) for name in WHEELS]

py_torch_binary(
    name = "compiled",
    srcs = ["compiled.py"],
    legacy_create_init = False,
    deps = ["wheel_" + name for name in WHEELS],
)

PARTS = ["wheel_nvidia-nvvm"] + [
    "wheel_nvidia-cuda-" + x for x in ["nvcc", "crt", "runtime", "cccl"]
]

torch_cuda_library(
    name = "kernel",
    srcs = ["k.cu"],
    alwayslink = True,
    gpus = ["A100", "sm_90a"],
    toolkit = PARTS,
)

[installed(
    name = "folder_" + part,
    srcs = glob([part[len("wheel_"):] + "/**"]),
    root = part[len("wheel_"):],
) for part in PARTS]

FOLDERS = ["folder_" + part for part in PARTS]

torch_cuda_library(name = "of_folders", srcs = ["k.cu"], gpus = ["A100"], toolkit = FOLDERS)

cc_test(name = "folders_test", srcs = ["main.cc"], deps = [":of_folders"])

torch_cuda_library(name = "lost_part", srcs = ["k.cu"], gpus = ["A100"], toolkit = PARTS[:-1])

cc_binary(name = "kernel.so", linkshared = True, deps = [":kernel"])

[py_torch_binary(
    name = "on_" + gpu,
    data = [":kernel.so"],
    gpus = [gpu],
    main_module = "site",
) for gpu in ["H100", "B200"]]
"""


@pytest.fixture(autouse=True)
def no_choice_of_the_users(monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def roots():
    return list(stacks.newest_with_toolkit().values())


def on(host, *command):
    """The command, with any CUDA of this machine's hidden or not."""
    folders = {os.path.realpath(each) for each in glob.glob("/usr/local/cuda*")}
    script = "".join(f"mount -t tmpfs none {each} && " for each in folders) + 'exec "$@"'
    path = ":".join(x for x in os.get_exec_path() if not shutil.which("nvcc", path=x))
    hiding = (
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        "",
        "env",
        f"PATH={path}",
    )
    return (*hiding, *command) if host == "hidden" else command


def test_without_the_launcher_torch_finds_no_toolkit(roots, tmp_path):
    command = on("hidden", *launch_command(roots, COMPILED, tmp_path))
    done = run(*command, env={"TORCHLD_TOOLKIT": "host"})
    assert "CUDA_HOME environment variable" in done.stderr or "nvcc: not found" in done.stderr


@pytest.mark.parametrize("host", HOSTS)
def test_cpp_extension(roots, tmp_path, host):
    command = on(host, *launch_command(roots, COMPILED, tmp_path))
    text = output(run(*command, env={"TORCHLD_STRICT": 1}))
    assert "loaded proof.twice" in text and "torchld-toolkits" in text.partition("built with")[2]


def test_pathfinder_finds_the_locked_headers_and_tools(roots):
    code = """
import os
from cuda import pathfinder
print(os.path.realpath(f"{pathfinder.find_nvidia_header_directory('cudart')}/cuda_runtime.h"))
print(os.path.realpath(f"{pathfinder.find_nvidia_header_directory('cccl')}/cuda/version"))
print(os.path.realpath(str(pathfinder.find_nvidia_binary_utility("nvcc"))))
"""
    assert str(tools.CACHE) not in plain(roots, "-c", code).stdout
    found = output(launched(roots, "-c", code)).splitlines()
    assert len(found) == 3 and all(path.startswith(str(tools.CACHE)) for path in found)


@pytest.mark.parametrize(
    ("pins", "header"),
    [
        ((), "cub/cub.cuh"),
        (("nvidia-nvvm==13.5.79",), "cuda_runtime.h"),
        repeat(("nvidia-cuda-crt==13.5.79", *OLDER), "cuda_runtime.h"),
        (("nvidia-cuda-runtime==13.0.96",), "cub/cub.cuh"),
    ],
)
def test_check_agrees_with_nvcc(tmp_path, pins, header):
    names = ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
    parts = {f"nvidia-{name}": stacks.newest_with_toolkit()[f"nvidia-{name}"] for name in names}
    parts = (parts | {pin.partition("=")[0]: stacks.root(pin) for pin in pins}).values()
    (tmp_path / "k.cu").write_text(
        f"#include <{header}>\n__global__ void k() {{}}\nint main() {{ k<<<1, 1>>>(); }}"
    )
    nvcc = f"{output(torchld('toolkit', *parts))}/bin/nvcc"
    assert bool(run(nvcc, "k.cu", "-lcuda", cwd=tmp_path).returncode) == bool(pins)
    assert only_fault(*parts)["code"] == "unusable-toolkit" if pins else not faults(*parts)


@pytest.fixture(scope="module")
def workspace(module_folder):
    folder, stack = module_folder("workspace"), stacks.newest_with_toolkit()
    for name, root in stack.items():
        (folder / name).symlink_to(root)
    shutil.copy(COMPILED, folder)
    shutil.copy(tools.REPOSITORY / "tests/bazel/workspace/wrappers.bzl", folder)
    (folder / "main.cc").write_text("void run();\nint main() { run(); }")
    (folder / "k.cu").write_text(
        "__global__ void k(int* x) { *x = 1; }\nvoid run() { k<<<1, 1>>>(0); }"
    )
    (folder / "requirements_lock.txt").touch()
    (folder / "BUILD.bazel").write_text(BUILD.replace("WHEELS", str(list(stack))))
    with bazel.Workspace(folder, folder, module_folder("output")) as workspace:
        yield workspace


def test_cuda_library_is_checked_for_the_gpus_that_it_was_built_for(workspace):
    status, log = workspace.test("//:on_H100.check")
    assert status == 0 and "sandbox" in log, log
    status, log = workspace.test("//:on_B200.check")
    assert status and "kernel.so has no code that runs on B200" in log and "sm_90a" in log, log
    status, log = workspace.logged("build", "//:lost_part")
    assert status and "nvidia-cuda-cccl==13.2.*" in log, log


def test_cuda_library_from_wheels_that_are_folders(workspace):
    status, log = workspace.test("//:folders_test")
    assert status == 0, log


def test_cuda_library_builds_the_same_twice(workspace):
    def build():
        workspace.must("build", "--spawn_strategy=sandboxed", "//:kernel")
        data = (path := workspace.folder / "bazel-bin/_objs/kernel/0/k.cu.pic.o").read_bytes()
        path.unlink()
        return data

    assert build() == build()


@exhaustive
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.usefixtures("roots")  # Fetches them again, if they were deleted to make room.
def test_cpp_extension_in_a_py_torch_binary(workspace, tmp_path, host):
    workspace.must("build", "//:compiled")
    assert "loaded" in output(run(*on(host, workspace.folder / "bazel-bin/compiled", tmp_path)))


@pytest.fixture(scope="module")
def pex(module_folder):
    stacks.make_room(20)  # The wheel files, and two unpacked copies.
    folder = module_folder("pex")
    files = stacks.wheel_files(stacks.newest_with_toolkit().values(), folder / "wheels")
    names = [file.name.partition("-")[0] for file in files.iterdir()]
    pants.torchld_wheels(files)
    env = {"PEX_ROOT": folder / "root", **pants.NO_PIP_CONFIG}
    options = ("--no-index", "-f", files, "--layout=loose", "--exe", COMPILED, "-o", folder / "app")
    program = tools.venv("pex-2.105.2", "pex==2.105.2").with_name("pex")
    output(run(program, *options, *names, "torchld", env=env))
    return folder / "app", env


@exhaustive
@pytest.mark.parametrize("host", HOSTS)
def test_cpp_extension_in_a_pex(pex, tmp_path, host):
    assert "loaded" in output(run(*on(host, tools.bare_python(), pex[0], tmp_path), env=pex[1]))


@exhaustive
@pytest.mark.parametrize("host", HOSTS)
def test_flashinfer_builds_a_module(tmp_path, host):
    code = """
from flashinfer.jit.quantization import gen_quantization_module
(module := gen_quantization_module()).build(False)
print(module.jit_library_path)
"""
    env = {"FLASHINFER_CUDA_ARCH_LIST": "9.0", "FLASHINFER_WORKSPACE_BASE": tmp_path}
    command = on(host, *launch_command(stacks.vllm().values(), "-c", code))
    assert os.path.isfile(output(run("unshare", "-rn", *command, env=env)).splitlines()[-1])
    assert "torchld-toolkits" in next(tmp_path.rglob("build.ninja")).read_text()
