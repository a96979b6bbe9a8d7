import shutil

import pytest

import torchld
from harness import tools


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the working tree, as if it had been tagged and pushed."""
    folder = tmp_path_factory.mktemp("release") / "rules_pytorch"
    listed = tools.run("git", "ls-files", "-co", "--exclude-standard", cwd=tools.REPOSITORY)
    for name in listed.splitlines():
        if (tools.REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tools.REPOSITORY / name, folder / name)
    commit = "-c user.name=test -c user.email= commit -m release"
    for step in ("init", "add -A", commit, f"tag v{torchld.__version__}"):
        tools.run("git", *step.split(), cwd=folder)
    return folder
