"""Each kind of fault gives one finding, with its cause and its fix. A healthy stack gives none."""

import json

import pytest

from harness import mini
from harness.commands import assert_fails_to_load, check, faults, launched, only_fault, output
from harness.wheel import compile_elf, merge

NEW_ABI_FUNCTION = "_ZNK5torch8autograd4Node4nameB5cxx11Ev"
_OPEN_IMAGE = "import ctypes, os\nctypes.CDLL(os.path.dirname(__file__) + '/image.so')"


def test_healthy_stack_is_green_and_repairs_are_notes(stack):
    report = check(*stack.roots, "--strict")
    assert {finding["code"] for finding in report["findings"]} == {"repaired"}
    assert report["minimum_host"]["driver"] == "525"
    assert [finding["library"] for finding in check(stack.flat())["findings"]] == ["libnvrtc.so.12"]


def test_verdict_does_not_depend_on_the_host(stack):
    stack.drop("nvidia-nccl-cu12")
    env = {"LD_LIBRARY_PATH": stack.host("libnccl.so.2")}
    assert check(*stack.roots, env=env) == check(*stack.roots)
    assert only_fault(*stack.roots, env=env)["library"] == "libnccl.so.2"


def test_absolute_rpath_into_the_host_does_not_count(stack):
    stack.drop("nvidia-nccl-cu12")
    stack.drop("torch"), stack.drop("torchvision")
    stack.wheel("user").extension(
        "user", needs=["libnccl.so.2"], rpath=str(stack.host("libnccl.so.2"))
    )
    assert only_fault(*stack.roots)["code"] == "missing-library"


@pytest.mark.parametrize("with_record", [True, False])
def test_library_that_its_wheel_should_have_bundled(stack, with_record):
    stack.file("libnvjpeg*").unlink()
    if not with_record:
        next(stack["torchvision"].rglob("RECORD")).unlink()
    assert_fails_to_load(stack.roots, "libnvjpeg.02b6d700.so.12: cannot open")
    fault = only_fault(*stack.roots)
    assert (fault["severity"], fault["needed_by"]) == ("error", "torchvision/image.so")
    assert "torchvision 0.20.1 should have shipped it" in fault["message"]
    assert "torchvision.libs" in fault["searched"]


def test_near_miss_in_a_conda_prefix(stack, tmp_path):
    prefix = tmp_path / "conda"
    site = merge(stack.roots, prefix / "lib/python3.11/site-packages")
    compile_elf(
        site / "torchvision/image.so", needs=["libc10.so", "libjpeg.so.8"], rpath="$ORIGIN/../../.."
    )
    (prefix / "conda-meta").mkdir()

    def package(name, version, file):
        record = {"name": name, "version": version, "files": [file]}
        (prefix / f"conda-meta/{name}.json").write_text(json.dumps(record))

    package("torchvision", "0.20.1", "lib/python3.11/site-packages/torchvision/image.so")
    package("jpeg", "9e", "lib/libjpeg.so.9")
    compile_elf(prefix / "lib/libjpeg.so.9")
    fault = only_fault(prefix)
    assert fault["library"] == "libjpeg.so.8" and "libjpeg-turbo" in fault["fix"]
    assert "libjpeg.so.9 (conda package jpeg 9e)" in fault["message"]
    compile_elf(prefix / "lib/libjpeg.so.8")
    assert not faults(prefix)


def test_conda_interpreters_rpath_serves_every_library(tmp_path):
    compile_elf(tmp_path / "lib/libgomp.so.1", soname="libomp.so")
    compile_elf(
        tmp_path / "lib/python3.11/site-packages/torch/lib/libc10.so", needs=["libgomp.so.1"]
    )
    (tmp_path / "conda-meta").mkdir()
    assert only_fault(tmp_path)["code"] == "cannot-preload"
    compile_elf(tmp_path / "bin/python", rpath="$ORIGIN/../lib")
    assert check(tmp_path)["findings"] == []


