"""GPU code against the declared GPUs and driver, and what a host must supply."""

import random

import pytest

import torchld as api
from harness import fat_binaries, wheel
from harness.commands import check, faults, only_fault, output, refusal, torchld
from torchld.nvidia import gpus


def build(wheels, cuda=12, code="", name="app", **files):
    """A wheel with one module for each keyword, which lists the entries of its GPU code."""
    if not wheels.roots:
        wheels.add("runtime", code=False).library(f"runtime/lib/libcudart.so.{cuda}")
    (app := wheels.add(name)).text(f"{name}/__init__.py", code)
    for module, entries in files.items():
        source = fat_binaries.section(*([entries] if isinstance(entries, str) else entries))
        app.extension(f"{name}.{module}", source=source, needs=[f"libcudart.so.{cuda}"])
    return wheels.roots


@pytest.mark.parametrize(
    ("text", "number"),
    {
        "sm_90": 90,
        "SM_90a": 90,
        "9.0": 90,
        "12.0": 120,
        "sm_130": 130,
        "Tesla K80": 37,
        "GeForce GTX 1080 Ti": 61,
        "TITAN X (Pascal)": 61,
        "GTX TITAN X": 52,
        "Tesla V100-SXM2-32GB": 70,
        "nvidia-tesla-t4": 75,
        "Quadro RTX 6000": 75,
        "A100-80GB": 80,
        "A10G": 86,
        "NVIDIA RTX A6000": 86,
        "rtx3080ti": 86,
        "Jetson Orin Nano": 87,
        "L40S": 89,
        "NVIDIA RTX 6000 Ada Generation": 89,
        "NVIDIA H100 80GB HBM3": 90,
        "GH200": 90,
        "H20": 90,
        "GB200": 100,
        "B300": 103,
        "rtx 5090": 120,
        "NVIDIA RTX PRO 6000 Blackwell Server Edition": 120,
        "DGX Spark": 121,
        "NVIDIA GeForce RTX 4090 D": 89,
        "NVIDIA GeForce RTX 4070 Ti SUPER": 89,
        "NVIDIA GeForce RTX 3080 Laptop GPU": 86,
        "NVIDIA RTX 4000 SFF Ada Generation": 89,
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": 120,
        "NVIDIA A100-SXM4-80GB MIG 1g.10gb": 80,
        "GRID A100D-80C": 80,
        "NVIDIA A10-24Q": 86,
        "NVIDIA H100 NVL": 90,
        "NVIDIA GH200 144G HBM3e": 90,
        "NVIDIA H20-3e": 90,
        "nvidia-h100-mega-80gb": 90,
        "Tesla P100-PCIE-16GB": 60,
    }.items(),
)
def test_model_as_people_write_it(text, number):
    assert [gpu.number for gpu in gpus.parse_all([text])] == [number]


@pytest.mark.parametrize(
    "text",
    [
        *("MI300X", "H1000", "", "sm_9", "A100 H100", "sm_80 sm_90", "12.8", "TITAN X"),
        *("RTX 6000D", "RTX 6000", "p4d.24xlarge", "p6-b200.48xlarge", "a2-highgpu-1g", "m4.large"),
    ],
)
def test_unknown_model_is_refused(wheels, text):
    line = refusal(torchld("check", wheels.add("app").root, f"--gpu={text}"))
    assert repr(text) in line and ("sm_90" in line or "more than one" in line)


@pytest.mark.parametrize("text", ["12.4", "latest", "535.x"])
def test_bad_driver_is_refused(wheels, text):
    assert "535.104.05" in refusal(torchld("check", wheels.add("app").root, "--driver", text))


@pytest.mark.parametrize(
    ("entries", "runs", "fails"),
    [
        ("sm_80", "8.0,8.6,8.9", "7.5,9.0"),
        ("sm_70", "7.0,7.5", "7.2"),
        ("sm_86", "8.6,8.9", "8.0"),
        ("sm_89", "8.9", "8.7"),
        ("sm_87", "8.7", "8.9"),
        ("sm_120", "12.0,12.1", "10.0"),
        ("sm_90a", "9.0", "10.0"),
        ("sm_100a", "10.0", "10.3"),
        ("sm_100f", "10.0,10.3", "12.0"),
        ("compute_80@8.0", "8.0,8.7,9.0,12.0", "7.5"),
        ("compute_90a@8.0", "9.0", "10.0"),
    ],
)
def test_which_code_runs_where(wheels, entries, runs, fails):
    roots = build(wheels, core=entries)
    assert not faults(*roots, "--gpu", runs)
    found = [(f["code"], f["severity"], f["distribution"]) for f in faults(*roots, "--gpu", fails)]
    assert found == [("no-gpu-code", "error", "app")] * len(fails.split(","))


