"""The action behind `torch_cuda_library`. It lays out the locked toolkit, and runs its nvcc."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from torchld import settings
from torchld.errors import InputError
from torchld.front_ends.bazel import wheel_folders
from torchld.nvidia import gpus
from torchld.runtime.launcher.toolkit import layout
from torchld.runtime.model import toolkits
from torchld.runtime.model.roots import Roots

# nvcc hands these to a shell. The toolchain's warnings and its C++ standard are not for CUDA.
_FOR_THE_HOST = re.compile(r"(?!-std=|-W)[\w=./+@~-]+")


def compile_one(output: Path, description: str) -> int:
    job = json.loads(description)
    roots = Roots([*job["roots"], *map(str, wheel_folders.roots(job["folders"]))])
    toolkit = toolkits.find(roots)
    problem = next(toolkits.problems(toolkit, roots), None) if toolkit else toolkits.absence(roots)
    if problem or not toolkit:
        raise InputError(
            f"{job['label']}: {problem} Each must be in `toolkit`, or be required by one there."
        )
    names = job["gpus"] or (settings.load(job["settings"]).gpus if job["settings"] else ())
    if not names:
        raise InputError(
            f"{job['label']}: name the GPUs to build for, in `gpus` or in the settings"
        )
    # At a fixed, relative path, since the object holds the names of some headers.
    home = Path(f"{output}.cuda")
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    try:
        layout.fill(str(home), toolkit, roots, None)
        command = [str(home / "bin/nvcc"), "-c", job["source"], "-o", str(output)]
        command += [
            f"-gencode=arch=compute_{each},code=sm_{each}" for each in _architectures(names)
        ]
        command += ["-ccbin", job["compiler"], "-Xcompiler=-fPIC"]
        command += [f"-Xcompiler={x}" for x in job["host_flags"] if _FOR_THE_HOST.fullmatch(x)]
        # Otherwise it names things by its process ID, and no two builds would be equal.
        command += ["--objdir-as-tempdir", f"--frandom-seed={output.name}", *job["flags"]]
        return subprocess.run(command, env={"PATH": os.defpath, **os.environ}).returncode
    finally:
        shutil.rmtree(home)


def _architectures(names: Sequence[str]) -> list[str]:
    exact = {name: re.fullmatch(r"sm_(\d+[af])", name) for name in names}
    plain = gpus.parse_all(name for name in names if not exact[name])
    return sorted({*(str(gpu.number) for gpu in plain), *(x[1] for x in exact.values() if x)})
