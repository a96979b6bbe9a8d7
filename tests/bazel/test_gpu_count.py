"""Tests with a `gpu_count` share a list of device numbers, in Bazel's sandbox."""

import itertools
import json
import os
import re
import subprocess

import pytest

from harness.commands import environment, output, run

BUILD = """
load("@rules_pytorch//rules:defs.bzl", "py_torch_test")

[
    py_torch_test(name = name, srcs = ["job.py"], main = "job.py", gpu_count = count, tags = tags)
    for name, count, tags in [("a", 1, []), ("b", 1, None), ("c", 1, ["own"]), ("both", 2, [])]
]
"""
JOB = """
import json, os, sys, time

start = time.time()
print("started on", os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
time.sleep(float(os.environ.get("SECONDS_OF_WORK", 0)))
print("used", json.dumps([os.environ["CUDA_VISIBLE_DEVICES"].split(","), start, time.time()]))
"""
TESTS = [f"//gpus:{name}" for name in ("a", "b", "c", "both")]


@pytest.fixture(scope="module")
def built(workspace):
    (folder := workspace.folder / "gpus").mkdir()
    (folder / "BUILD.bazel").write_text(BUILD)
    (folder / "job.py").write_text(JOB)
    workspace.must("build", *TESTS)
    return (workspace.folder / "bazel-bin/gpus").resolve()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes the environment of a machine on which `nvidia-smi -L` prints `listing`."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def make(listing, visible):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'")
        (tmp_path / "nvidia-smi").chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TORCHLD_GPU_LOCKS": tmp_path}
        return env if visible is None else env | {"CUDA_VISIBLE_DEVICES": visible}

    return make


def uses(workspace, monkeypatch, devices, *flags):
    """The devices, the start and the end of each test."""
    monkeypatch.setitem(workspace.env, "CUDA_VISIBLE_DEVICES", devices)
    flags += ("--jobs=4", "--local_test_jobs=4", "--test_env=SECONDS_OF_WORK=2")
    status, log = workspace.test(*flags, "--nocache_test_results", *TESTS)
    assert status == 0 and "sandbox" in log, log
    return [json.loads(each) for each in re.findall(r"used (.*)", log)]


def most_at_once(found):
    """On any one device."""
    return max(
        sum(device in devices and start <= moment < end for devices, start, end in found)
        for own, moment, _ in found
        for device in own
    )


def test_no_two_tests_have_one_device(workspace, built, monkeypatch):
    found = uses(workspace, monkeypatch, "92,95")
    assert sorted(len(devices) for devices, _, _ in found) == [1, 1, 1, 2]
    assert {device for devices, _, _ in found for device in devices} == {"92", "95"}
    assert most_at_once(found) == 1
    pairs = itertools.combinations(found, 2)
    assert any(a[1] < b[2] and b[1] < a[2] for a, b in pairs), "no two ran at once"


def test_tests_may_share_a_device(workspace, built, monkeypatch):
    flag = "--@rules_pytorch//rules:tests_per_gpu"
    try:
        assert most_at_once(uses(workspace, monkeypatch, "92,95", f"{flag}=2")) == 2
        assert "from 1 to 1000" in workspace.logged("build", f"{flag}=0", TESTS[0])[1]
    finally:
        workspace.must("build", *TESTS)


def test_killed_test_frees_its_device(built, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "GPU-7f3a", "TORCHLD_GPU_LOCKS": tmp_path}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    first = subprocess.Popen(built / "a", env=environment(env | {"SECONDS_OF_WORK": 99}), **pipes)
    assert first.stdout.readline() == "started on GPU-7f3a\n"
    second = subprocess.Popen(built / "b", env=environment(env), **pipes)
    assert "waiting for other tests" in next(x for x in second.stderr if x.startswith("torchld"))
    first.kill()
    assert '["GPU-7f3a"]' in second.communicate(timeout=60)[0]


def test_gpu_has_one_lock_under_its_number_and_its_uuid(built, machine):
    listing = "GPU 0: A100 (UUID: GPU-7f3a-11)\\n"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = machine(listing, None) | {"SECONDS_OF_WORK": 99}
    first = subprocess.Popen(built / "a", env=environment(env), **pipes)
    try:
        assert first.stdout.readline() == "started on 0\n"
        second = subprocess.Popen(built / "b", env=environment(machine(listing, "GPU-7f")), **pipes)
        assert any("waiting for other tests" in line for line in second.stderr)
    finally:
        first.kill()
    assert '["GPU-7f"]' in second.communicate(timeout=60)[0]


@pytest.mark.parametrize(
    ("visible", "words"),
    [
        ("", "CUDA_VISIBLE_DEVICES names none"),
        ("3,3,-1,4", "CUDA_VISIBLE_DEVICES names 1"),
        (None, "nvidia-smi lists 1"),
    ],
)
def test_too_few_devices_fail_in_one_line(built, machine, visible, words):
    env = machine("GPU 0: NVIDIA H100 (UUID: GPU-7f3a)\n", visible) | {"TORCHLD_DISABLE": 1}
    done = run(built / "both", env=env)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert f"needs 2 GPUs, but {words}" in done.stderr
    if visible is None:
        assert '["0"]' in output(run(built / "a", env=env))


SLICES = [f"MIG-{number}c6d" for number in range(7)]
PARTITIONED = "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5b)\n" + "".join(
    f"  MIG 1g.5gb      Device  {number}: (UUID: {uuid})\n" for number, uuid in enumerate(SLICES)
)
WHOLE = "GPU 1: NVIDIA A100 (UUID: GPU-1111)\nGPU 2: NVIDIA A100 (UUID: GPU-2222)\n"


@pytest.mark.parametrize("visible", [None, "0", "GPU-5d"])
def test_seven_tests_run_at_once_on_seven_mig_slices(built, machine, visible):
    env = environment(machine(PARTITIONED, visible) | {"SECONDS_OF_WORK": 99})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    tests = [subprocess.Popen(built / "a", env=env, **pipes) for _ in SLICES]
    try:
        lines = [next(x for x in test.stdout if "started" in x or "waiting" in x) for test in tests]
    finally:
        for test in tests:
            test.kill()
            test.communicate()
    assert sorted(lines) == [f"started on {uuid}\n" for uuid in SLICES]


@pytest.mark.parametrize(
    ("listing", "visible", "expected"),
    [
        (PARTITIONED + WHOLE, None, ["GPU-1111", "GPU-2222"]),
        (PARTITIONED + WHOLE, "1,0", SLICES[:2]),
        (PARTITIONED, ",".join(SLICES[5:]), SLICES[5:]),
        (
            PARTITIONED.replace("MIG-", "MIG-GPU-5d5b/"),
            None,
            ["MIG-GPU-5d5b/0c6d", "MIG-GPU-5d5b/1c6d"],
        ),
    ],
    ids=["enough whole GPUs", "one whole GPU", "named slices", "names before driver 470"],
)
def test_two_devices_are_whole_gpus_or_else_slices(built, machine, listing, visible, expected):
    done = run(built / "both", env=machine(listing, visible))
    assert done.returncode == 0 and json.dumps(expected) in done.stdout
    assert ("gets MIG slices" in done.stderr) == expected[0].startswith("MIG-")


def test_one_flag_leaves_them_out_and_keeps_their_checks(workspace, built):
    status, log = workspace.test("--test_tag_filters=-requires-gpu", "//gpus:all")
    assert status == 0 and "4 tests pass" in log and log.count("OK: 0 errors") == 4, log