@pytest.mark.parametrize("entries", ["sm_80", "sm_86 sm_90"])
def test_ampere_code_may_run_on_a_jetson_orin(wheels, entries):
    fault = only_fault(*build(wheels, core=entries), "--gpu=Jetson AGX Orin", "--no-live")
    assert (fault["code"], fault["severity"]) == ("no-gpu-code", "warning")
    assert "may not run" in fault["message"] and "sm_87" in fault["fix"]


def test_file_that_cannot_run_on_an_orin_beside_one_that_may(wheels):
    found = faults(*build(wheels, core="sm_80", extra="sm_90"), "--gpu=Orin", "--no-live")
    assert [fault["severity"] for fault in found] == ["warning", "warning"]
    assert sorted("may not run" in fault["message"] for fault in found) == [False, True]


@pytest.mark.parametrize(("code", "severity"), [("sm_80", "warning"), ("sm_75", "error")])
def test_orin_may_not_need_the_ptx_that_its_driver_cannot_compile(wheels, code, severity):
    roots = build(wheels, core=f"{code} compute_75@8.7")
    fault = only_fault(*roots, "--gpu=Orin", "--driver=540", "--no-live")
    assert (fault["code"], fault["severity"]) == ("driver-too-old", severity)


def test_fix_says_which_way_to_go(wheels):
    roots = build(wheels, cuda=13, core="sm_75 sm_90")
    assert "older app or its build for CUDA 12" in only_fault(*roots, "--gpu=V100")["fix"]
    assert "newer app, built with CUDA 12.8" in only_fault(*roots, "--gpu=B200")["fix"]


def test_a_few_odd_kernels_decide_nothing(wheels):
    roots = build(wheels, core=["sm_80"] * 30 + ["sm_90a", "compute_50@8.0"])
    assert not faults(*roots, "--gpu=A100")
    assert only_fault(*roots, "--gpu=H100")["severity"] == "error"


@pytest.mark.parametrize(
    ("code", "extra", "severities"),
    [
        ("", "sm_90", ["warning"]),
        ("", "sm_90a", []),
        ("def f(): get_device_capability()", "sm_90", []),
    ],
)
def test_lost_part_is_a_warning_unless_it_is_chosen_by_gpu(wheels, code, extra, severities):
    roots = build(wheels, code=code, core="sm_80 sm_90", extra=extra)
    assert [fault["severity"] for fault in faults(*roots, "--gpu=A100")] == severities


@pytest.mark.parametrize(
    ("cuda", "enough", "too_old"), [(11, 450, 440), (12, 525, 520), (13, 580, 575)]
)
def test_driver_for_each_release_of_cuda(wheels, cuda, enough, too_old):
    build(wheels, cuda, core="sm_80")
    roots = build(wheels, cuda, name="other", core="sm_80")
    assert not faults(*roots, f"--driver={enough}.10.01")
    fault = only_fault(*roots, f"--driver=r{too_old}")
    assert (fault["code"], fault["severity"]) == ("driver-too-old", "error")
    assert f"Update the driver to {enough}" in fault["fix"]


def test_ptx_needs_the_driver_of_its_toolkit(wheels):
    roots = build(wheels, core="sm_80 compute_80@8.4")
    assert not faults(*roots, "--gpu=A100", "--driver=535")
    assert not faults(*roots, "--gpu=H100", "--driver=550")
    fault = only_fault(*roots, "--gpu=H100", "--driver=535")
    assert (fault["code"], fault["severity"]) == ("driver-too-old", "error")
    assert "PTX" in fault["message"] and "550" in fault["message"]


