"""Ray tasks on a cluster that was started with no launcher, and that has a CUDA of its own."""

import json
import os
import shlex
import shutil

import pytest

from cluster import builds, nodes
from harness import mini, stacks, tools
from harness.commands import launch_command, output
from harness.marks import repeat
from harness.wheel import LOCKED

# Ray is in the cache of real wheels, which the tests of that group empty when the disk runs low.
pytestmark = pytest.mark.xdist_group("wine-and-wheels")

DRIVER = builds.WORKSPACES / "ray/driver.py"
# Without these, Ray asks for a route to a public address, and reports that its reports are off.
OFFLINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
}
START = "start --head --num-cpus=1 --include-dashboard=false --object-store-memory=80000000"


def ray_wheels():
    return stacks.split("ray==2.61.0")


@pytest.fixture(scope="module")
def miniature(pristine_stack, module_folder):
    return mini.Stack(shutil.copytree(pristine_stack.folder, module_folder("ray") / "s"))


@pytest.fixture(scope="module")
def roots(miniature):
    return {**{root.name: root for root in miniature.roots}, **ray_wheels()}


@pytest.fixture(scope="module")
def host_cuda(miniature):
    return miniature.folder / "foreign"


@pytest.fixture(scope="module")
def drive(host_cuda, module_folder):
    """Runs a driver against the cluster, whose own Python has Ray and nothing else."""
    home = module_folder("cluster")
    tools.run(tools.python(), "-m", "venv", "--without-pip", home / "venv")
    stacks.merge(ray_wheels().values(), home / "venv/lib/python3.11/site-packages")
    # Without this file, Ray asks the metadata servers of three clouds where it is.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # The paths of Ray's sockets must be short, and the node has its own /dev/shm.
    env = {**OFFLINE, "HOME": home, "RAY_TMPDIR": "/dev/shm", "RAY_ADDRESS": "127.0.0.1:6379"}
    ray = [home / "venv/bin/python", "-m", "ray.scripts.scripts"]
    with nodes.one(home) as node:
        output(node.run(*ray, "get-auth-token", "--generate", env=env))
        output(node.run(*ray, *START.split(), env={**env, "LD_LIBRARY_PATH": host_cuda}))
        yield lambda *command: node.run(*command, env=env)
    tools.remove(home)


@pytest.fixture(scope="module")
def bazel_bin(roots, module_folder):
    scratch = module_folder("bazel")
    with builds.binaries("ray", roots, scratch, "//:driver", "//:worker") as folder:
        yield folder


@pytest.fixture(params=["torchld run", "py_torch_binary"])
def driver(request, roots):
    if request.param == "torchld run":
        return launch_command(roots.values(), DRIVER)
    return [request.getfixturevalue("bazel_bin") / "driver"]


def portraits(done):
    found = json.loads(output(done).splitlines()[-1])
    assert len(found) == 3
    return found


def assert_locked(workers, stack):
    locked = tuple(map(str, stack.roots))
    for worker in workers:
        assert set(worker["marks"].values()) == {LOCKED}
        assert worker["paths"] and all(path.startswith(locked) for path in worker["paths"])


def test_workers_inherit_nothing_from_the_driver(drive, roots):
    done = drive(*launch_command(roots.values(), DRIVER, "{}"))
    assert done.returncode == 1 and "No module named 'torch'" in done.stderr


def test_workers_that_get_only_the_wheels_take_the_hosts_cuda(drive, roots, host_cuda):
    runtime_env = {"env_vars": {"PYTHONPATH": os.pathsep.join(map(str, roots.values()))}}
    done = drive(*launch_command(roots.values(), DRIVER, json.dumps(runtime_env)))
    assert f"{host_cuda}/libcusparse.so.12: undefined symbol" in done.stderr


def test_workers_that_get_the_drivers_python_path(drive, driver, miniature, host_cuda):
    workers = portraits(drive(*driver))
    assert_locked(workers, miniature)
    assert all(str(host_cuda) in worker["library_path"].split(":") for worker in workers)


@pytest.mark.parametrize("way", ["py_torch_binary", repeat("torchld run")])
def test_workers_with_a_launcher_and_settings_of_their_own(request, drive, roots, miniature, way):
    if way == "torchld run":
        worker = launch_command(roots.values(), strategy="env")
    else:
        worker = [request.getfixturevalue("bazel_bin") / "worker"]
    runtime_env = {"py_executable": shlex.join(map(str, worker))}
    workers = portraits(drive(*launch_command(roots.values(), DRIVER, json.dumps(runtime_env))))
    assert_locked(workers, miniature)
    assert all("nvidia/cuda_runtime/lib" in worker["library_path"] for worker in workers)
