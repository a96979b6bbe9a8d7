"""Real locks whose verdict turns on who is to blame. Each is held against what really happens."""

import pytest

from harness import corpus, stacks, tools
from harness.commands import check, errors, faults, imports, launched, only_error, run
from harness.marks import repeat

exhaustive = pytest.mark.exhaustive


def less(roots, *projects):
    return {name: root for name, root in roots.items() if name not in projects}


def in_a_venv(roots, folder):
    tools.run(tools.python(), "-m", "venv", "--without-pip", folder)
    stacks.merge(roots.values(), folder / "lib/python3.11/site-packages")
    return folder


@pytest.mark.parametrize(
    ("pin", "project", "library"),
    [
        ("sherpa-onnx==2.0.4", "sherpa-onnx-core", "libonnxruntime.so"),
        ("unicorn==2.1.4", "unicorn", "libunicorn.so.2"),
    ],
)
def test_deleted_library(tmp_path, pin, project, library):
    roots, module = stacks.split(pin), corpus.project(pin).replace("-", "_")
    assert imports(roots.values(), module) and not errors(*roots.values())
    roots[project] = stacks.merge([roots[project]], tmp_path)
    next(tmp_path.rglob(library)).unlink()
    assert not imports(roots.values(), module)
    fault = only_error(*roots.values())
    assert fault["library"] == library and fault["fix"].startswith(f"Reinstall `{project}==")


@exhaustive
def test_qt_of_another_release():
    roots = stacks.split("PyQt6==6.6.0", "PyQt6-Qt6==6.6.1").values()
    assert "undefined symbol" in launched(roots, "-c", "import PyQt6.QtCore").stderr
    message = only_error(*roots)["message"]
    assert "pyqt6 6.6.0" in message and "pyqt6-qt6 6.6.1" in message


@exhaustive
@pytest.mark.parametrize(
    ("pin", "module", "lost", "blamed"),
    [
        ("coal==3.0.3", "coal", "cmeel-octomap", "cmeel-octomap"),
        ("pin==3.4.0", "pinocchio", None, "cmeel-urdfdom"),
    ],
)
def test_wheels_of_cmeel(tmp_path, pin, module, lost, blamed):
    venv = in_a_venv(less(stacks.split(pin), lost), tmp_path / "venv")
    assert "cannot open shared object" in run(venv / "bin/python", "-c", f"import {module}").stderr
    assert blamed in only_error(venv)["fix"]


def test_wheel_that_an_extra_asks_for():
    roots = stacks.split("mlx==0.32.5", platform="x86_64-manylinux_2_35").values()
    assert not imports(roots, "mlx.core")
    fault = only_error(*roots)
    assert "mlx-cpu" in fault["message"] and "`mlx[cpu]`" in fault["fix"]


def test_cusparse_with_an_older_nvjitlink():
    cusparse = stacks.cuda_12()["nvidia-cusparse-cu12"]
    roots = cusparse, stacks.root("nvidia-nvjitlink-cu12==12.1.105")
    code = f"import ctypes; ctypes.CDLL('{next(cusparse.rglob('libcusparse.so.12'))}')"
    assert "undefined symbol" in launched(roots, "-c", code).stderr
    assert "`nvidia-nvjitlink-cu12>=12.4`" in only_error(*roots)["fix"]


def test_bindings_without_their_libraries():
    roots = stacks.split("tensorrt-cu12-bindings==10.0.1").values()
    assert not imports(roots, "tensorrt_bindings")
    assert "libnvinfer.so.10" in [each["library"] for each in errors(*roots)]


@exhaustive
def test_paddle_before_a_user_of_zlib():
    pins = ("paddlepaddle==2.6.2", "pyclipper==1.4.0", "numpy==1.26.4", "setuptools<80")
    roots = stacks.split(*pins).values()
    assert imports(roots, "pyclipper, paddle") and not imports(roots, "paddle, pyclipper")
    (fault,) = (each for each in faults(*roots) if each["code"] == "import-order")
    assert (fault["severity"], fault["fix"]) == ("warning", "Import pyclipper before paddle.")


@exhaustive
@pytest.mark.parametrize("torch", ["2.2.1", "2.5.1"])
def test_dgl_with_one_build_for_each_torch(torch):
    others = ("torchdata==0.7.1", "numpy<2", "pandas", "pyyaml", "pydantic", "setuptools<70")
    roots = stacks.split("dgl==2.1.0", f"torch=={torch}", *others).values()
    assert imports(roots, "dgl") == check(*roots)["ok"] == (torch == "2.2.1")


@exhaustive
def test_open3d_whose_operators_are_for_another_cuda():
    roots = stacks.split("open3d==0.18.0", "torch==2.2.1", "numpy<2").values()
    assert imports(roots, "open3d") and not errors(*roots)
    assert any("CUDA 11" in each["message"] for each in faults(*roots))


@exhaustive
def test_cupy_can_do_without_only_some_of_cuda():
    cuda = less(stacks.cuda_12(), "nvidia-cudnn-cu12", "nvidia-nccl-cu12")
    roots = stacks.split("cupy-cuda12x==12.3.0", "numpy<2") | cuda
    assert not errors(*roots.values())
    assert errors(*less(roots, "nvidia-cublas-cu12").values())


@exhaustive
def test_torch_for_the_cpu_on_a_gpu():
    root = stacks.root("torch==2.9.1", platform="aarch64-manylinux_2_28")
    assert "cuda: Optional[str] = None" in (root / "torch/version.py").read_text()
    (fault,) = (each for each in errors(root, "--gpu=H100") if each["code"] == "no-gpu-code")
    assert "torch 2.9.1" in fault["message"] and "H100" in fault["message"]


@pytest.mark.parametrize("stack", [stacks.newest, repeat(stacks.torch_2_5)])
def test_split_torch_with_no_launcher(stack, tmp_path):
    """Torch looks for most of NVIDIA's libraries itself, so a program may do without it."""
    tree = tmp_path / "train.runfiles"
    roots = [stacks.merge([x], tree / f"pypi_{name}/site-packages") for name, x in stack().items()]
    env = {"PYTHONPATH": ":".join(map(str, roots))}
    done = run(*corpus.isolated(), tools.bare_python(), "-c", "import torch, torchvision", env=env)
    assert check(tree)["ok"] == (done.returncode == 0), done.stderr


@pytest.mark.parametrize(
    ("pin", "module"),
    [
        pytest.param("pybigwig==0.3.29", "pyBigWig", id="it does not require NumPy"),
        pytest.param("quadprog==0.1.14", "quadprog", id="Cython has compressed its names"),
    ],
)
def test_module_without_numpy(pin, module):
    root, numpy = stacks.root(pin), stacks.root("numpy==2.4.6")
    assert imports([root, numpy], module) and not errors(root, numpy)
    assert not imports([root], module)
    assert only_error(root)["fix"].startswith("Add `numpy`")