def test_ptx_of_a_part_is_a_warning_unless_a_neighbour_stands_in(wheels):
    roots = build(wheels, core="sm_90 sm_100", old="compute_80@9.0", hopper="sm_90a")
    assert not faults(*roots, "--gpu=H100", "--driver=570")
    assert only_fault(*roots, "--gpu=B200", "--driver=570")["severity"] == "warning"


def test_driver_that_does_not_know_the_gpu(wheels):
    fault = only_fault(*build(wheels, core="sm_100"), "--gpu=B200", "--driver=535")
    assert fault["code"] == "driver-too-old" and "570" in fault["message"]


@pytest.mark.parametrize(("gpu", "last", "next_one"), [("V100", 582, 590), ("K80", 475, 495)])
def test_driver_that_has_dropped_the_gpu(wheels, gpu, last, next_one):
    roots = build(wheels, cuda=11, core="sm_35 sm_70")
    assert not faults(*roots, "--gpu", gpu, "--driver", last)
    fault = only_fault(*roots, "--gpu", gpu, "--driver", next_one)
    assert (fault["code"], fault["severity"]) == ("driver-too-new", "error")


def test_code_that_is_compressed_with_zstd(wheels):
    roots = build(wheels, core="sm_80.zst sm_90")
    assert not faults(*roots, "--gpu=A100", "--driver=550")
    assert not faults(*roots, "--gpu=H100", "--driver=535")
    fault = only_fault(*roots, "--gpu=A100", "--gpu=A10", "--driver=535")
    assert (fault["code"], fault["severity"]) == ("driver-too-old", "error")
    assert "zstd" in fault["message"] and "550" in fault["fix"]
    roots = build(wheels, name="whole", core="sm_80.zst")
    assert only_fault(*roots, "--driver=535")["distribution"] == "whole"
    assert check(*roots)["needs"]["driver"] == "550"


def test_part_that_is_compressed_with_zstd_is_a_warning(wheels):
    roots = build(wheels, core="sm_80", extra="sm_80.zst")
    assert only_fault(*roots, "--gpu=A100", "--driver=535")["severity"] == "warning"


@pytest.mark.parametrize(
    ("function", "first", "before"),
    [
        ("cuMemcpyBatchAsync", 570, 565),
        ("cuMemcpyBatchAsync_v2_ptsz", 580, 575),
        ("cuTensorMapEncodeTiled", 525, 470),
    ],
)
def test_function_that_the_driver_lacks(wheels, function, first, before):
    (app := wheels.add("app")).text("app/__init__.py", "from . import core")
    app.extension("app.core", needs=["libcuda.so.1"], calls=["cuInit", function])
    assert not faults(app.root, "--driver", first)
    fault = only_fault(app.root, "--driver", before)
    assert (fault["code"], fault["severity"]) == ("driver-too-old", "error")
    assert fault["symbols"] == [function] and check(app.root)["needs"]["driver"] == str(first)
    app.text("app/__init__.py", "try: from . import core\nexcept ImportError: pass")
    app.extension("app.for_the_cpu")
    assert not faults(app.root, "--driver", before)


@pytest.mark.parametrize(("release", "is_dropped"), [("9.10.2.21", False), ("9.11.0.98", True)])
def test_cudnn_that_has_dropped_volta(wheels, tmp_path, release, is_dropped):
    cudnn = wheel.Wheel(tmp_path / "cudnn", "nvidia-cudnn-cu12", release)
    cudnn.library("nvidia/cudnn/lib/libcudnn_ops.so.9")
    roots = [*build(wheels, core="sm_70"), cudnn.root]
    assert not faults(*roots, "--gpu=T4")
    fixes = [each["fix"] for each in faults(*roots, "--gpu=V100")]
    assert fixes == ["Pin `nvidia-cudnn-cu12<9.11` and lock again."] * is_dropped


def test_nvidias_libraries_are_judged_by_their_release(wheels):
    cuda = wheels.add("cuda", code=False)
    cuda.library("cuda/lib/libcublas.so.13", source=fat_binaries.section("sm_75"))
    assert not faults(cuda.root, "--gpu=H100")
    assert "CUDA 13, which does not support V100" in only_fault(cuda.root, "--gpu=V100")["message"]