@pytest.mark.parametrize(
    ("pin", "library"),
    [
        ("nvidia-cudnn-cu12==9.1.0.70", "libcudnn.so.9"),
        ("nvidia-cusolver-cu12==11.6.1.9", "libcusolver.so.11"),  # Needed late.
        ("nvidia-nvjitlink-cu12==12.4.127", "libnvJitLink.so.12"),  # Pinned by another wheel.
        ("nvidia-cusparselt-cu12==0.6.2", "libcusparseLt.so.0"),
        ("nvidia-cusparse-cu12==12.3.1.170", "libcusparse.so.12"),
    ],
)
def test_lock_that_lost_a_wheel(stack, pin, library):
    stack.drop(pin.partition("=")[0])
    fault = only_fault(*stack.roots)
    assert (fault["code"], fault["severity"], fault["library"]) == (
        "missing-library",
        "error",
        library,
    )
    assert f"Add `{pin}`" in fault["fix"]


def test_lock_that_lost_torch(stack):
    stack.drop("torch")
    assert (
        "Add `torch==2.5.1`"
        in next(f for f in faults(*stack.roots) if f["library"] == "libc10.so")["fix"]
    )


def test_pin_comes_through_extras_else_from_the_policy(stack):
    metadata = next(stack["torch"].rglob("METADATA"))
    lines = [
        line
        for line in metadata.read_text().splitlines()
        if "nccl" not in line and "cupti" not in line
    ]
    metadata.write_text("\n".join([*lines, "Requires-Dist: cuda-toolkit[cupti]==12.4.1"]))
    stack.drop("nvidia-cuda-cupti-cu12"), stack.drop("nvidia-nccl-cu12")

    def fixes():
        return {fault["library"]: fault["fix"].split("`")[1] for fault in faults(*stack.roots)}

    assert fixes() == {
        "libcupti.so.12": "cuda-toolkit[cupti]==12.4.1",
        "libnccl.so.2": "nvidia-nccl-cu12",
    }
    stack.wheel("cuda-toolkit", "12.4.1", ["nvidia-cuda-cupti-cu12==12.4.127.*; extra == 'cupti'"])
    assert fixes()["libcupti.so.12"] == "nvidia-cuda-cupti-cu12==12.4.127.*"


def test_pin_for_a_library_that_no_list_knows(stack):
    stack.wheel("ops", requires=["acme-blas==3.1"]).library(
        "ops/ops.so", needs=["libc10.so", "libblas.so.3"]
    )
    assert "`acme-blas==3.1`" in only_fault(*stack.roots)["fix"]


def test_built_for_another_torch_and_cxx_abi(stack):
    mini.torchvision(stack, "0.22.0", torch="2.7.0", calls=[NEW_ABI_FUNCTION, "_ZN2at5newerEv"])
    assert_fails_to_load(stack.roots, "undefined symbol: _ZN")
    fault = only_fault(*stack.roots)
    assert (fault["code"], fault["severity"], len(fault["symbols"])) == (
        "torch-mismatch",
        "error",
        2,
    )
    assert (
        "built for torch 2.7.0; you have 2.5.1" in fault["message"]
        and "C++ ABI" in fault["message"]
    )
    assert "`torchvision==0.20.1`" in fault["fix"]


def test_built_for_another_torch_of_the_same_abi(stack):
    mini.torchvision(stack, "0.21.0", torch="2.6.0", calls=["_ZN2at5newerEv"])
    assert "ABI" not in only_fault(*stack.roots)["message"]


def test_built_for_another_cuda(stack):
    mini.torchvision(stack, "0.15.1", torch="2.0.0", calls=["_ZN2at5olderEv"], cudart="11.0")
    assert_fails_to_load(stack.roots, "libcudart.so.11.0: cannot open")
    fault = only_fault(*stack.roots)
    assert fault["library"] == "libcudart.so.11.0" and "`torchvision==0.20.1`" in fault["fix"]
    assert "built for CUDA 11, but torch 2.5.1 uses CUDA 12" in fault["message"]


def test_second_file_for_another_cuda_is_the_same_finding_until_that_is_waived(stack, tmp_path):
    wheel = mini.torchvision(stack, "0.15.1", torch="2.0.0", cudart="11.0")
    wheel.extension("torchvision._C", needs=["libc10.so"], calls=["_ZN2at5olderEv"])
    wheel.text("torchvision/__init__.py", "import torch\nfrom . import _C\n" + _OPEN_IMAGE)
    assert_fails_to_load(stack.roots, "undefined symbol: _ZN2at5olderEv")
    assert only_fault(*stack.roots)["library"] == "libcudart.so.11.0"
    (tmp_path / "torchld.toml").write_text('[[waivers]]\ncode = "missing-library"\nreason = "No."')
    assert only_fault(*stack.roots, cwd=tmp_path)["code"] == "torch-mismatch"


