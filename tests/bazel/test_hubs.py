"""One target, with a CPU and a CUDA build of its wheels."""

import pytest

from harness import bazel, fat_binaries, wheel

BUILD = """
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary", "torch_check_test")

py_torch_binary(name = "job", srcs = ["job.py"], deps = ["@pypi//kernels"])

torch_check_test(name = "cpu", targets = [":job"], hub = "cpu")
torch_check_test(name = "cuda", targets = [":job"], hub = "cuda", gpus = ["A100"])
torch_check_test(name = "cuda_on_v100", targets = [":job"], hub = "cuda", gpus = ["V100"], env = {})
"""


@pytest.fixture(scope="module")
def user(module_folder):
    folder = module_folder("hubs")
    (workspace := folder / "workspace").mkdir()
    for hub, source in {"cpu": "", "cuda": fat_binaries.section("sm_80")}.items():
        kernels = wheel.Wheel(folder / hub, "kernels", f"1.0+{hub}")
        kernels.text("kernels/__init__.py", f"from . import core\nprint('built for {hub}')")
        kernels.extension("kernels.core", source=source)
        wheel.pack(kernels.root, folder / "files" / hub)
        (workspace / f"{hub}.txt").write_text(f"kernels==1.0+{hub}\n")
    (workspace / "BUILD.bazel").write_text(BUILD)
    (workspace / "job.py").write_text("import kernels")
    hubs = {"cpu": "cpu.txt", "cuda": "cuda.txt"}
    with bazel.Workspace(workspace, folder / "files", folder / "output", hubs=hubs) as workspace:
        yield workspace


@pytest.mark.parametrize(("flags", "hub"), [([], "cpu"), ([f"{bazel.HUB_FLAG}=cuda"], "cuda")])
def test_flag_switches_the_program_and_no_check(user, flags, hub):
    assert f"built for {hub}" in user.logged("run", *flags, "//:job")[1]
    status, log = user.test(*flags, "//:cpu", "//:cuda", "//:cuda_on_v100")
    assert status == 3 and "2 tests pass and 1 fails" in log, log
    assert "kernels 1.0+cuda has no code that runs on V100" in " ".join(log.split())