def test_only_the_build_for_the_locked_cuda_counts(wheels):
    roots = build(wheels, code="from . import core", core="sm_70")
    options = {"needs": ["libcudart.so.13"], "source": fat_binaries.section("sm_90")}
    wheel.compile_elf(roots[-1] / "app/libspare.so", **options)
    assert not faults(*roots, "--gpu=V100", "--driver=535")
    assert only_fault(*roots, "--gpu=H100")["code"] == "no-gpu-code"


def test_wheel_file_keeps_its_gpu_code(wheels, tmp_path):
    filler = f'const char filler[] __attribute__((section(".big"))) = "{"x" * 600_000}";'
    app = wheels.add("app")
    app.extension("app.core", source=filler + fat_binaries.section(*["sm_80"] * 200))
    assert only_fault(wheel.pack(app.root, tmp_path), "--gpu=H100")["code"] == "no-gpu-code"


def test_damaged_gpu_code_ends_in_a_report(wheels):
    roots = build(wheels, core=["sm_80 compute_80@8.0"] * 3)
    file = next(roots[-1].rglob("*.so"))
    whole, choose = file.read_bytes(), random.Random(0)
    start = whole.index(bytes.fromhex("50ed55ba"))
    for _ in range(60):
        at = start + choose.randrange(300)
        file.write_bytes(whole[:at] + choose.randbytes(4) + whole[at + 4 :])
        report = api.check(*roots, gpus="A100", driver=535, live=False)
        assert {each.code for each in report.findings} <= {
            "repaired",
            "no-gpu-code",
            "driver-too-old",
        }


def test_settings_flags_and_api_agree(wheels, tmp_path):
    roots = build(wheels, core="sm_80")
    assert check(*roots, cwd=tmp_path)["ok"]
    (tmp_path / "torchld.toml").write_text('gpus = ["h100", 8.0]\ndriver = 470')
    report = check(*roots, cwd=tmp_path)
    assert (report["gpus"], report["driver"]) == (["h100 (sm_90)", "sm_80"], "470")
    assert not report["ok"] and check(*roots, "--gpu=A100", "--driver=535", cwd=tmp_path)["ok"]
    assert api.check(*roots, gpus=["A100"], driver="535") and not api.check(*roots, gpus="H100")
    (tmp_path / "torchld.toml").write_text('gpus = ["H1"]')
    assert "torchld.toml: GPU 'H1'" in refusal(torchld("check", *roots, cwd=tmp_path))


def test_host_asks_nvidia_smi(wheels, tmp_path):
    roots, program = build(wheels, core="sm_80"), tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    env = {"PATH": program.parent}
    assert check(*roots, "--host", env=env)["gpus"] == []
    program.write_text("#!/bin/sh\nfor n in 1 2; do echo '535.104.05, NVIDIA Z9, 9.0'; done\n")
    program.chmod(0o755)
    report = check(*roots, "--host", env=env)
    assert (report["ok"], report["driver"]) == (False, "535.104.05")
    assert report["gpus"] == ["NVIDIA Z9 (sm_90)"]
    assert check(*roots, "--host", "--gpu=A100", env=env)["ok"]


def test_needs_are_whole_and_in_a_stable_order(wheels):
    build(wheels, core="sm_75 sm_80 compute_80@8.4")
    roots = build(wheels, name="other", core="sm_80 sm_90")
    (loader := wheels.add("loader")).library(
        "loader/libmain.so", needs=["libz.so.1", "libgomp.so.1"]
    )
    loader.text("loader/__init__.py", "import ctypes; ctypes.CDLL(__path__[0] + '/libmain.so')")
    loader.library("loader/libunused.so", needs=["libmpi.so.40"])
    needs = check(*roots)["needs"]
    assert list(needs.items()) == list(check(*reversed(roots))["needs"].items())
    assert needs.pop("glibc", "2").startswith("2")
    assert needs == {
        "libraries": ["libc.so.6", "libgomp.so.1", "libz.so.1"],
        "driver": "525",
        "gpus": ["sm_80", "sm_86", "sm_89", "sm_90"],
        "driver_by_gpu": {"sm_90": "550"},
    }
    text = output(torchld("check", *roots))
    assert "libgomp.so.1, libz.so.1." in text and "sm_89, sm_90 (driver 550)." in text
