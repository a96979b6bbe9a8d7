"""`torchrun` across two nodes, on real split torch. Each node has a CUDA of its own."""

import json
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from cluster import builds, nodes
from harness import stacks, tools
from harness.commands import launch_command, output

pytestmark = pytest.mark.real

ARGUMENTS = "--nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=node0:29400 -m train"


@pytest.fixture
def binary(training_programs):
    return training_programs / "torchrun"


@pytest.fixture
def host_cuda(tmp_path):
    return stacks.host_cuda(tmp_path / "host", "nvidia-cuda-runtime==13.0.96")


@pytest.fixture
def train(host_cuda, tmp_path):
    """Runs a `torchrun` on both nodes, and gives the libraries of each rank."""

    def on_both(*torchrun, **variables):
        env = {"LD_LIBRARY_PATH": host_cuda, "REPORTS": tmp_path, **variables}
        with ThreadPoolExecutor() as pool, nodes.two(tmp_path) as pair:
            jobs = [pool.submit(node.run, *torchrun, *ARGUMENTS.split(), env=env) for node in pair]
            for job in as_completed(jobs):
                output(job.result())
        ranks = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
        assert sorted(rank["node"] for rank in ranks) == ["node0", "node0", "node1", "node1"]
        assert {rank["gradient"] for rank in ranks} == {1.5}  # The mean of the ranks' numbers.
        return [rank["paths"] for rank in ranks]

    return on_both


def assert_locked(ranks):
    locked = tuple(map(str, stacks.newest().values()))
    for paths in ranks:
        assert any("libcudart" in path for path in paths)
        assert [path for path in paths if not path.startswith(locked)] == []


def test_ranks_take_the_hosts_cuda_without_the_launcher(train, host_cuda):
    roots = [*stacks.newest().values(), builds.WORKSPACES / "training"]
    torchrun = (tools.bare_python(), "-m", "torch.distributed.run")
    for paths in train(*torchrun, PYTHONPATH=":".join(map(str, roots))):
        assert str(host_cuda / "libcudart.so.13") in paths


def test_ranks_of_a_py_torch_binary_get_the_locked_libraries(train, binary):
    assert_locked(train(binary))


@pytest.mark.exhaustive
def test_ranks_under_torchld_run_get_the_locked_libraries(train):
    roots = [*stacks.newest().values(), builds.WORKSPACES / "training"]
    assert_locked(train(*launch_command(roots, "-m", "torch.distributed.run")))
