"""A requirement that the user has told the resolver to leave out is not a lost wheel."""

import pytest

from harness import tools
from harness.commands import output
from harness.index import faults
from harness.lock_tools import pex_lock, program, uv_lock

LOST = [("unmet-requirement", "error")]
UV_SETTINGS = {
    "override": "override-dependencies = [\"helper; sys_platform == 'never'\"]",
    "exclusion": 'exclude-dependencies = ["helper"]',
    "metadata": 'dependency-metadata = [{ name = "tool", version = "1.0", requires-dist = [] }]',
}


@pytest.fixture(autouse=True)
def tool(index):
    """It has a native file, and requires a wheel that it does not link."""
    index.add("helper")
    index.add("tool", requires=["helper"])


def test_loss_that_nothing_declares(index):
    assert faults(index.check("tool==1.0")) == LOST
    assert "helper" in output(index.torchld("fix", "requirements.txt"))


@pytest.mark.parametrize("way", UV_SETTINGS)
def test_uv_lock_and_its_venv(index, way):
    lock = uv_lock(index, "tool", more=f"[tool.uv]\n{UV_SETTINGS[way]}\n")
    output(index.tool("uv", "sync", f"--python={tools.python()}"))
    for path in (lock, ".venv"):
        report = index.report(path)
        assert report["ok"] and not list(index.folder.glob(".venv/**/helper*"))
    (index.folder / "pyproject.toml").unlink()
    assert faults(index.report(".venv")) == LOST


@pytest.mark.parametrize("way", ["override", "omission"])
def test_requirements_file_of_uv(index, way):
    uv_lock(index, "tool", more=f"[tool.uv]\n{UV_SETTINGS.get(way, '')}\n")
    command = ["pip", "compile", "pyproject.toml", "--no-emit-package=helper"]
    text = output(index.tool("uv", *(["export"] if way == "override" else command)))
    assert index.check(text + "\n")["ok"]


def test_exclusion_in_an_included_file(index):
    index.write("tool", "requirements.in")
    command = ["pip", "compile", "requirements.in", "--no-emit-package=helper", "-i", index.url]
    index.write(output(index.tool("uv", *command)), "base.txt")
    assert not index.check("tool==1.0\n-c base.txt")["ok"]
    assert index.check("-r base.txt")["ok"]


def test_fixed_requirements_file_still_lists_what_is_excluded(index):
    index.write("tool\napp", "requirements.in")
    command = ["pip", "compile", "requirements.in", "--no-emit-package=helper", "-i", index.url]
    text = output(index.tool("uv", *command)).replace("dep==1.0", "")
    output(index.torchld("fix", index.write(text + "\n"), "--output=new.txt"))
    new = (index.folder / "new.txt").read_text()
    assert "dep==1.0" in new and new.endswith("excluded from the output:\n# helper\n")
    assert index.report("new.txt")["ok"]


@pytest.mark.parametrize("way", ["exclusion", "metadata"])
def test_requirements_file_that_fix_makes_of_a_uv_lock(index, way):
    lock = uv_lock(index, "tool", more=f"[tool.uv]\n{UV_SETTINGS[way]}\n")
    output(index.torchld("fix", lock, "--output=new.txt"))
    assert index.report("new.txt")["ok"]


def test_pex_lock_and_its_pex(index):
    lock = pex_lock(index, "tool", "--exclude=helper")
    assert index.report(lock)["ok"]
    pex = program("pex3").with_name("pex")
    output(index.tool(pex, f"--lock={lock}", "--exclude=helper", "-o", "declared.pex"))
    assert index.report("declared.pex")["ok"]


def test_source_without_a_name_may_be_the_requirement(index):
    (index.folder / "local").mkdir()
    assert index.check("tool==1.0\n./local")["ok"]
