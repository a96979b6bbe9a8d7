"""Each way of getting the project works outside the checkout."""

import base64
import hashlib
import json
import shutil
import tarfile

import pytest

import torchld
from harness import bazel, tools
from harness.commands import output, run


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, as if it had been pushed."""
    folder = tmp_path_factory.mktemp("release") / "rules_pytorch"
    listed = tools.run("git", "ls-files", "-co", "--exclude-standard", cwd=tools.REPOSITORY)
    for name in listed.splitlines():
        if (tools.REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tools.REPOSITORY / name, folder / name)
    for step in ("init", "add -A", "-c user.name=test -c user.email= commit -m release"):
        tools.run("git", *step.split(), cwd=folder)
    return folder


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_python_package(repository, stack, tmp_path, kind):
    source = f"git+{repository.as_uri()}"
    if kind != "git":
        build = [tools.development_python(), "-m", "build", f"--{kind}"]
        tools.run(*build, "--outdir", tmp_path / "dist", repository)
        (source,) = (tmp_path / "dist").iterdir()
    tools.run(tools.python(), "-m", "venv", "--without-pip", tmp_path / "venv")
    tools.run(tools.venv("pip"), "-m", "pip", "--python", tmp_path / "venv", "install", source)
    command, paths = tmp_path / "venv/bin/torchld", [f"--path={root}" for root in stack.roots]
    code = "import torch; print(set(torch.marks().values()))"
    assert output(run(command, "run", *paths, "--", tools.bare_python(), "-c", code)) == "{1}"
    assert output(run(command, "check", *stack.roots)).startswith("OK: 0 errors")
    assert list(tmp_path.glob("venv/lib/*/site-packages/torchld-*/licenses/LICENSE"))


def test_bazel_module(repository, tmp_path):
    with tarfile.open(archive := tmp_path / "release.tar.gz", "w:gz") as file:
        file.add(
            repository, "rules_pytorch-0.1.0", filter=lambda m: None if "/.git/" in m.name else m
        )
    digest = base64.b64encode(hashlib.sha256(archive.read_bytes()).digest()).decode()
    commit = tools.run("git", "rev-parse", "HEAD", cwd=repository).strip()
    overrides = {
        "git": f'remote = "{repository.as_uri()}", commit = "{commit}"',
        "archive": f'urls = ["{archive.as_uri()}"], integrity = "sha256-{digest}",'
        ' strip_prefix = "rules_pytorch-0.1.0"',
    }
    folder = shutil.copytree(repository / "tests/smoke", tmp_path / "smoke")
    (folder / "requirements_lock.txt").touch()
    for kind, arguments in overrides.items():
        line = f'{kind}_override(module_name = "rules_pytorch", {arguments})'
        with bazel.Workspace(folder, tmp_path, tmp_path / "output", override=line) as workspace:
            status, log = workspace.test(
                f"--distdir={tmp_path}", "//...", "@rules_pytorch//rules:defs"
            )
        assert status == 0 and "//:smoke.check" in log and "Checked 0 native files" in log, log


def test_versions_and_templates_agree():
    assert f'version = "{torchld.__version__}"' in (tools.REPOSITORY / "MODULE.bazel").read_text()
    for template in tools.REPOSITORY.glob(".bcr/*.json"):
        assert "{OWNER}/{REPO}" in json.dumps(json.loads(template.read_text()))
