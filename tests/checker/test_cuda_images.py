"""What NVIDIA's container toolkit and cuda-compat make of an image."""

import pytest

from harness import fat_binaries
from harness.commands import check, errors, faults, only_error, only_fault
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
        image = layout(tmp_path / "image", glibc(), files, variables=variables)
        return app.root, "--no-live", "--image", image

    return arguments


@pytest.fixture
def any_driver_in_image(wheels, tmp_path):
    """The arguments that check, in an image, a wheel that asks nothing of the driver."""
    wheels.add("app").extension("app.core")

    def arguments(files, *variables):
        image = layout(tmp_path / "image", glibc(), files, variables=variables)
        return *wheels.roots, "--no-live", "--image", image

    return arguments


@pytest.fixture
def libcuda(tmp_path):
    return compile_elf(tmp_path / LIBCUDA)


@pytest.fixture
def libcuda_with_list(tmp_path):
    """A libcuda whose ELF note says that it works over driver 545."""
    section = '__attribute__((section(".note.cuda.fwd_compatibility"), used))'
    source = f'{section} const char note[] = "{{\\"driver\\":[545,580]}}";'
    return compile_elf(tmp_path / LIBCUDA, source=f'{source} const char big[1 << 20] = "x";')


def test_compat_serves_only_data_centre_gpus(in_image, libcuda):
    options = (*in_image({f"{COMPAT}/{LIBCUDA}": libcuda, **USUAL_LINK}), "--driver=535")
    assert not faults(*options, "--gpu=A100")
    of_the_wheel, of_the_image = errors(*options, "--gpu=RTX 3090")
    assert "built for CUDA 13" in of_the_wheel["message"] and "804" in of_the_image["message"]
    assert only_fault(*options)["severity"] == "warning"


def test_compat_works_only_over_the_drivers_of_its_release(in_image, libcuda):
    options = (*in_image({f"{COMPAT}/{LIBCUDA}": libcuda, **USUAL_LINK}), "--gpu=A100")
    assert "does not work over driver 525" in only_error(*options, "--driver=525")["fix"]


def test_compat_that_lists_its_drivers(in_image, libcuda_with_list):
    options = (*in_image({f"{COMPAT}/{LIBCUDA}": libcuda_with_list, **USUAL_LINK}), "--gpu=A100")
    assert not faults(*options, "--driver=545")
    assert "built for CUDA 13" in only_error(*options, "--driver=535")["message"]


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
    ("gpus", "driver", "expected"),
    [
        ("RTX 4090", 570, ("error", "804")),
        ("RTX 4090", 545, ("error", "804")),
        ("RTX 4090", 580, None),
        ("RTX 4090", 590, None),
        ("RTX A6000", 570, ("warning", "804")),
        ("A100,RTX A6000,RTX 4090", 570, ("error", "804")),
        ("A100", 570, None),
        ("A100", 545, ("warning", "803")),
        ("Jetson AGX Orin", 540, None),
    ],
)
def test_toolkit_turns_compat_on_for_any_gpu(any_driver_in_image, libcuda, gpus, driver, expected):
    files = {f"{COMPAT}/{LIBCUDA}": libcuda, **USUAL_LINK}
    options = any_driver_in_image(files, "NVIDIA_DISABLE_REQUIRE=1")
    arguments = (*options, f"--gpu={gpus}", f"--driver={driver}")
    if expected is None:
        assert not faults(*arguments)
    else:
        fault, (severity, number) = only_fault(*arguments), expected
        assert (fault["code"], fault["severity"]) == ("driver-too-old", severity)
        assert f"error {number}" in fault["message"]
        assert "Delete /usr/local/cuda/compat from the image" in fault["fix"]


def test_newer_toolkit_reads_the_list_of_drivers(any_driver_in_image, libcuda_with_list):
    files = {f"{COMPAT}/{LIBCUDA}": libcuda_with_list, **USUAL_LINK}
    options = (*any_driver_in_image(files), "--gpu=RTX 4090")
    assert only_fault(*options, "--driver=545")["severity"] == "error"
    assert only_fault(*options, "--driver=570")["severity"] == "warning"


@pytest.mark.parametrize(
    ("folder", "library_path", "severities"),
    [
        (COMPAT, "", []),
        (COMPAT, f"/{COMPAT}", ["error"]),
        (f"{COMPAT}/lib.real", f"/{COMPAT}/lib", []),
    ],
)
def test_geforce_with_compat_outside_the_toolkits_folder(
    any_driver_in_image, libcuda_with_list, folder, library_path, severities
):
    files = {f"{folder}/{LIBCUDA}": libcuda_with_list}
    options = any_driver_in_image(files, f"LD_LIBRARY_PATH={library_path}")
    found = faults(*options, "--gpu=RTX 4090", "--driver=570")
    assert [fault["severity"] for fault in found] == severities


@pytest.mark.parametrize("has_compat", [False, True])
def test_advice_does_not_lead_to_error_804(any_driver_in_image, libcuda, has_compat):
    files = {f"{COMPAT}/{LIBCUDA}": libcuda, **USUAL_LINK} if has_compat else {}
    options = any_driver_in_image(files, "NVIDIA_REQUIRE_CUDA=cuda>=13.0")
    found = faults(*options, "--gpu=RTX 4090", "--driver=570")
    (fix,) = (fault["fix"] for fault in found if fault["code"] == "container-toolkit")
    assert ("NVIDIA_DISABLE_REQUIRE" in fix) != has_compat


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
        (["NVIDIA_REQUIRE_CUDA=brand!=tesla"], "--gpu=A100", False),
        (["NVIDIA_REQUIRE_CUDA=driver>=535.104"], "--driver=535", False),
        (["NVIDIA_REQUIRE_CUDA=driver>=535.104"], "--driver=530", True),
        (["NVIDIA_REQUIRE_CUDA=cuda==12.4 cuda>=12.x 12.4"], "--driver=550", False),
        (["NVIDIA_DRIVER_CAPABILITIES=utility,video"], "--gpu=A100", True),
        (["NVIDIA_DRIVER_CAPABILITIES=utility,video"], "", False),
        (["NVIDIA_DRIVER_CAPABILITIES=all"], "--gpu=A100", False),
    ],
)
def test_variables_that_only_legacy_mode_reads(any_driver_in_image, variables, host, is_refused):
    report = check(*any_driver_in_image({}, *variables), *host.split())
    found = [each for each in report["findings"] if each["severity"] != "note"]
    expected = [("container-toolkit", "warning")] if is_refused else []
    assert [(each["code"], each["severity"]) for each in found] == expected
    assert all("legacy mode" in each["message"] for each in found)
    assert report["not_checked"] == {}


def test_users_of_legacy_mode_can_make_it_an_error(any_driver_in_image, tmp_path):
    settings = tmp_path / "torchld.toml"
    settings.write_text('[severity]\ncontainer-toolkit = "error"\n')
    options = any_driver_in_image({}, "NVIDIA_REQUIRE_CUDA=cuda>=12.4")
    fault = only_error(*options, "--driver=545", f"--settings={settings}")
    assert fault["code"] == "container-toolkit"
