"""Real failures that the launcher repairs, each first shown under plain Python."""

import re

import pytest

from harness import stacks
from harness.commands import launched, output, plain
from harness.wheel import Wheel

exhaustive = pytest.mark.exhaustive
MAPS = "print(open('/proc/self/maps').read())"


def cuda_files(done):
    return set(re.findall(r"(?m)/.*/lib(?:cu(?!da\.|rl)|nv(?!idia)|nccl)[^/\n]*$", output(done)))


def assert_repaired(roots, code="import torch", env=None):
    """With each strategy. Returns what the programs printed first."""
    printed = set()
    for strategy in ("preload", "env"):
        done = launched(roots, "-c", f"{code}\n{MAPS}", strategy=strategy, env=env)
        files = cuda_files(done)
        assert files and all(file.startswith(tuple(map(str, roots))) for file in files), files
        printed.add(done.stdout.partition("\n")[0])
    return printed


def failure(roots, code="import torch", env=None):
    done = plain(roots, "-c", code, env=env)
    assert done.returncode
    return done.stderr


@exhaustive
def test_torch_2_0_split_beside_part_of_a_host_cuda(tmp_path):
    stack = stacks.split("torch==2.0.0", "numpy<2")
    parts = ("cublas", "cuda-runtime", "cufft", "curand", "nvtx")
    host = stacks.host_cuda(tmp_path, *(stack[f"nvidia-{part}-cu11"].name for part in parts))
    env = {"LD_LIBRARY_PATH": host}
    assert "libcudnn.so.8: cannot open" in failure(stack.values(), env=env)
    assert_repaired(stack.values(), env=env)


@exhaustive
@pytest.mark.parametrize(
    ("version", "error"), [("2.1.0", "libnvJitLink.so.12: cannot open"), ("2.6.0", "libcusparseLt")]
)
def test_split_defeats_torchs_fallback(version, error):
    roots = stacks.split(f"torch=={version}", "numpy<2").values()
    assert error in failure(roots)
    assert_repaired(roots)


def test_newest_torch_silently_takes_the_hosts_runtime(tmp_path):
    roots = stacks.newest().values()
    env = {"LD_LIBRARY_PATH": stacks.host_cuda(tmp_path, "nvidia-cuda-runtime==13.0.96")}
    mapped = cuda_files(plain(roots, "-c", f"import torch; {MAPS}", env=env))
    assert f"{tmp_path}/libcudart.so.13" in mapped
    assert_repaired(roots, env=env)


def test_flat_install_beside_an_older_nvjitlink(tmp_path):
    roots = [stacks.merge(stacks.torch_2_5().values(), tmp_path / "flat")]
    host = stacks.host_cuda(tmp_path / "host", "nvidia-nvjitlink-cu12==12.1.105")
    assert "__nvJitLinkComplete_12_4" in failure(roots, env={"LD_LIBRARY_PATH": host})
    assert_repaired(roots, env={"LD_LIBRARY_PATH": host})


@exhaustive  # The test above has the same fault with another library.
def test_flat_install_beside_another_cudnn(tmp_path):
    roots = [stacks.merge(stacks.torch_2_5().values(), tmp_path / "flat")]
    env = {"LD_LIBRARY_PATH": stacks.host_cuda(tmp_path / "host", "nvidia-cudnn-cu13==9.28.1.4")}
    code = "import torch; print(torch.backends.cudnn.version())"
    assert output(plain(roots, "-c", code, env=env)) != "90100"
    assert assert_repaired(roots, code, env) == {"90100"}


@exhaustive  # The job `loaders` of test_jobs.py starts the same program.
def test_shared_memory_manager():
    roots = stacks.torch_2_5().values()
    code = "import torch; torch.multiprocessing.set_sharing_strategy('file_system')"
    code += "; torch.ones(1).share_memory_()"
    assert "torch_shm_manager" in failure(roots, code)
    assert_repaired(roots, code)