def test_cuda_package_on_a_cpu_torch(stack):
    cpu = stack.wheel("torch", "2.5.1+cpu")
    cpu.library("torch/lib/libc10.so")
    vision = stack.wheel("torchvision", "0.20.1", ["torch==2.5.1"])
    vision.library("torchvision/_C.so", needs=["libc10.so", "libc10_cuda.so"])
    fault = only_fault(cpu.root, vision.root)
    assert "is a build without it" in fault["message"] and "same index" in fault["fix"]


def test_wheel_installed_over_another(stack):
    older = stack.wheel("nvidia-nccl-cu11", "2.14.3")
    older.library("nvidia/nccl/lib/libnccl.so.2", defines=["ncclInit"])
    site = merge([older.root], stack.flat())
    assert_fails_to_load([site], "undefined symbol: ncclCommRegister")
    fault = only_fault(site)
    assert (fault["library"], fault["symbols"]) == ("libnccl.so.2", ["ncclCommRegister"])
    assert "nvidia-nccl-cu11 2.14.3 overwrote" in fault["message"]
    assert fault["fix"].startswith("Remove nvidia-nccl-cu11")
    merge([stack["nvidia-nccl-cu12"]], site)
    fault = only_fault(site)
    assert (fault["code"], fault["severity"]) == ("overwritten-file", "warning")
    assert fault["message"].startswith("nvidia-nccl-cu12")


def test_two_wheels_ship_one_library(stack):
    stack.wheel("z-nccl").library("nvidia/nccl/lib/libnccl.so.2")
    fault = only_fault(*stack.roots)
    assert fault["code"] == "duplicate-library" and "nvidia-nccl-cu12 wins" in fault["message"]
    fault = only_fault(stack["z-nccl"], *stack.roots)
    assert fault["code"] == "missing-symbol" and "Remove z-nccl" in fault["fix"]


def test_library_too_old_under_the_same_version_tag(stack):
    older = stack.wheel("nvidia-nvjitlink-cu12", "12.1.105")
    older.library("nvidia/nvjitlink/lib/libnvJitLink.so.12", version="libnvJitLink.so.12")
    assert_fails_to_load(stack.roots, "undefined symbol: nvJitLinkComplete_12_4")
    fault = only_fault(*stack.roots)
    assert (
        fault["library"] == "libnvJitLink.so.12"
        and "`nvidia-nvjitlink-cu12==12.4.127`" in fault["fix"]
    )


def test_symbol_of_another_version(stack):
    path = stack.file("libnvJitLink.so.12")
    compile_elf(path, defines=["nvJitLinkComplete_12_4"], version="OTHER")
    assert_fails_to_load(stack.roots, "nvJitLinkComplete_12_4, version libnvJitLink.so.12")
    assert only_fault(*stack.roots)["library"] == "libnvJitLink.so.12"


def test_symbol_that_only_a_library_out_of_scope_has(stack):
    stack.wheel("ops").library("ops/ops.so", needs=["libc10.so"], calls=["ncclInit"])
    code = f"import ctypes, torch; ctypes.CDLL('{stack.file('ops.so')}')"
    assert_fails_to_load(stack.roots, "undefined symbol: ncclInit", code)
    assert only_fault(*stack.roots)["symbols"] == ["ncclInit"]


def test_symbols_that_are_weak_global_or_the_hosts_are_no_fault(stack):
    source = """
    __attribute__((weak)) int absent(void); double cos(double); void Py_Initialize(void);
    double use(double x) { Py_Initialize(); return absent() + cos(x); }
    """
    # cudaMalloc is global through libtorch_global_deps.so.
    ops = stack.wheel("ops").library(
        "ops/ops.so", needs=["libc10.so"], calls=["cudaMalloc"], source=source
    )
    output(launched(stack.roots, "-c", f"import ctypes, torch; ctypes.CDLL('{ops}')"))
    assert not faults(*stack.roots)


def test_underlinked_library_is_judged_with_its_user(stack):
    ops = stack.wheel("ops")
    ops.library("ops/libhalf.so", needs=["libc10.so"], calls=["other_half"])
    ops.library("ops/whole.so", needs=["libhalf.so"], defines=["other_half"], rpath="$ORIGIN")
    assert not faults(*stack.roots)


