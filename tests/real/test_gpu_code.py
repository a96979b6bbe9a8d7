"""Real stacks against GPUs and drivers. cuobjdump and torch's own list are the oracles."""

import re

import pytest
import tomllib

from harness import stacks, tools
from harness.commands import launched, output, run
from harness.marks import repeat
from harness.reading import check, errors, faults
from torchld.formats import cuda_compat, gpu_code
from torchld.formats.elf_symbols import Symbols
from torchld.nvidia import drivers
from torchld.runtime.formats.file import parse_binary

EVERY_FILE = [repeat(stack, 10_000) for stack in (stacks.torch_2_5, stacks.newest, stacks.vllm)]


def codes(found):
    return {(each["code"], each["distribution"]) for each in found}


def test_newest_torch():
    roots = stacks.newest().values()
    assert not faults(*roots, "--gpu=T4,A100,L4,H100,B200", "--driver=580.65.06")
    assert ("no-gpu-code", "torch") in codes(errors(*roots, "--gpu=V100"))
    assert codes(errors(*roots, "--gpu=A100", "--driver=535.104.05")) == {
        ("driver-too-old", "torch")
    }


def test_torch_2_5():
    roots = stacks.torch_2_5().values()
    assert not faults(*roots, "--gpu=V100,A100,H100", "--driver=535.104.05")
    assert codes(errors(*roots, "--gpu=RTX 5090")) == {("no-gpu-code", "torch")}


@pytest.mark.exhaustive
def test_vllm():
    roots = stacks.vllm().values()
    assert not errors(*roots, "--gpu=A100,H100", "--driver=580")
    late = [
        f for f in faults(*roots, "--gpu=B200", "--driver=580") if f["code"] == "driver-too-old"
    ]
    assert [(f["severity"], "_vllm_fa2_C" in f["needed_by"]) for f in late] == [("warning", True)]


@pytest.mark.parametrize("stack", [stacks.newest, repeat(stacks.torch_2_5)])
def test_covered_gpus_follow_from_torchs_own_list(stack):
    roots = stack().values()
    flags = output(launched(roots, "-c", "import torch; print(torch._C._cuda_getArchFlags())"))
    built = list(map(int, re.findall(r"sm_(\d+)", flags)))
    covered = [int(name[3:]) for name in check(*roots)["needs"]["gpus"]]
    assert set(built) <= set(covered)
    assert all(any(b // 10 == gpu // 10 and b <= gpu for b in built) for gpu in covered)


@pytest.mark.parametrize(("stack", "megabytes"), [(stacks.torch_2_5, 250), *EVERY_FILE])
def test_reader_agrees_with_cuobjdump(stack, megabytes):
    program = next(stacks.root("nvidia-cuda-cuobjdump==13.5.76").rglob("bin/cuobjdump"))
    files = [path for root in stack().values() for path in root.rglob("*.so*") if path.is_file()]
    files = [path for path in files if path.stat().st_size < megabytes * 1e6]
    with_code = 0
    for path in (each for each in files if each.open("rb").read(4) == b"\x7fELF"):
        ours = set()
        for entries in parse_binary(str(path), gpu_code.read):
            ours |= {(code.architecture, bool(code.isa)) for code in entries}
        listed = run(program, "--list-elf", "--list-ptx", path)
        if "Invalid ELF" in listed.stderr and path.name.startswith("libcufile."):
            continue  # cuobjdump refuses it, though it loads.
        rows = re.findall(r"(?m)^(ELF|PTX) file.*\.sm_(\d+)", listed.stdout)
        assert ours == {(int(number), kind == "PTX") for kind, number in rows}, path
        with_code += bool(ours)
    assert with_code > (10 if megabytes > 1000 else 5)


@pytest.mark.exhaustive
def test_mlx_is_compressed_with_zstd():
    roots = stacks.split("mlx[cuda12]==0.32.5", platform="x86_64-manylinux_2_35").values()
    assert not errors(*roots, "--gpu=A100", "--driver=570")
    messages = [each["message"] for each in errors(*roots, "--gpu=A100", "--driver=535")]
    assert any("zstd" in each and "mlx-cuda-12" in each for each in messages), messages


@pytest.mark.exhaustive
def test_cudnn_has_dropped_volta():
    roots = stacks.split("nvidia-cudnn-cu12==9.29.0.40").values()
    assert not errors(*roots, "--gpu=T4")
    assert "nvidia-cudnn-cu12<9.11" in errors(*roots, "--gpu=V100")[0]["fix"]


@pytest.mark.exhaustive
def test_real_cuda_compat():
    """Its libcuda lists the drivers that it takes, and has just the functions of its release."""
    prefix = tools.conda("wheels/cuda-compat", "40 MB", "cuda-compat-impl=575.57.08")
    (libcuda,) = prefix.rglob("libcuda.so.575.*")
    assert parse_binary(str(libcuda), cuda_compat.read_supported_drivers) == [
        *drivers.supported_by_compat(575),
        575,
    ]
    symbols = parse_binary(str(libcuda), Symbols)
    table = tomllib.loads(
        (tools.REPOSITORY / "py/torchld/nvidia/driver_functions.toml").read_text()
    )
    for name in " ".join(table.values()).split():
        assert symbols.defines(name.encode()) == (drivers.oldest_for_function(name) <= 575), name
