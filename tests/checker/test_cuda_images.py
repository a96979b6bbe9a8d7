"""What NVIDIA's container toolkit and cuda-compat make of an image."""

import pytest

from harness import fat_binaries
from harness.commands import check, faults, only_fault, output, torchld
from harness.images import LIBRARIES, glibc, layout, link
from harness.wheel import compile_elf

COMPAT, LIBCUDA = "usr/local/cuda-13.0/compat", "libcuda.so.580.65.06"
USUAL_LINK = {"usr/local/cuda": link("cuda-13.0")}
REQUIRED = "cuda>=12.4 brand=tesla,driver>=535,driver<536 brand=nvidia,driver>=535,driver<536"


@pytest.fixture
def in_image(wheels, tmp_path):
    """The arguments that check a wheel for CUDA 13 in an image, with this libcuda if any."""
    (app := wheels.add("app")).library("app/libcudart.so.13")
    source = fat_binaries.section("sm_80")
    app.extension("app.core", source=source, needs=["libcudart.so.13"], runpath="$ORIGIN")

    def arguments(files, *variables):
        return app.root, "--image", layout(tmp_path / "image", glibc(), files, variables=variables)

    return arguments


@pytest.fixture
def libcuda(tmp_path):
    return compile_elf(tmp_path / LIBCUDA)


def test_compat_serves_only_data_centre_gpus(in_image, libcuda):
    options = (*in_image({f"{COMPAT}/{LIBCUDA}": libcuda, **USUAL_LINK}), "--driver=535")
    assert not faults(*options, "--gpu=A100")
    assert only_fault(*options, "--gpu=RTX 3090")["severity"] == "error"
    assert only_fault(*options)["severity"] == "warning"


def test_compat_works_only_over_the_drivers_of_its_release(in_image, libcuda):
    options = (*in_image({f"{COMPAT}/{LIBCUDA}": libcuda, **USUAL_LINK}), "--gpu=A100")
    assert "does not work over driver 525" in only_fault(*options, "--driver=525")["fix"]


def test_compat_that_lists_its_drivers(in_image, tmp_path):
    section = '__attribute__((section(".note.cuda.fwd_compatibility"), used))'
    source = f'{section} const char note[] = "{{\\"driver\\":[545,580]}}";'
    libcuda = compile_elf(tmp_path / LIBCUDA, source=f'{source} const char big[1 << 20] = "x";')
    options = (*in_image({f"{COMPAT}/{LIBCUDA}": libcuda, **USUAL_LINK}), "--gpu=A100")
    assert not faults(*options, "--driver=545")
    assert only_fault(*options, "--driver=535")["severity"] == "error"


@pytest.mark.parametrize(
    ("folder", "library_path", "is_used"),
    [
        (COMPAT, "", False),
        (COMPAT, f"/{COMPAT}", True),
        (f"{COMPAT}/lib.real", "", False),
        (f"{COMPAT}/lib.real", f"/{COMPAT}/lib", True),
        (LIBRARIES, f"/{LIBRARIES}", False),
    ],
)
def test_compat_must_be_where_the_loader_looks(in_image, libcuda, folder, library_path, is_used):
    options = in_image({f"{folder}/{LIBCUDA}": libcuda}, f"LD_LIBRARY_PATH={library_path}")
    assert bool(faults(*options, "--gpu=A100", "--driver=535")) != is_used


