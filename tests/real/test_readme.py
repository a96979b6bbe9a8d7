"""Runs the commands that the README and `docs/diff.md` show, and compares what they print."""

import doctest
import os
import re
import shutil

import pytest
from packaging.utils import parse_wheel_filename

from harness import images, stacks, tools
from harness.commands import output, run

README = (tools.REPOSITORY / "README.md").read_text()
PAGES = README + (tools.REPOSITORY / "docs/diff.md").read_text()
SHOWN = [
    example
    for block in re.findall(r"(?s)```console\n(.*?)```", PAGES)
    for example in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n|\n)*)", block)
]
FIRST_COMMANDS = README.split("```sh\n")[1].split("```")[0]
INSTALL, EXAMPLE, TEST = re.findall(r"(?m)^(\S.*?) +#", FIRST_COMMANDS)
LOCK = """
numpy==2.4.6
pandas==2.0.3
python-dateutil==2.9.0.post0
pytz==2025.2
six==1.17.0
tzdata==2025.2
"""


@pytest.fixture(scope="module")
def shell(module_folder):
    """A shell in a folder that has all that the README speaks of."""
    folder = module_folder("readme")
    clone = shutil.copytree(tools.REPOSITORY, folder / "clone", ignore=shutil.ignore_patterns(".*"))
    tools.run(tools.python(), "-m", "venv", folder / "tool")
    tools.run(tools.python(), "-m", "venv", "--without-pip", folder / ".venv")
    roots = stacks.torch_2_5() | stacks.split("lightgbm==4.6.0")
    stacks.merge(roots.values(), folder / ".venv/lib/python3.11/site-packages")
    for name, stack in (("torch-2.5.1", stacks.torch_2_5), ("torch-2.16.0", stacks.newest)):
        tools.run(tools.python(), "-m", "venv", "--without-pip", folder / name)
        stacks.merge(stack().values(), folder / name / "lib/python3.11/site-packages")
    (folder / "requirements.txt").write_text(LOCK)
    (folder / "base.tar").symlink_to(images.debian("trixie", "libstdc++6", "zlib1g"))
    (folder / "audio.txt").write_text("cffi==2.0.0\npycparser==2.23\nsounddevice==0.5.6\n")
    (folder / "slim.tar").symlink_to(images.with_python())
    env = {
        "PATH": f"{folder}/.venv/bin:{folder}/tool/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": stacks.host_cuda(folder / "cuda", "nvidia-nvjitlink-cu12==12.1.105"),
    }
    output(run("sh", "-c", INSTALL, cwd=clone, env=env))
    return lambda command: run("sh", "-c", f"{command} 2>&1", cwd=folder, env=env)


@pytest.mark.parametrize(("command", "shown"), SHOWN, ids=[command for command, _ in SHOWN])
def test_command_prints_what_is_shown(shell, command, shown):
    done = shell(command)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, done.stdout, flags), done.stdout
    assert done.returncode == bool(re.search("Error|FAILED", shown))


@pytest.mark.first
def test_example_trains_and_is_checked():
    """The example takes 12 GB, so it runs and is deleted before the other tests on real wheels.

    Those tests use the same torch, so its wheels are unpacked for them and not downloaded twice.
    """
    env, example = {"XDG_CACHE_HOME": tools.CACHE.parent}, tools.CACHE / "example"
    try:
        text = output(run("sh", "-c", EXAMPLE, cwd=tools.REPOSITORY, env=env, timeout=3600))
    finally:
        tools.remove(example / "bazel-output")
    for file in (example / "bazel-wheels").glob("*.whl"):
        project, version, *_ = parse_wheel_filename(file.name)
        stacks.root(f"{project}=={version}", file=file)
    tools.remove(example / "bazel-wheels")
    assert "came from wheels, 0 from the host" in text
    assert re.search(r"0 errors, 0 warnings.* Imported \d+ wheels", text), text


def test_example_has_the_same_torch_as_the_tests():
    lock = (tools.REPOSITORY / "examples/bazel/requirements_lock.txt").read_text()
    assert stacks.newest()["torch"].name in lock.splitlines()


def test_the_pages_have_commands_and_ci_runs_the_test_command():
    assert len(SHOWN) >= 3
    assert TEST in (tools.REPOSITORY / ".ci/run").read_text().splitlines()
