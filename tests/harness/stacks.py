"""Real wheels. Each is unpacked once into the cache, and stacks are made of links to those."""

import os
import re
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import tools

LINUX, WINDOWS = "x86_64-manylinux_2_28", "x86_64-pc-windows-msvc"


def _uv(command, python, platform, *arguments, **options):
    uv = tools.development_python().with_name("uv")
    common = [
        "--no-config",
        "--system-certs",
        "--python",
        tools.python(),
        *tools.pip_index_options(),
    ]
    target = [f"--python-platform={platform}", f"--python-version={python}"]
    # Unpacked wheels are hard links into uv's cache, which therefore takes no room of its own.
    cache = f"--cache-dir={tools.CACHE / 'wheels' / 'uv'}"
    return tools.run(uv, "pip", command, cache, *common, *target, *arguments, **options)


def exact(requirements):
    """`===` keeps a local build such as 2.13.0+cpu from standing in for the CUDA one."""
    return re.sub(r"(?m)^torch==", "torch===", requirements)


def root(pin, python="3.11", platform=LINUX, *, file=None):
    """The import root of one wheel. It is downloaded, unless you give its `.whl` file."""

    def build(folder):
        _uv("install", python, platform, "--no-deps", "--target", folder, file or exact(pin))

    return tools.cached(f"wheels/{platform}-{python}/{pin}", build)


def prefix(pin):
    """One wheel as a venv would have it, with its data and scripts outside site-packages."""

    def build(folder):
        _uv("install", "3.11", LINUX, "--no-deps", "--prefix", folder, exact(pin))

    return tools.cached(f"wheels/prefixes/{pin}", build)


def pins(*requirements, python="3.11", platform=LINUX, wheels_only=False):
    text = exact("\n".join(requirements)) + "\n--only-binary=:all:" * wheels_only

    def resolve(folder):
        lines = _uv("compile", python, platform, "--no-header", "--no-annotate", "-", input=text)
        folder.mkdir()
        (folder / "pins").write_text(lines)

    name = f"wheels/{platform}-{python}/lock-{zlib.crc32(text.encode())}"
    return (tools.cached(name, resolve, key=text) / "pins").read_text().split()


def split(*requirements, python="3.11", platform=LINUX, wheels_only=False):
    """One import root for each wheel of the requirements' closure, by project name."""
    locked = pins(*requirements, python=python, platform=platform, wheels_only=wheels_only)
    tools.development_python()  # Once, before the threads need it.
    with ThreadPoolExecutor(4) as pool:
        roots = pool.map(lambda pin: root(pin, python, platform), locked)
        return {pin.partition("=")[0]: folder for pin, folder in zip(locked, roots)}


def merge(roots, folder, *, headers=False, bytecode=True):
    """Install roots over each other in one folder, as pip would."""

    def link(source, target):
        Path(target).unlink(missing_ok=True)
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    kept = {"include": headers, "__pycache__": bytecode}
    ignore = shutil.ignore_patterns(*(name for name, is_kept in kept.items() if not is_kept))
    for each in roots:
        shutil.copytree(each, folder, copy_function=link, dirs_exist_ok=True, ignore=ignore)
    return folder


def wheel_files(roots, folder):
    """The `.whl` files of these roots."""
    return download([root.name for root in roots], folder)


def download(pins, folder, *pip_options):
    options = [each for each in tools.pip_index_options() if "strategy" not in each]
    pip = [tools.venv("pip"), "-m", "pip", "download", "--no-deps", "--dest", folder, *options]
    # Without the system's pip configuration, which may constrain torch.
    environment = {**os.environ, "XDG_CONFIG_DIRS": "/nonexistent"}
    tools.run(*pip, *pip_options, *map(exact, pins), env=environment)
    return folder


def host_cuda(folder, *pins):
    """A folder, for LD_LIBRARY_PATH, with the libraries of these wheels."""
    folders = {file.parent for pin in pins for file in root(pin).rglob("*.so*")}
    return merge(sorted(folders), folder)


def make_room(gb):
    """Start the cache afresh if less disk is free. Stacks are fetched again as needed."""
    if shutil.disk_usage(tools.CACHE).free < gb << 30:
        tools.remove(tools.CACHE / "wheels")


def _with_bytecode(roots):
    """Import a torch stack once, so that it has bytecode. A check's sandbox cannot save any."""

    def import_once(folder):
        torchld = tools.development_python().with_name("torchld")
        paths = (f"--path={each}" for each in roots.values())
        code = "import torchvision"
        tools.run(torchld, "run", *paths, "--", tools.bare_python(), "-c", code, env={})
        folder.mkdir()

    tools.cached(f"wheels/compiled-{roots['torch'].name}", import_once)
    return roots


def torch_2_5():
    return _with_bytecode(split("torch==2.5.1", "torchvision==0.20.1", "torchaudio==2.5.1"))


def cuda_12():
    return {name: root for name, root in torch_2_5().items() if name.startswith("nvidia-")}


def newest():
    return _with_bytecode(split("torch==2.16.0", "torchvision==0.29.2"))


def newest_with_toolkit():
    parts = ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-cccl")
    pins = (f"nvidia-{part}==13.2.*" for part in parts)
    return split("torch==2.16.0", "ninja==1.13.2", *pins)


def tensorflow():
    return split("tensorflow[and-cuda]==2.19.1")


def jax():
    return split("jax[cuda12]==0.10.2")


def vllm():
    """About 200 wheels and 9 GB. Two of them need glibc 2.34."""
    return split("vllm==0.35.0", platform="x86_64-manylinux_2_34")
