"""A training job's process tree. Each process that imports torch reports its CUDA libraries."""

import multiprocessing
import os
import subprocess
import sys


def report(_=None):
    import torch  # noqa: F401

    with open("/proc/self/maps") as maps:
        paths = {line.split()[-1] for line in maps if "/libcu" in line}
    with open(os.environ["REPORT"], "a") as file:
        file.write(" ".join(paths) + "\n")


def children():
    """The parent never imports torch."""
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.apply(report)
    subprocess.run([sys.executable, __file__, "report"], check=True)
    assert "torch" not in sys.modules


def loaders():
    import torch

    torch.multiprocessing.set_sharing_strategy("file_system")
    for method in ("fork", "spawn", "forkserver"):
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=1, multiprocessing_context=method, worker_init_fn=report
        )
        assert sum(loader) == 6


def shared():
    import torch

    torch.multiprocessing.set_sharing_strategy("file_system")
    assert torch.ones(1).share_memory_().is_shared()


def scripted():
    import torch

    assert "linear" in torch.jit.script(torch.nn.Linear(8, 2)).code


def ranks():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={os.environ['PORT']}"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, *loopback, __file__, "rank"], check=True, env=env)


def rank():
    import torch

    torch.distributed.init_process_group("gloo")
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total == 2
    report()
    torch.distributed.destroy_process_group()


def compiled():
    import torch

    # Both read the source of functions, whose code may come from a build's bytecode.
    import triton.language

    assert "def softmax" in triton.language.softmax.src
    assert torch.compile(lambda x: x * 2 + 1)(torch.ones(8)).sum() == 24
    report()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
