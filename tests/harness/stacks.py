"""Real wheels. Each is unpacked once into the cache, and stacks are made of links to those."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import tools

_PLATFORM = "x86_64-manylinux_2_28"


def _uv(command, *arguments, **options):
    uv = Path(sys.executable).with_name("uv")
    common = ["--no-config", "--native-tls", "--python", sys.executable, *tools.pip_index_options()]
    # Unpacked wheels are hard links into uv's cache, which therefore takes no room of its own.
    cache = f"--cache-dir={tools.CACHE / 'wheels' / 'uv'}"
    return tools.run(uv, "pip", command, cache, *common, *arguments, **options)


def root(pin, platform=_PLATFORM):
    """The import root of one wheel."""

    def build(folder):
        _uv("install", "--no-deps", "--python-platform", platform, "--target", folder, pin)

    return tools.cached(f"wheels/{platform}/{pin.replace('===', '==')}", build)


def split(*requirements, platform=_PLATFORM):
    """One import root for each wheel of the requirements' closure, by project name."""

    def resolve(folder):
        # `===` keeps a local build such as 2.13.0+cpu from standing in for the CUDA one.
        text = "\n".join(requirements).replace("torch==", "torch===")
        options = ["--no-header", "--no-annotate", "--python-platform", platform]
        pins = _uv("compile", *options, "-", input=text)
        folder.mkdir()
        (folder / "pins").write_text(pins.replace("torch==", "torch==="))

    lock = tools.cached(f"wheels/{platform}/lock {' '.join(requirements)}"[:200], resolve)
    pins = (lock / "pins").read_text().split()
    with ThreadPoolExecutor(4) as pool:
        roots = pool.map(lambda pin: root(pin, platform), pins)
        return {pin.partition("=")[0]: folder for pin, folder in zip(pins, roots)}


def merge(roots, folder):
    """Install roots over each other in one folder, as pip would."""

    def link(source, target):
        Path(target).unlink(missing_ok=True)
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    ignore = shutil.ignore_patterns("include", "__pycache__")
    for each in roots:
        shutil.copytree(each, folder, copy_function=link, dirs_exist_ok=True, ignore=ignore)
    return folder


def host_cuda(folder, *pins):
    """A folder, for LD_LIBRARY_PATH, with the libraries of these wheels."""
    folders = {file.parent for pin in pins for file in root(pin).rglob("*.so*")}
    return merge(sorted(folders), folder)


def forget():
    """Free the disk. Any stack is fetched again when it is next asked for."""
    tools.remove(tools.CACHE / "wheels")
