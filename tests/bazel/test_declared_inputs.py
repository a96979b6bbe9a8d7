"""As on a remote worker, actions and tests see only their declared inputs and a bare system."""

import os

import pytest

from harness import bazel, tools


@pytest.fixture(scope="module")
def sealed(workspace):
    # Bazel's own tools and the toolchain's Python are not inputs in this harness.
    python = tools.bare_python()
    mounts = ["/bin", "/etc", "/lib", "/lib64", "/usr", bazel.installation() / "lib"]
    mounts += [python.parents[1], python.resolve().parents[1]]
    flags = [f"--sandbox_add_mount_pair={each}" for each in mounts if os.path.exists(each)]
    flags += ["--experimental_use_hermetic_linux_sandbox", "--spawn_strategy=linux-sandbox"]
    workspace.must("clean")
    yield lambda verb, *arguments: workspace.logged(verb, *flags, "--test_output=all", *arguments)
    workspace.must("clean")  # Other tests expect to see these actions run.


def test_the_sandbox_hides_the_checkout(sealed):
    _, log = sealed("test", f"--run_under=ls {tools.REPOSITORY}", "//:main")
    assert f"cannot access '{tools.REPOSITORY}'" in log, log


def test_programs_and_checks_pass(sealed):
    names = "main main.check own_settings.check by_name.check zipper.check shared waived"
    status, log = sealed("test", *(f"//:{name}" for name in names.split()))
    assert status == 0 and "7 tests pass" in log, log
    # Bazel 8.7 mounts /proc in this sandbox, and Bazel 7.7 and 9.0 do not.
    _, listing = sealed("test", "--run_under=ls /proc/self/maps", "//:main")
    lacks_proc = "cannot access '/proc/self/maps'" in listing
    assert ("/proc is not mounted" in log) == lacks_proc, log
    assert ("Imported 2 wheels." in log) != lacks_proc, log


def test_declared_inputs_are_enough_for_an_import(sealed):
    flags = ["--sandbox_add_mount_pair=/proc", "--nocache_test_results"]
    status, log = sealed("test", *flags, "//:own_settings.check")
    assert status == 0 and "0 warnings" in log and "Imported 2 wheels." in log, log


def test_lost_wheel_fails_the_check_and_the_audit(sealed):
    for command in (["test", "//:dropped.check"], ["build", *bazel.AUDIT, "//:plain_dropped"]):
        status, log = sealed(*command)
        assert status and "error[missing-library]: libcudnn.so.9" in log, log
