"""A locked CUDA toolkit that will not compile."""

import tarfile

import pytest

from harness import images, wheel
from harness.commands import check, faults, only_fault, refusal, torchld


@pytest.fixture
def under(tmp_path):
    def under(mode):
        (file := tmp_path / f"{mode}.toml").write_text(f'toolkit = "{mode}"')
        return f"--settings={file}"

    return under


def test_whole_toolkit_passes(wheels, under):
    assert not faults(*wheels.toolkit(), under("locked"))
    assert "toolkit must be" in refusal(torchld("check", *wheels.roots, under("ours")))


@pytest.mark.parametrize(
    ("change", "pin"),
    [
        ({"without": "cuda-cccl"}, "nvidia-cuda-cccl==13.2.*"),
        ({"without": "nvvm"}, "nvidia-nvvm==13.2.1"),
        ({"nvvm": "13.5.79"}, "nvidia-nvvm==13.2.1"),
        ({"crt": "13.0.88"}, "nvidia-cuda-crt==13.2.1"),
    ],
)
def test_missing_or_mismatched_part(wheels, under, change, pin):
    fault = only_fault(*wheels.toolkit(**change))
    assert (fault["code"], fault["severity"]) == ("unusable-toolkit", "warning") and pin in fault[
        "fix"
    ]
    assert only_fault(*wheels.roots, under("locked"))["severity"] == "error"
    assert not faults(*wheels.roots, under("host"))


def test_locked_needs_a_compiler(wheels, under):
    roots = wheels.toolkit()[1:]
    assert not faults(*roots)
    fault = only_fault(*roots, under("locked"))
    assert fault["severity"] == "error" and "nvidia-cuda-nvcc==13.2.*" in fault["fix"]


def test_nvcc_of_another_cuda_than_torchs(wheels, stack):
    assert "but torch is for CUDA 12" in only_fault(*stack.roots, *wheels.toolkit())["message"]


def test_headers_of_another_release_are_only_a_warning(wheels, under):
    fault = only_fault(*wheels.toolkit(runtime="13.0.96"), under("locked"))
    assert fault["severity"] == "warning" and "nvidia-cuda-nvcc==13.0.*" in fault["fix"]


def test_its_ptx_counts_towards_the_driver(wheels, under):
    roots = wheels.toolkit()
    assert check(*roots)["needs"]["driver"] == "595"
    assert check(*roots, under("host"))["needs"]["driver"] == "580"
    assert not faults(*roots, "--driver=595")
    fault = only_fault(*roots, "--driver=580")
    assert (fault["code"], fault["severity"]) == ("driver-too-old", "warning")


def test_image_needs_a_compiler_that_nvcc_takes(wheels, tmp_path):
    files = [wheel.pack(root, tmp_path / "files") for root in wheels.toolkit()]
    program = wheel.compile_elf(tmp_path / "program")

    def found(name, members):
        return faults(*files, "--image", images.layout(tmp_path / name, images.glibc(), members))

    def debian(number):
        return {f"usr/bin/g++-{number}": program, "usr/bin/g++": images.link(f"g++-{number}")}

    assert "apt-get install g++" in found("none", {})[0]["fix"]
    assert not found("fitting", debian(15))
    assert "up to 15, and the image has GCC 16" in found("new", debian(16))[0]["message"]
    fedora = {"usr/bin/g++": program, "usr/libexec/gcc/x86_64-redhat-linux/16/cc1plus": program}
    assert "GCC 16" in found("fedora", fedora)[0]["message"]


def test_part_with_only_headers_is_seen_in_an_archive(wheels, tmp_path):
    with tarfile.open(tmp_path / "app.tar", "w") as archive:
        for root in wheels.toolkit():
            archive.add(root, f"wheels/{root.name}")
    assert not faults(tmp_path / "app.tar")