@exhaustive  # tests/launcher covers this with small wheels.
@pytest.mark.parametrize(
    "stack",
    [
        stacks.torch_2_5,
        stacks.newest,
        pytest.param(lambda: stacks.split("torch==1.13.1", "numpy<2"), id="1.13"),
    ],
)
def test_other_packages_first_and_loads_that_are_not_imports(stack, tmp_path):
    stack = stack()
    (cudnn,) = [path for root in stack.values() for path in root.glob("nvidia/*/lib/libcudnn.so.?")]
    bare = Wheel(tmp_path, "bare", "1")
    bare.extension("bare", needs=[cudnn], calls=["cudnnGetVersion"])
    operator = bare.library("op/op.so", needs=["libc10.so", "libtorch_cpu.so", cudnn])
    roots = [*stack.values(), tmp_path]
    assert "cannot open" in failure(roots, "import bare")
    for first in ("bare", "torchvision", "torchaudio"):
        if first == "bare" or first in stack:
            assert_repaired(roots, f"import {first}, torch; torch.ops.load_library('{operator}')")
    late = "ctypes.CDLL(torch.__path__[0] + '/lib/libtorch_cuda_linalg.so')"
    assert_repaired(roots, f"import ctypes; ctypes.CDLL('{cudnn.name}'); import torch; {late}")


@exhaustive
def test_jax_cuda_plugin(tmp_path):
    stack = stacks.split("jax[cuda12]==0.10.2")
    env = {"LD_LIBRARY_PATH": stacks.host_cuda(tmp_path, "nvidia-cudnn-cu13==9.28.1.4")}
    code = "from jax_cuda12_plugin import _versions; print(_versions.cudnn_get_version())"
    assert any(
        str(tmp_path) in f
        for f in cuda_files(plain(stack.values(), "-c", f"{code}; {MAPS}", env=env))
    )
    assert_repaired(stack.values(), code, env)
    assert_repaired(
        stack.values(), "import jax_plugins.xla_cuda12 as x; x._load_nvidia_libraries()", env
    )


def test_lock_that_lost_cudnn_beside_a_host_that_has_it(tmp_path):
    stack = stacks.torch_2_5()
    env = {"LD_LIBRARY_PATH": stacks.host_cuda(tmp_path, stack.pop("nvidia-cudnn-cu12").name)}
    roots, code = [stacks.merge(stack.values(), tmp_path / "flat")], f"import torch; {MAPS}"
    assert f"{tmp_path}/libcudnn.so.9" in cuda_files(plain(roots, "-c", code, env=env))
    for each in (roots, stack.values()):
        done = launched(each, "-c", code, env=env)
        assert done.returncode and "Add nvidia-cudnn-cu12 to the lock" in done.stderr
        assert "`host-libraries`" in done.stderr
    (tmp_path / "torchld.toml").write_text('host-libraries = ["nvidia-cudnn-cu12"]')
    done = launched(stack.values(), "-c", code, env=env, cwd=tmp_path)
    assert f"{tmp_path}/libcudnn.so.9" in cuda_files(done) and not done.stderr


@exhaustive
def test_jax_that_is_meant_to_use_the_hosts_cuda(tmp_path):
    pins = (f"{name}==0.6.2" for name in ("jax", "jax-cuda12-plugin", "jax-cuda12-pjrt"))
    host = stacks.host_cuda(tmp_path, *(root.name for root in stacks.cuda_12().values()))
    code = "from jax_cuda12_plugin import _versions; _versions.cublas_get_version()"
    done = launched(
        stacks.split(*pins).values(), "-c", f"{code}; {MAPS}", env={"LD_LIBRARY_PATH": host}
    )
    assert f"{host}/libcublas.so.12" in cuda_files(done) and not done.stderr


@exhaustive
@pytest.mark.parametrize(
    ("stack", "code"),
    [
        (stacks.tensorflow, "import tensorflow as tf; tf.function(tf.exp, jit_compile=True)(1.0)"),
        (stacks.jax, "import jax; jax.jit(abs)(1); assert jax._src.lib.cuda_path == str(folder)"),
    ],
)
def test_xla_is_led_to_the_locked_libdevice_and_ptxas(stack, code):
    """XLA stops at a flag that it does not know. With no GPU, it does not go on to use them."""
    roots = stack()
    folder = roots["nvidia-cuda-nvcc-cu12"] / "nvidia/cuda_nvcc"
    show = "print(os.environ.get('XLA_FLAGS'), shutil.which('ptxas'))"
    code = f"import os, shutil; folder = '{folder}'; {code}; {show}"
    assert str(folder) not in plain(roots.values(), "-c", code).stdout
    said = output(launched(roots.values(), "-c", code))
    assert said == f"--xla_gpu_cuda_data_dir={folder} {folder}/bin/ptxas"
    assert (folder / "nvvm/libdevice/libdevice.10.bc").is_file()
