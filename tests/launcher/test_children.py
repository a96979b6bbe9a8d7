"""The launcher holds in the processes that a program starts."""

import os
import shlex
import shutil

import pytest

from harness import mini, tools
from harness.commands import launch_command, launched, output, plain, run
from harness.wheel import FOREIGN, LOCKED, compile_elf

FAMILY = """
import multiprocessing, subprocess, sys

def marks():
    import torch
    return set(torch.marks().values())

if __name__ == "__main__":
    if sys.argv[1] == "self":
        print(marks())
    elif sys.argv[1] == "subprocess":
        subprocess.run([sys.executable, __file__, "self"], check=True)
    else:
        with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
            print(pool.apply(marks))
    assert sys.argv[1] == "self" or "torch" not in sys.modules
"""
ISOLATED = """
import ctypes, multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor

def load(depth):
    if not depth:
        return ctypes.CDLL({library!r}) and sys.flags.isolated
    with ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as pool:
        return pool.submit(load, depth - 1).result()

if __name__ == "__main__":
    sys.path += {roots!r}
    import torchld
    torchld.activate()
    print(load(2))
"""
SHOW = "import os, torch; print([os.environ.get(n) for n in ('PYTHONPATH', 'LD_LIBRARY_PATH')])"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "subprocess"])
def test_python_child_of_a_parent_without_torch(stack, strategy, tmp_path, method):
    (script := tmp_path / "family.py").write_text(FAMILY)
    assert "cannot open shared object file" in plain(stack.roots, script, method).stderr
    assert output(launched(stack.roots, script, method, strategy=strategy)) == str({LOCKED})


@pytest.mark.parametrize("python", ["3.9", "3.11", "3.15"])
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_worker_of_a_python_that_ignores_the_environment(stack, tmp_path, method, python):
    roots = [*map(str, stack.roots), str(tools.REPOSITORY / "py")]
    text = ISOLATED.format(roots=roots, library=str(stack.file("libtorch_cuda.so")))
    (script := tmp_path / "isolated.py").write_text(text)
    command = tools.bare_python(python), "-I", "-bb", script, method
    assert "cannot open shared object file" in run(*command, env={"TORCHLD_DISABLE": 1}).stderr
    assert output(run(*command, env={"PYTHONHOME": "/absent"})) == "1"


def test_users_sitecustomize_still_runs_in_parent_and_child(stack):
    (stack["torch"] / "sitecustomize.py").write_text("print('mine', flush=True)\nMARK = 5")
    child = "import sitecustomize, torch; print(sitecustomize.MARK)"
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert output(launched(stack.roots, "-c", code)).split() == ["mine", "mine", "5"]


def test_fault_in_users_sitecustomize_is_still_reported(stack):
    (stack["torch"] / "sitecustomize.py").write_text("import absent_module")
    done = launched(stack.roots, "-c", "import torch")
    assert done.returncode == 0 and "absent_module" in done.stderr


def test_child_of_another_python_release(stack):
    child = f"import ctypes; ctypes.CDLL('{stack.file('libtorch_cuda.so')}')"
    code = f"import os; os.execl('{tools.python('3.9')}', 'python', '-c', {child!r})"
    assert plain(stack.roots, "-c", code).returncode
    output(launched(stack.roots, "-c", code))


def test_native_helper(stack, strategy):
    code = "import torch; print(torch.helper())"
    repaired_in_parent_only = launched(stack.roots, "-c", code, env={"TORCHLD_EXPORT": 0})
    assert output(repaired_in_parent_only) == "127"
    assert output(launched(stack.roots, "-c", code, strategy=strategy)) == str(LOCKED)


def test_native_helper_in_wheels_merged_by_symlinks(stack, tmp_path):
    """A program's $ORIGIN follows the link out of the merged tree."""
    for root in stack.roots:
        shutil.copytree(root, tmp_path / "merged", copy_function=os.symlink, dirs_exist_ok=True)
    code = "import torch; print(torch.helper())"
    assert output(plain([tmp_path / "merged"], "-c", code)) == "127"
    assert output(launched([tmp_path / "merged"], "-c", code)) == str(LOCKED)


def test_native_helper_beside_a_host_cuda(stack):
    env = {"LD_LIBRARY_PATH": stack.host("libcupti.so.12")}
    code = "import torch; print(torch.helper())"
    assert output(launched(stack.roots, "-c", code, env={**env, "TORCHLD_EXPORT": 0})) == str(
        FOREIGN
    )
    assert output(launched(stack.roots, "-c", code, env=env)) == str(LOCKED)


def test_export_is_minimal_and_late_and_keeps_the_users_entries(stack):
    code = """
import os
print(os.environ.get("LD_LIBRARY_PATH"))
import torch
print(os.environ.get("LD_LIBRARY_PATH"))
"""
    cupti = "$ORIGIN/../../torch/bin/../../../nvidia-cuda-cupti-cu12/nvidia/cuda_cupti/lib"
    assert output(launched(stack.roots, "-c", code)).split() == ["None", cupti]
    done = launched(stack.roots, "-c", code, env={"LD_LIBRARY_PATH": "/mine:"})
    assert output(done).split() == ["/mine:", f"{cupti}:/mine:"]
    assert output(launched([stack.flat()], "-c", code)).split() == ["None", "None"]


def test_export_can_be_switched_off(stack):
    assert output(launched(stack.roots, "-c", SHOW, env={"TORCHLD_EXPORT": "off"})) == str(
        [":".join(map(str, stack.roots)), None]
    )


def test_export_does_not_grow_with_nesting(stack, strategy):
    arguments = ["-c", SHOW]
    for _ in range(2):
        inner = list(map(str, launch_command(stack.roots, *arguments, strategy=strategy)))
        arguments = [
            "-c",
            f"{SHOW}; import sys; sys.stdout.flush(); os.execv({inner[0]!r}, {inner})",
        ]
    lines = output(launched(stack.roots, *arguments, strategy=strategy)).splitlines()
    assert len(lines) == 3 and len(set(lines)) == 1


@pytest.mark.parametrize("inner_strategy", ["preload", "env"])
def test_child_with_another_stack_gets_its_own(stack, strategy, inner_strategy, tmp_path):
    other = mini.Stack(shutil.copytree(stack.folder, tmp_path / "other"))
    compile_elf(other.file("libcupti.so.12"), defines=["cuptiStart"], mark=3)
    code = "import torch; print(torch.call('call_cuptiStart'), torch.helper())"
    inner = shlex.join(map(str, launch_command(other.roots, "-c", code, strategy=inner_strategy)))
    outer = f"import os, torch; os.system({inner!r}); {code}"
    assert output(launched(stack.roots, "-c", outer, strategy=strategy)).split() == list("3311")
