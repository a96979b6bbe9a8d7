"""Whole jobs on split wheels under the launcher, against the same jobs on merged wheels."""

from benchmarks.bytecode import example_text
from benchmarks.measure import compare, installed_torchld, process
from harness import bazel, stacks, tools

_TENSORFLOW = """
import tensorflow as tf
images, labels = tf.random.normal((64, 192)), tf.random.uniform((64,), 0, 2, tf.int32)
weights = tf.Variable(tf.random.normal((192, 2)))
@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, images @ weights)
    weights.assign_sub(0.1 * tape.gradient(loss, weights))
for _ in range(31):
    step()
"""
_JAX = """
import jax, jax.numpy as jnp
keys = jax.random.split(jax.random.key(0), 3)
images, labels = jax.random.normal(keys[0], (64, 192)), jax.random.randint(keys[1], (64,), 0, 2)
weights = jax.random.normal(keys[2], (192, 2))
loss = lambda weights: -jax.nn.log_softmax(images @ weights)[jnp.arange(64), labels].mean()
step = jax.jit(lambda weights: weights - 0.1 * jax.grad(loss)(weights))
for _ in range(31):
    weights = step(weights)
print(loss(weights))
"""
_VLLM = """
from vllm import LLM, SamplingParams
SamplingParams(temperature=0.5)
"""
_BUILD = """
load("@rules_python//python:defs.bzl", "py_binary", "py_library")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary")

SPLIT = {split}

[py_library(
    name = name,
    data = glob(["wheels/%s/**" % name], allow_empty = True),
    imports = ["wheels/" + name],
) for name in SPLIT + ["merged"]]

py_torch_binary(name = "ours", srcs = ["job.py"], main = "job.py", deps = SPLIT)
py_binary(name = "peer", srcs = ["job.py"], main = "job.py", deps = ["merged"])
"""
# vLLM probes the network as it starts, so every job gets one of its own.
_OFFLINE = ("unshare", "--map-root-user", "--net")
_VARIABLES = {"VLLM_NO_USAGE_STATS": 1, "HF_HUB_OFFLINE": 1}


def example(scratch):
    return _rows(scratch, "the README's example", stacks.newest(), example_text(), 15)


def tensorflow(scratch):
    return _rows(scratch, "training in TensorFlow", stacks.tensorflow(), _TENSORFLOW, 15)


def jax(scratch):
    return _rows(scratch, "training in JAX", stacks.jax(), _JAX, 21)


def vllm(scratch):
    return _rows(scratch, "the start of vLLM", stacks.vllm(), _VLLM, 11)


def idle(scratch):
    return _rows(scratch, "an empty program with no wheels", {}, "", 51)


def _rows(scratch, what, roots, code, pairs):
    folder, python = scratch / "workspace", tools.bare_python()
    (merged := folder / "wheels/merged").mkdir(parents=True)
    split = [
        stacks.merge([root], folder / "wheels" / name, bytecode=False)
        for name, root in roots.items()
    ]
    stacks.merge(roots.values(), merged, bytecode=False)
    (folder / "BUILD.bazel").write_text(_BUILD.format(split=list(roots)))
    (folder / "job.py").write_text(code)
    (folder / "requirements_lock.txt").touch()
    with bazel.Workspace(folder, scratch, scratch / "output", is_timed=True) as workspace:
        workspace.must("build", "--incompatible_default_to_explicit_init_py", "ours", "peer")

    def job(*command, path=()):
        env = {**_VARIABLES, "PYTHONPATH": ":".join(map(str, path))}
        return process(*_OFFLINE, *command, env=env)

    ours = job(installed_torchld(scratch), "run", "--", python, folder / "job.py", path=split)
    peer = job(python, folder / "job.py", path=[merged])
    yield compare(f"`torchld run`, {what}", ours, "Python, merged wheels", peer, pairs=pairs)
    ours, peer = (job(folder / "bazel-bin" / name) for name in ("ours", "peer"))
    yield compare(
        f"`py_torch_binary`, {what}", ours, "`py_binary`, merged wheels", peer, pairs=pairs
    )
