"""What a tag builds, and each other way of getting the project, works outside the checkout."""

import json
import os
import re
import shutil

import pytest

import torchld
from harness import bazel, tools
from harness.commands import output, run

VERSION = torchld.__version__
TAG = f"v{VERSION}"
ARCHIVE = f"rules_pytorch-{TAG}.tar.gz"
PACKAGES = {"wheel": f"torchld-{VERSION}-py3-none-any.whl", "sdist": f"torchld-{VERSION}.tar.gz"}


def build_release(repository, tag, folder):
    path = f"{tools.development_python().parent}:{os.environ['PATH']}"
    script = repository / ".github/release.sh"
    return run(script, "someone/rules_pytorch", tag, folder, cwd=repository, env={"PATH": path})


@pytest.fixture(scope="module")
def release(repository, module_folder):
    """The folder of files, and the notes."""
    folder = module_folder("dist")
    return folder, output(build_release(repository, TAG, folder))


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_python_package(repository, release, stack, tmp_path, kind):
    source = f"git+{repository.as_uri()}" if kind == "git" else release[0] / PACKAGES[kind]
    tools.run(tools.python(), "-m", "venv", "--without-pip", tmp_path / "venv")
    tools.run(tools.venv("pip"), "-m", "pip", "--python", tmp_path / "venv", "install", source)
    command, paths = tmp_path / "venv/bin/torchld", [f"--path={root}" for root in stack.roots]
    code = "import torch; print(set(torch.marks().values()))"
    assert output(run(command, "run", *paths, "--", tools.bare_python(), "-c", code)) == "{1}"
    assert ": 0 errors" in output(run(command, "check", *stack.roots))
    assert list(tmp_path.glob("venv/lib/*/site-packages/torchld-*/licenses/LICENSE"))


def test_bazel_module(repository, release, tmp_path):
    files, notes = release
    commit = tools.run("git", "rev-parse", "HEAD", cwd=repository).strip()
    remote = f'remote = "{repository.as_uri()}", commit = "{commit}"'
    overrides = [
        f'git_override(module_name = "rules_pytorch", {remote})',
        re.search(r"(?ms)^archive_override.*?^\)", notes)[0],
    ]
    folder = shutil.copytree(repository / "tests/smoke", tmp_path / "smoke")
    (folder / "requirements_lock.txt").touch()
    for line in overrides:
        with bazel.Workspace(folder, tmp_path, tmp_path / "output", override=line) as workspace:
            status, log = workspace.test(
                f"--distdir={files}", "//...", "@rules_pytorch//rules:defs"
            )
        assert status == 0 and "//:smoke.check" in log and "Checked 0 native files" in log, log


def test_the_notes_and_the_registry_template_name_the_files_that_were_built(release):
    files, notes = release
    assert {file.name for file in files.iterdir()} == {ARCHIVE, *PACKAGES.values()}
    assert f"/{TAG}/{PACKAGES['wheel']}\n" in notes
    source = json.loads((tools.REPOSITORY / ".bcr/source.template.json").read_text())
    names = {"OWNER": "someone", "REPO": "rules_pytorch", "TAG": TAG, "VERSION": VERSION}
    for key in ("url", "strip_prefix"):
        assert f'"{source[key].format(**names)}"' in notes


def test_a_tag_of_another_version_builds_nothing(repository, tmp_path):
    tools.run("git", "tag", "v99.0.0", cwd=repository)
    done = build_release(repository, "v99.0.0", tmp_path / "dist")
    assert done.returncode == 1 and not (tmp_path / "dist").exists()
    assert f"MODULE.bazel: the version is {VERSION}, but the tag is v99.0.0" in done.stderr