@pytest.mark.parametrize(
    ("variables", "host", "is_refused"),
    [
        ([f"NVIDIA_REQUIRE_CUDA={REQUIRED}"], "--driver=550", False),
        ([f"NVIDIA_REQUIRE_CUDA={REQUIRED}"], "--driver=545", True),
        ([f"NVIDIA_REQUIRE_CUDA={REQUIRED}"], "--driver=535 --gpu=A100", False),
        ([f"NVIDIA_REQUIRE_CUDA={REQUIRED}"], "--driver=535 --gpu=rtx3090", True),
        ([f"NVIDIA_REQUIRE_CUDA={REQUIRED}"], "--gpu=rtx3090", False),
        ([f"NVIDIA_REQUIRE_CUDA={REQUIRED}", "NVIDIA_DISABLE_REQUIRE=true"], "--driver=545", False),
        (["CUDA_VERSION=12.4.1"], "--driver=545", True),
        (["NVIDIA_REQUIRE_ARCH=arch>=8.0"], "--gpu=T4", True),
        (["NVIDIA_REQUIRE_ARCH=arch>=8.0"], "--gpu=A100", False),
        (["NVIDIA_REQUIRE_CUDA=cuda=12.4"], "--driver=550", False),
        (["NVIDIA_REQUIRE_CUDA=cuda>12.4"], "--driver=550", True),
        (["NVIDIA_REQUIRE_CUDA=cuda>=12.0,cuda<13"], "--driver=575", False),
        (["NVIDIA_REQUIRE_CUDA=cuda>=12.0,cuda<13"], "--driver=580", True),
        (["NVIDIA_REQUIRE_CUDA=cuda>=12.4,"], "--driver=550", False),
        (["NVIDIA_REQUIRE_CUDA=cuda>=12.4 nonsense"], "--driver=550", False),
        (["NVIDIA_REQUIRE_CUDA="], "--driver=550", False),
        (["NVIDIA_DRIVER_CAPABILITIES=utility,video"], "--gpu=A100", True),
        (["NVIDIA_DRIVER_CAPABILITIES=utility,video"], "", False),
        (["NVIDIA_DRIVER_CAPABILITIES=all"], "--gpu=A100", False),
    ],
)
def test_container_toolkit(wheels, tmp_path, variables, host, is_refused):
    wheels.add("app").extension("app.core")
    image = layout(tmp_path / "image", glibc(), variables=variables)
    found = faults(*wheels.roots, "--image", image, *host.split())
    assert [(x["code"], x["severity"]) for x in found] == [
        ("container-toolkit", "error")
    ] * is_refused


@pytest.mark.parametrize(
    ("requirement", "host", "is_settled"),
    [
        (REQUIRED, "--driver=550", True),
        (REQUIRED, "--driver=535 --gpu=A100", False),
        (REQUIRED, "--gpu=A100", False),
        ("brand=tesla driver>=535", "--driver=535", True),
        ("brand=tesla,driver>=535", "--driver=535", False),
        ("brand!=tesla", "--gpu=A100", False),
        ("driver>=535.104", "--driver=535", False),
        ("driver>=535.104", "--driver=550", True),
        ("cuda<13", "--driver=999", False),
        ("arch>=8.0", "--driver=550", False),
        ("arch>=8.0", "--gpu=A100", True),
    ],
)
def test_requirement_that_the_hosts_do_not_settle(wheels, tmp_path, requirement, host, is_settled):
    wheels.add("app").extension("app.core")
    image = layout(tmp_path / "image", glibc(), variables=[f"NVIDIA_REQUIRE_CUDA={requirement}"])
    arguments = (*wheels.roots, "--image", image, *host.split())
    assert check(*arguments)["not_checked"] == ({} if is_settled else {"variables": 1})
    last = output(torchld("check", *arguments)).splitlines()[-1]
    assert ("Not checked: whether the hosts meet 1 variable" in last) != is_settled


@pytest.mark.parametrize(
    "condition", ["cuda==12.4", "cuda>=12.x", "cudnn>=9", "brand>tesla", "12.4", '"cuda>=12.4"']
)
def test_condition_that_the_toolkit_cannot_read(wheels, tmp_path, condition):
    wheels.add("app").extension("app.core")
    variables = [f"NVIDIA_REQUIRE_CUDA=cuda>=13.0 {condition} driver>=550"]
    image = layout(tmp_path / "image", glibc(), variables=variables)
    fault = only_fault(*wheels.roots, "--image", image, "--driver=550")
    assert fault["severity"] == "error" and f"cannot read {condition} " in fault["message"]
