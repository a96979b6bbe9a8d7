"""Findings about a file itself: damaged, or built for another host, machine or Python."""

import struct

import pytest

from harness.commands import assert_fails_to_load, check, faults, imports, only_fault
from harness.wheel import compile_elf, set_machine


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


@pytest.mark.parametrize(
    ("library", "version"),
    [
        ("libgcc_s.so.1", "GCC_12.0.0"),
        ("libz.so.1", "ZLIB_1.2.12"),
        ("libc.so.6", "GLIBC_ABI_DT_RELR"),
        ("libstdc++.so.6", "CXXABI_1.3.13"),
    ],
)
def test_platform_bounds_the_versions_of_every_host_library(wheels, tmp_path, library, version):
    bare = ("-shared", "-nostdlib")
    stub = compile_elf(tmp_path / library, defines=["new"], version=version, flags=bare)
    (app := wheels.add("app")).extension("app.core", needs=[stub], calls=["new"], flags=bare)
    fault = only_fault(app.root, "--platform=manylinux_2_17_x86_64")
    assert (fault["code"], fault["severity"]) == ("host-too-old", "error")
    assert version in fault["message"]
    assert not faults(app.root, "--platform=manylinux_2_39_x86_64")


def misaligned(path):
    data = bytearray(compile_elf(path, defines=["answer"]).read_bytes())
    (table,), (size, count) = struct.unpack_from("Q", data, 32), struct.unpack_from("HH", data, 54)
    rows = range(table, table + size * count, size)
    code = next(at for at in rows if struct.unpack_from("II", data, at) == (1, 5))  # LOAD, R+X
    struct.pack_into("Q", data, code + 8, struct.unpack_from("Q", data, code + 8)[0] + 8)
    path.write_bytes(data)


def for_freebsd(path):
    data = bytearray(compile_elf(path, defines=["answer"]).read_bytes())
    data[7] = 9
    path.write_bytes(data)


def program(path):
    compile_elf(path, defines=["answer", "main"], flags=("-pie", "-rdynamic"))


def not_for_dlopen(path):
    compile_elf(path, defines=["answer"], flags=("-shared", "-Wl,-z,nodlopen"))


def filter_of_an_absent_library(path):
    compile_elf(path, defines=["answer"], flags=("-shared", "-Wl,--filter=libgone.so.1"))


def with_a_broken_copy_for_newer_processors(path):
    compile_elf(path, defines=["answer"])
    compile_elf(path.parent / "glibc-hwcaps/x86-64-v2" / path.name)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (misaligned, "aligned"),
        (for_freebsd, "for Linux"),
        (program, "a program"),
        (not_for_dlopen, "dlopen"),
        (filter_of_an_absent_library, "libgone.so.1"),
        (with_a_broken_copy_for_newer_processors, "glibc-hwcaps"),
    ],
)
def test_file_that_glibc_refuses(wheels, build, cause):
    app = wheels.add("app")
    app.text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libown.so.1"], calls=["answer"], runpath="$ORIGIN/lib")
    build(app.root / "app/lib/libown.so.1")
    assert not imports(wheels.roots)
    assert cause in only_fault(app.root)["message"]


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
