"""Real process trees on split torch, through `torchld run` and through `py_torch_binary`."""

import socket

import pytest

from cluster import builds
from harness import stacks
from harness.commands import launch_command, output, plain, run
from harness.marks import repeat

JOB = builds.WORKSPACES / "training/job.py"
PROCESSES = {"children": 4, "loaders": 3, "ranks": 2, "compiled": 1}


@pytest.fixture
def env(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return {
        "LD_LIBRARY_PATH": stacks.host_cuda(tmp_path / "host", "nvidia-cuda-runtime==13.0.96"),
        "PORT": port,
        "REPORT": tmp_path / "report",
        "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor",
        # They take 300 MB, and stay in /tmp.
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0,
    }


def take_reports(env):
    """For each process, whether all its CUDA libraries were locked ones."""
    lines = env["REPORT"].read_text().splitlines()
    env["REPORT"].unlink()
    locked = tuple(map(str, stacks.newest().values()))
    assert all("libcudart" in line for line in lines)
    return [all(path.startswith(locked) for path in line.split()) for line in lines]


def test_children_take_the_hosts_cuda_without_the_launcher(env):
    output(plain(stacks.newest().values(), JOB, "children", env=env))
    assert take_reports(env) == [False] * 4


@pytest.mark.parametrize(
    ("way", "part"),
    [
        ("torchld run", "children"),
        *(repeat("torchld run", part) for part in PROCESSES if part != "children"),
        *(("py_torch_binary", part) for part in PROCESSES if part != "ranks"),
        repeat("py_torch_binary", "ranks"),  # tests/cluster runs ranks on two nodes.
    ],
)
def test_every_process_gets_the_locked_libraries(request, env, way, part):
    if way == "torchld run":
        command = launch_command(stacks.newest().values(), JOB)
    else:
        command = [request.getfixturevalue("training_programs") / "job"]
    output(run(*command, part, env=env))
    assert take_reports(env) == [True] * PROCESSES[part]


@pytest.mark.exhaustive
def test_native_helper_and_torchscript_under_bazel(env, module_folder):
    """In torch 2.5, unlike the newest, `torch_shm_manager` links CUDA, and TorchScript exists."""
    with builds.binaries("training", stacks.torch_2_5(), module_folder("old"), "//:job") as folder:
        without_launcher = run(folder / "job", "shared", env={**env, "TORCHLD_DISABLE": 1})
        assert "torch_shm_manager" in without_launcher.stderr
        output(run(folder / "job", "shared", env=env))
        output(run(folder / "job", "scripted", env=env))
