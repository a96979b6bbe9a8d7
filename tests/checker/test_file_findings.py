"""Findings about a file itself: damaged, or built for another host, machine or Python."""

import pytest

from harness.commands import assert_fails_to_load, check, faults, only_fault
from harness.wheel import compile_elf


def set_machine(path, number):
    data = bytearray(path.read_bytes())
    data[18:20] = number.to_bytes(2, "little")
    path.write_bytes(data)


def test_executable_stack(stack):
    flags = ("-shared", "-Wl,-z,execstack")
    stack.wheel("ops").library("ops/libops.so", needs=["libc10.so"], flags=flags)
    fault = only_fault(*stack.roots)
    assert (fault["code"], fault["severity"]) == ("executable-stack", "warning")
    assert only_fault(*stack.roots, "--platform=manylinux_2_41_x86_64")["severity"] == "error"


def test_host_too_old(stack):
    # These fixtures call dlopen, whose newest version is GLIBC_2.34.
    assert check(*stack.roots)["minimum_host"]["glibc"] == "2.34"
    assert not faults(*stack.roots, "--platform=manylinux_2_34_x86_64")
    found = faults(*stack.roots, "--platform=manylinux2014_x86_64")
    assert {fault["code"] for fault in found} == {"host-too-old"} and "GLIBC_2.34" in found[0][
        "message"
    ]


def test_default_baseline_is_the_highest_tag_and_binds_only_wheels_with_one(stack, tmp_path):
    newer = compile_elf(
        tmp_path / "libstdc++.so.6", defines=["_ZSt3newv"], version="GLIBCXX_3.4.30"
    )
    ops = stack.wheel("ops", tag="py3-none-manylinux_2_28_x86_64")
    ops.library("ops/ops.so", needs=["libc10.so", newer], calls=["_ZSt3newv"])
    fault = only_fault(*stack.roots)
    assert fault["distribution"] == "ops" and "GLIBCXX_3.4.30" in fault["message"]
    stack.wheel("modern", tag="py3-none-manylinux_2_35_x86_64")
    assert not faults(*stack.roots)


def test_wrong_architecture(stack):
    for path in stack["torchvision"].rglob("*.so*"):
        set_machine(path, 183)
    assert_fails_to_load(stack.roots, "torchvision/image.so: cannot open")
    fault = only_fault(*stack.roots)
    assert (fault["code"], fault["severity"]) == ("wrong-architecture", "error")
    assert "aarch64" in fault["message"]


def test_stack_for_another_machine_is_green_as_a_whole(stack):
    for path in (*stack.folder.glob("wheels/**/*.so*"), stack.file("torch_shm_manager")):
        set_machine(path, 183)
    assert check(*stack.roots, "--strict")["platform"] == "linux_aarch64"
    assert not faults(*stack.roots)
    assert not check(*stack.roots, "--platform=manylinux_2_34_x86_64")["ok"]


def test_wrong_python_abi(stack):
    ops = stack.wheel("ops")
    ops.extension("ops._C", suffix=".cpython-39-x86_64-linux-gnu.so", needs=["libc10.so"])
    assert_fails_to_load(stack.roots, "No module named 'ops._C'", "import ops._C")
    assert "is for Python 3.9, not 3.11" in only_fault(*stack.roots)["message"]
    ops.extension("ops._C", needs=["libc10.so"])
    assert not faults(*stack.roots)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:5000], "cut short"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_library(stack, damage, cause):
    path = stack.file("libnccl.so.2")
    path.write_bytes(damage(path.read_bytes()))
    fault = only_fault(*stack.roots)
    assert (fault["code"], fault["severity"]) == ("damaged-library", "error")
    assert "libnccl.so.2" in fault["message"] and cause in fault["message"]


def test_linker_script_is_no_damage(stack):
    stack.wheel("dev").text("dev/libdev.so", "/* GNU ld script */\nINPUT(libdev.so.1)\n")
    assert not faults(*stack.roots)
