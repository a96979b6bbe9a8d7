"""Real stacks against GPUs and drivers. cuobjdump and torch's own list are the oracles."""

import re

import pytest

from harness import stacks
from harness.commands import check, errors, faults, launched, output, run
from torchld.formats import gpu_code
from torchld.runtime.formats.file import parse

STACKS = [stacks.newest, stacks.torch_2_5, pytest.param(stacks.vllm, marks=pytest.mark.exhaustive)]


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


@pytest.mark.parametrize("stack", STACKS[:2])
def test_covered_gpus_follow_from_torchs_own_list(stack):
    roots = stack().values()
    flags = output(launched(roots, "-c", "import torch; print(torch._C._cuda_getArchFlags())"))
    built = list(map(int, re.findall(r"sm_(\d+)", flags)))
    covered = [int(name[3:]) for name in check(*roots)["needs"]["gpus"]]
    assert set(built) <= set(covered)
    assert all(any(b // 10 == gpu // 10 and b <= gpu for b in built) for gpu in covered)


@pytest.mark.parametrize("stack", STACKS)
def test_reader_agrees_with_cuobjdump(stack):
    program = next(stacks.root("nvidia-cuda-cuobjdump==13.5.76").rglob("bin/cuobjdump"))
    files = [path for root in stack().values() for path in root.rglob("*.so*") if path.is_file()]
    with_code = 0
    for path in (each for each in files if each.open("rb").read(4) == b"\x7fELF"):
        ours = set()
        for entries in parse(str(path), gpu_code.read):
            ours |= {(code.architecture, bool(code.isa)) for code in entries}
        listed = run(program, "--list-elf", "--list-ptx", path)
        if "Invalid ELF" in listed.stderr and path.name.startswith("libcufile."):
            continue  # cuobjdump refuses it, though it loads.
        rows = re.findall(r"(?m)^(ELF|PTX) file.*\.sm_(\d+)", listed.stdout)
        assert ours == {(int(number), kind == "PTX") for kind, number in rows}, path
        with_code += bool(ours)
    assert with_code > 10
