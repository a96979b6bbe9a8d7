"""Prints what a task, an actor and a task's task have mapped.

With an argument, that is Ray's `runtime_env`, as JSON.
"""

import json
import os
import sys

import ray


def portrait():
    import torch

    marks = torch.marks() if hasattr(torch, "marks") else {}  # The miniature torch's late loads.
    with open("/proc/self/maps") as maps:
        paths = {line.split()[-1] for line in maps if "/libcu" in line or "/libn" in line}
    return {
        "paths": sorted(paths),
        "marks": marks,
        "library_path": os.environ["LD_LIBRARY_PATH"],
    }


@ray.remote(num_cpus=0)
def task():
    return portrait()


@ray.remote(num_cpus=0)
def nested():
    return ray.get(task.options(runtime_env={"env_vars": {"NESTED": "1"}}).remote())


@ray.remote
class Actor:
    def portrait(self):
        return portrait()


def connect():
    ray.init(
        runtime_env={
            "py_executable": sys.executable,
            "env_vars": {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], *sys.path])},
        }
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        ray.init(runtime_env=json.loads(sys.argv[1]))
    else:
        connect()
    actor = Actor.remote()
    calls = (task.remote, actor.portrait.remote, nested.remote)
    portraits = [ray.get(call(), timeout=300) for call in calls]
    ray.shutdown()
    print(json.dumps(portraits))
