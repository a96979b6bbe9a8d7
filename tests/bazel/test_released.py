"""Builds and runs a BUILD file that has every released macro, attribute and flag."""

from harness.bazel import AUDIT

LAUNCH = """
    strategy = "env",
    opens = {"libtorch_cuda.so": ["libnccl.so.2"]},
    dll_folders = ["%CUDA_PATH%/bin"],
    settings = "//:torchld.toml",
    image = None,
    gpus = ["A100"],
    driver = "535",
"""
PROGRAM = 'srcs = ["main.py"], main = "main.py", deps = ["@pypi//torch"], check = True'
BUILD = """
load("@rules_python//python:defs.bzl", "py_binary", "py_test")
load(
    "@rules_pytorch//rules:defs.bzl",
    "py_torch_binary",
    "py_torch_test",
    "torch_cc_library",
    "torch_check_test",
    "torch_cuda_library",
)

py_torch_binary(name = "binary", py_rule = py_binary, PROGRAM, LAUNCH)

py_torch_test(name = "test", py_rule = py_test, PROGRAM, LAUNCH)

torch_check_test(
    name = "check",
    targets = [":binary"],
    strict = False,
    platform = "manylinux_2_36_x86_64",
    live = False,
    LAUNCH
)

torch_check_test(name = "live", targets = [":binary"], live = True, env = {"A": "b"}, data = [])

torch_cc_library(name = "cc", torch = "@pypi//torch", libraries = ["c10"])

# The miniature stack has no compiler. `examples/run custom_op` builds one of these.
torch_cuda_library(
    name = "cuda",
    srcs = ["kernel.cu"],
    toolkit = ["@pypi//torch"],
    gpus = ["A100"],
    hdrs = [],
    deps = [":cc"],
    copts = ["-O2"],
    alwayslink = True,
    tags = ["manual"],
)
"""


def test_released_names(workspace):
    (folder := workspace.folder / "released").mkdir()
    (folder / "BUILD.bazel").write_text(BUILD.replace("LAUNCH", LAUNCH).replace("PROGRAM", PROGRAM))
    (folder / "main.py").write_text("import torch; print('marks', *set(torch.marks().values()))")
    (folder / "kernel.cu").touch()
    status, log = workspace.test("//released:all")
    assert status == 0 and "marks 1\n" in log and "5 tests pass" in log, log
    assert "manylinux_2_36_x86_64" in log and "A100" in log
    flag = "--@rules_pytorch//rules:settings=//:torchld.toml"
    workspace.must("build", flag, *AUDIT, "//released:binary")
    assert "OK" in (workspace.folder / "bazel-bin/released/binary.torchld-audit.txt").read_text()
    assert "has no CUDA compiler" in workspace.logged("build", "//released:cuda")[1]
