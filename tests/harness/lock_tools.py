"""Makes locks with real uv, Poetry and pex, from an index that a test serves."""

import json
import os
import re

from harness import tools
from harness.commands import output

POETRY_VARIABLES = {"POETRY_VIRTUALENVS_CREATE": "false", "POETRY_KEYRING_ENABLED": "false"}
PROJECT = """
[project]
name = "project"
version = "0"
requires-python = ">=3.11,<3.13"
dependencies = {dependencies}
{more}
"""
UV_PROJECT = f"""{PROJECT}
[[tool.uv.index]]
name = "main"
url = "{{url}}"
default = true
"""
POETRY_PROJECT = f"""{PROJECT}
[[tool.poetry.source]]
name = "main"
url = "{{url}}"
"""


def program(name):
    requirement = {"poetry": "poetry==2.2.1", "pex3": "pex==2.105.2"}[name]
    return tools.venv({"pex3": "pex-2.105.2"}.get(name, name), requirement).with_name(name)


def put_on_path(index, name):
    """Let `torchld fix` and the test's shell find Poetry or pex."""
    (folder := index.folder / "programs").mkdir(exist_ok=True)
    (folder / name).symlink_to(program(name))
    index.env |= {"PATH": f"{folder}{os.pathsep}{index.env['PATH']}", **POETRY_VARIABLES}


def member(index, folder, *dependencies, more=""):
    """Write a project beside the test's own, named like its folder."""
    (index.folder / folder).mkdir(exist_ok=True)
    text = PROJECT.format(dependencies=list(dependencies), more=more)
    index.write(text.replace('"project"', f'"{folder}"'), f"{folder}/pyproject.toml")


def locked(index, name="uv.lock"):
    """Return each `name==version` of a uv.lock or a poetry.lock."""
    pairs = re.findall(r'(?m)^name = "(.+)"\nversion = "(.+)"', (index.folder / name).read_text())
    return {"==".join(each) for each in pairs}


def paste_fix(index, lock, *options, **env):
    """Run the commands that `fix` prints, check the lock that they write, and return them."""
    files = [*index.folder.glob("**/pyproject.toml"), index.folder / lock]
    before = [each.read_bytes() for each in files]
    done = index.torchld("fix", lock, "--format=json", *options, **env)
    heading, *commands = json.loads(output(done))["installs"][0]["steps"]
    assert heading == "Run:" and [each.read_bytes() for each in files] == before
    output(index.tool("sh", "-ec", "\n".join(commands), **env))
    assert index.report(lock, **env)["ok"]
    return commands


def uv_lock(index, *dependencies, more="", **env):
    text = UV_PROJECT.format(dependencies=list(dependencies), more=more, url=index.url)
    index.write(text, "pyproject.toml")
    output(index.tool("uv", "lock", **env))
    return "uv.lock"


def poetry(index, *arguments, **env):
    return output(index.tool(program("poetry"), *arguments, **POETRY_VARIABLES, **env))


def poetry_lock(index, *dependencies, more="", **env):
    text = POETRY_PROJECT.format(dependencies=list(dependencies), more=more, url=index.url)
    index.write(text, "pyproject.toml")
    poetry(index, "lock", **env)
    return "poetry.lock"


def pex3(index, *arguments):
    return output(index.tool(program("pex3"), *arguments, "--no-pypi", "--index", index.url))


def pex_lock(index, *dependencies):
    style = ("--style=universal", "--interpreter-constraint=CPython>=3.11,<3.13")
    pex3(index, "lock", "create", *style, "--pip-version=vendored", *dependencies, "-o", "app.lock")
    return "app.lock"
