"""Real faults that the check must name, and real installs that it must pass."""

import shutil

import pytest

from harness import stacks, tools
from harness.commands import (
    check,
    errors,
    faults,
    launched,
    only_error,
    only_fault,
    output,
    run,
    torchld,
)
from harness.marks import repeat

exhaustive = pytest.mark.exhaustive


def changed(**roots):
    """Torch 2.5.1 with some wheels replaced, or dropped."""
    stack = {**stacks.torch_2_5(), **{name.replace("_", "-"): r for name, r in roots.items()}}
    return list(filter(None, stack.values()))


def without(project, glob, folder):
    copy = stacks.merge([stacks.torch_2_5()[project]], folder)
    next(copy.rglob(glob)).unlink()
    return changed(**{project: copy})


@pytest.mark.parametrize("stack", [stacks.newest, repeat(stacks.torch_2_5)])
def test_healthy(stack, tmp_path):
    roots = stack().values()
    assert len(output(torchld("check", "--strict", *roots)).splitlines()) <= 10
    assert not errors("--no-live", *roots)
    assert not errors("--no-launcher", stacks.merge(roots, tmp_path))


@exhaustive  # tests/checker covers this with small wheels.
def test_torchvision_without_its_nvjpeg(tmp_path):
    roots = without("torchvision", "libnvjpeg*", tmp_path)
    assert launched(roots, "-c", "import torchvision; torchvision.io.read_file('/')").returncode
    fault = only_fault(*roots)
    assert fault["needed_by"] == "torchvision/image.so" and "libnvjpeg" in fault["library"]
    assert "torchvision 0.20.1 should have shipped it" in fault["message"]


@exhaustive
def test_conda_with_the_wrong_jpeg(tmp_path):
    packages = ("python=3.11", "pytorch-cpu=2.13.0", "torchvision=0.28.0=cpu*")
    prefix = tools.conda("wheels/conda", "500 MB", *packages)
    assert not errors(prefix)
    prefix = shutil.copytree(prefix, tmp_path / "prefix", symlinks=True)
    for path in (*prefix.glob("lib/libjpeg.so*"), *prefix.glob("conda-meta/libjpeg-turbo-*")):
        path.unlink()
    jpeg = tools.conda("wheels/conda-jpeg", "5 MB", "jpeg=9e")
    for path in (*jpeg.glob("lib/libjpeg.so*"), *jpeg.glob("conda-meta/jpeg-*")):
        shutil.copy(path, prefix / path.relative_to(jpeg))
    fault = only_error(prefix)
    assert fault["library"] == "libjpeg.so.8"
    assert "libjpeg.so.9 (conda package jpeg 9e)" in fault["message"]


def test_lock_that_lost_cudnn():
    roots = changed(nvidia_cudnn_cu12=None)
    assert "libcudnn.so.9, needed by" in launched(roots, "-c", "import torch").stderr
    fault = only_fault(*roots)
    assert fault["library"] == "libcudnn.so.9" and "nvidia-cudnn-cu12==9.1.0.70" in fault["fix"]


def test_lock_that_lost_a_wheel_behind_an_extra():
    roots = [root for name, root in stacks.newest().items() if name != "nvidia-cufft"]
    assert "`nvidia-cufft==12.2.0.57.*`" in only_fault(*roots)["fix"]


def test_torchvision_for_a_newer_torch():
    roots = changed(torchvision=stacks.root("torchvision==0.22.0"))
    assert launched(roots, "-c", "import torchvision").returncode
    fault = only_fault(*roots)
    assert "built for torch 2.7.0" in fault["message"] and "other C++ ABI" in fault["message"]
    assert "_ZNK5torch8autograd4Node4nameB5cxx11Ev" in fault["symbols"]


@exhaustive  # tests/checker covers this with small wheels.
def test_torchvision_for_an_older_cuda():
    older = stacks.root("torchvision==0.15.1")
    fault = only_fault(*changed(torchvision=older, **stacks.split("requests")))
    # Its vendored CUDA runtime has the SONAME libcudart.so.11.0, so no library is missing.
    assert fault["code"] == "torch-mismatch" and "built for torch 2.0.0" in fault["message"]
    assert fault["fix"].startswith("Pin `torchvision==0.20.1`")


@exhaustive  # tests/checker covers this with small wheels.
def test_nccl_installed_over_another(tmp_path):
    flat = stacks.merge([*changed(), stacks.root("nvidia-nccl-cu11==2.14.3")], tmp_path)
    assert "undefined symbol: nccl" in launched([flat], "-c", "import torch").stderr
    fault = only_fault(flat)
    assert fault["library"] == "libnccl.so.2" and "nccl-cu11 2.14.3 overwrote" in fault["message"]


def test_hosts_nvjitlink_without_the_launcher(tmp_path):
    host = stacks.host_cuda(tmp_path / "host", "nvidia-nvjitlink-cu12==12.1.105")
    flat = stacks.merge(changed(), tmp_path / "flat")
    fault = only_error(flat, "--no-launcher", env={"LD_LIBRARY_PATH": host})
    assert f"{host}/libnvJitLink.so.12, reached through LD_LIBRARY_PATH" in fault["message"]


def test_executable_stack():
    found = faults(stacks.root("ctranslate2==4.5.0"))
    (fault,) = [fault for fault in found if fault["code"] == "executable-stack"]
    assert fault["severity"] == "warning" and fault["library"].startswith("libctranslate2")


@exhaustive  # tests/checker covers this with small wheels.
def test_cudnn_without_one_of_its_parts(tmp_path):
    fault = only_fault(*without("nvidia-cudnn-cu12", "libcudnn_ops.so.9", tmp_path))
    assert fault["library"] == "libcudnn_ops.so.9" and "opened by name" in fault["message"]


@exhaustive
def test_optional_parts_and_a_provider_that_crashes():
    others = (
        "scipy",
        "pandas",
        "numba",
        "torchcodec==0.1.1",
        "bitsandbytes",
        "onnxruntime-gpu==1.23.2",
    )
    roots = stacks.split("torch==2.5.1", "torchvision==0.20.1", "torchaudio==2.5.1", *others)
    assert not errors("--no-live", *roots.values())
    report = check(*roots.values())
    assert report["ok"] and {"torch", "onnxruntime-gpu"} <= set(report["imports"]["imported"])


POPULAR = """
    av cryptography duckdb faiss-cpu grpcio h5py lightgbm lxml matplotlib onnx
    opencv-python-headless polars psycopg2-binary pyarrow pyzmq safetensors scikit-learn
    sentencepiece tokenizers xgboost
"""


@exhaustive
def test_popular_wheels_beside_torch():
    assert not errors(*stacks.split("torch==2.5.1", *POPULAR.split()).values())


@exhaustive
def test_wheel_files_for_aarch64(tmp_path):
    platform = "manylinux_2_28_aarch64"
    pip = [tools.venv("pip"), "-m", "pip", "download", "--only-binary=:all:", "--no-deps"]
    pins = ("torch==2.9.1", "torchvision==0.24.1", "numpy", "pillow", "typing-extensions")
    pins += ("filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx", "sympy")
    output(run(*pip, f"--platform={platform}", f"--dest={tmp_path}", *pins))
    report = check(tmp_path)
    assert (report["ok"], report["platform"]) == (True, platform) and report["files"] > 20