def test_missing_library_that_is_opened_by_name(stack):
    stack.file("libcudnn_ops.so.9").unlink()
    assert (
        output(launched(stack.roots, "-c", "import torch; print(torch.call('open_cudnnOps'))"))
        == "-1"
    )
    fault = only_fault(*stack.roots)
    assert (fault["severity"], fault["library"]) == ("error", "libcudnn_ops.so.9")
    assert "opened by name" in fault["message"] and "nvidia-cudnn-cu12" in fault["fix"]


def test_pruned_library_that_nothing_links(stack):
    nvrtc = stack.wheel("nvidia-cuda-nvrtc-cu12", "12.4.127")
    for name in ("libnvrtc.so.12", "libnvrtc-builtins.so.12.4", "libunused.so.1"):
        nvrtc.library(f"nvidia/cuda_nvrtc/lib/{name}", runpath="$ORIGIN")
    assert not faults(*stack.roots)
    stack.file("libunused.so.1").unlink()
    stack.file("libnvrtc-builtins.so.12.4").unlink()
    stack.file("libtorch_cuda_linalg.so").unlink()
    assert {(fault["library"], fault["severity"]) for fault in faults(*stack.roots)} == {
        ("libunused.so.1", "error"),
        ("libnvrtc-builtins.so.12.4", "error"),
        ("libtorch_cuda_linalg.so", "error"),
    }


def test_unmet_requirement_that_breaks_no_link_is_a_warning(stack):
    mini.torchvision(stack, torch="2.5.0")
    fault = only_fault(*stack.roots)
    assert (fault["code"], fault["severity"]) == ("unmet-requirement", "warning")
    assert not check(*stack.roots, "--strict")["ok"]


def test_severity_follows_the_kind_of_file(stack):
    extra = stack.wheel("extra")
    extra.library("extra/links_torch.so", needs=["libc10.so", "libone.so"])
    extra.extension("extra.module", suffix=".so", needs=["libtwo.so"])
    extra.library("extra/libother.so", needs=["libthree.so"])
    extra.library("torchaudio/lib/libtorchaudio_sox.so", needs=["libc10.so", "libsox.so"])
    found = check(*stack.roots)["findings"]
    assert {f["library"]: f["severity"] for f in found if f["code"] != "repaired"} == {
        "libone.so": "error",
        "libtwo.so": "warning",
        "libthree.so": "note",
        "libsox.so": "note",
    }


def test_one_variant_is_enough(stack):
    codec = stack.wheel("torchcodec")
    codec.library("torchcodec/libtorchcodec6.so", needs=["libc10.so", "libavutil.so.58"])
    codec.library("torchcodec/libtorchcodec7.so", needs=["libc10.so", "libavutil.so.59"])
    fault = only_fault(*stack.roots)
    assert (fault["code"], fault["severity"]) == ("no-variant-loads", "warning")
    stack.wheel("ffmpeg").library("ffmpeg/lib/libavutil.so.58")
    assert not faults(*stack.roots)


@pytest.mark.parametrize("fault", ["no soname", "cycle"])
def test_what_preloading_cannot_repair(stack, fault):
    options = {"soname": False} if fault == "no soname" else {"needs": ["libping.so"]}
    stack.package("pong").library("pong/libpong.so", **options)
    stack.package("ping").library("ping/libping.so", needs=["libpong.so"])
    stack.wheel("user").extension("user", needs=["libping.so"])
    assert_fails_to_load(stack.roots, "ng.so: cannot open", "import user")
    assert only_fault(*stack.roots)["code"] == "cannot-preload"
    output(launched(stack.roots, "-c", "import user", strategy="env"))
    assert not faults(*stack.roots, "--strategy=env")
    for module in stack.folder.glob("wheels/p?ng/*/api.py"):
        module.unlink()  # Wheels that hold only libraries need no preload.
    output(launched(stack.roots, "-c", "import user"))
    assert not faults(*stack.roots)


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_underlinked_library_that_cannot_load_ahead_of_its_user(stack, binding):
    flags = ("-shared", f"-Wl,-z,{binding}")
    stack.package("dep").library("dep/libdep.so", calls=["supplied"], flags=flags)
    stack.wheel("user").extension("user", needs=["libdep.so"], defines=["supplied"])
    codes = [fault["code"] for fault in faults(*stack.roots)]
    fails = launched(stack.roots, "-c", "import user").returncode
    assert (codes, fails) == ((["cannot-preload"], 1) if binding == "now" else ([], 0))
    output(launched(stack.roots, "-c", "import user", strategy="env"))
