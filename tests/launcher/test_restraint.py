"""What the launcher leaves alone, and folders with awkward names."""

import os
import shutil

import pytest

from harness.commands import faults, launched, only_fault, output, plain, refusal
from harness.wheel import FOREIGN, compile_elf

MARKS = "import torch; print(set(torch.marks().values()))"


@pytest.mark.parametrize("name", ["with space", "semi;colon", "$dollar", "$ORIGIN", "$LIB"])
def test_awkward_folder_name(stack, tmp_path, name, strategy):
    folder = shutil.copytree(stack.folder / "wheels", tmp_path / name)
    roots = sorted(folder.iterdir())
    done = launched(roots, "-c", MARKS, strategy=strategy)
    if name in ("$ORIGIN", "$LIB"):  # glibc replaces these in any path that it is given.
        assert name in refusal(done) if strategy == "env" else done.returncode
        assert name in faults(*roots)[0]["message"]
    elif strategy == "env" and ";" in name:
        assert "LD_LIBRARY_PATH cannot hold a name with ';'" in refusal(done)
    else:
        assert output(done) == "{1}" and not faults(*roots)


@pytest.mark.parametrize("folder", ["nvidia/nccl/lib", "nvidia", "."])
def test_folder_that_anyone_can_write(stack, strategy, folder):
    exposed = stack["nvidia-nccl-cu12"] / folder
    exposed.chmod(0o777)
    error = launched(stack.roots, "-c", MARKS, strategy=strategy).stderr
    assert f"other users can write {exposed}" in error
    assert "other users can write" in only_fault(*stack.roots)["message"]
    # Where torch itself is as open, the launcher adds no risk.
    for path in stack.folder.rglob("*"):
        path.chmod(0o777)
    assert output(launched(stack.roots, "-c", MARKS, strategy=strategy)) == "{1}"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_folder_of_another_user(stack):
    os.chown(stack.file("libnccl.so.2").parent, 4321, 4321)
    assert "other users can write" in launched(stack.roots, "-c", MARKS).stderr
    for path in stack.folder.rglob("*"):
        os.chown(path, 4321, 4321)
    assert output(launched(stack.roots, "-c", MARKS)) == "{1}"


def test_hard_link_in_a_hosts_folder_is_not_the_locked_file(stack):
    os.link(stack.file("libcudart.so.12"), stack.host() / "libcudart.so.12")
    env = {"LD_LIBRARY_PATH": stack.host(), "TORCHLD_STRICT": 1}
    code = "import torch; print('/host/' in open('/proc/self/maps').read())"
    assert output(launched(stack.roots, "-c", code, env=env)) == "False"


def test_preload_does_not_open_the_current_directory(stack, tmp_path):
    """The real cuSPARSELt has an empty RUNPATH entry, but is never the first to need libgcc_s."""
    compile_elf(tmp_path / "cwd/libgcc_s.so.1", mark=FOREIGN)
    dep, app = stack.wheel("dep"), stack.wheel("app")
    dep.library("dep/libdep.so", needs=["libgcc_s.so.1"], runpath="$ORIGIN:")
    app.extension("app.ext", needs=["libgcc_s.so.1", "libdep.so"], rpath="$ORIGIN/../dep")
    code = "import app.ext; print('cwd/libgcc' in open('/proc/self/maps').read())"
    assert output(plain([stack.flat()], "-c", code, cwd=tmp_path / "cwd")) == "False"
    assert output(launched(stack.roots, "-c", code, cwd=tmp_path / "cwd")) == "False"


@pytest.mark.parametrize("dropped", [None, "nvidia-cusolver-cu12"])
def test_other_packages_are_not_walked(stack, dropped):
    big = stack.wheel("big")
    for name in ("api.py", "deep/down/module.py"):
        big.text(f"big/{name}")
    if dropped:
        stack.drop(dropped)  # So that the launcher looks for it everywhere.
    code = "import sys; sys.addaudithook(lambda e, a: e[:3] == 'os.' and print(*a)); import torch"
    listed = output(launched(stack.roots, "-c", code))
    assert "torch/lib" in listed and "big/deep" not in listed
