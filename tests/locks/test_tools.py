"""The locks of real uv, Poetry and PEX, held against what those tools install."""

import json
import re
import shlex

import pytest

from harness import tools
from harness.commands import output, refusal
from harness.index import faults
from harness.lock_tools import POETRY_PROJECT, pex3, pex_lock, poetry, poetry_lock, uv_lock
from harness.wheel import Wheel, pack

SECRET = "hunter2hunter2"
VARIANTS = """
[project.optional-dependencies]
cpu = ["app", "dep==1.0"]
cu128 = ["app", "dep==2.0+cu128"]
[tool.uv]
conflicts = [[{{ extra = "cpu" }}, {{ extra = "cu128" }}]]
sources.dep = {{ index = "gpu-wheels", extra = "cu128" }}
[[tool.uv.index]]
name = "gpu-wheels"
url = "{url}"
explicit = true
"""

EVERY_TOOL = pytest.mark.parametrize("lock_of", [uv_lock, poetry_lock, pex_lock])


@EVERY_TOOL
def test_lock_is_red_and_its_own_tool_takes_the_fix(index, lock_of):
    index.add("dep", "2.0")
    index.add("colour", needs=["libabsent.so"])
    lock = lock_of(index, "app", "colour; sys_platform == 'win32'")
    assert faults(index.report(lock)) == [("missing-library", "error")]
    text = output(index.torchld("fix", lock))
    assert "dep 2.0 -> 1.0" in text
    assert ("were not run, since" in text) == (lock != "uv.lock")  # Only uv is on PATH.
    tool, *arguments = shlex.split(re.search(r"(?m)^  ((uv|poetry|pex3) .*)", text)[1])
    if tool == "uv":
        output(index.tool(tool, *arguments))
    else:
        {"poetry": poetry, "pex3": pex3}[tool](index, *arguments)
    report = index.report(lock)
    assert (faults(report), report["distributions"]) == ([], 2)


@EVERY_TOOL
def test_target_that_the_lock_does_not_serve_is_red(index, lock_of):
    lock = lock_of(index, "app")
    report = index.report(lock, "--python=3.11", "--python=3.12", "--python=3.13")
    assert [each["ok"] for each in report["installs"]] == [True, False, False]
    messages = [each["findings"][0]["message"] for each in report["installs"][1:]]
    assert "none that fits" in messages[0] and "requires Python" in messages[1]


@EVERY_TOOL
def test_changed_file_is_refused(index, lock_of):
    lock = lock_of(index, "dep")
    index.dep.write_bytes(index.dep.read_bytes() + b"\0")
    done = index.torchld("check", lock, XDG_CACHE_HOME=index.folder / "empty")
    assert done.returncode == 2 and "which the lock does not list" in done.stderr


@EVERY_TOOL
def test_lock_from_stdin_or_saved_on_windows(index, lock_of):
    text = (index.folder / lock_of(index, "app")).read_text()
    (index.folder / "pyproject.toml").unlink(missing_ok=True)
    assert index.report("-", input=text)["distributions"] == 2
    (index.folder / "main.py").write_text("import app")
    assert index.report("main.py", "--strict", "-", input=text)["distributions"] == 2
    saved = index.write(text.replace("\n", "\r\n").encode("utf-8-sig"), "Saved.LOCK")
    assert index.report(saved)["distributions"] == 2
    cut = index.write(text[: len(text) // 2] + '"', "cut.lock")
    assert "cut.lock: " in refusal(index.torchld("check", cut))


def test_wheel_is_the_one_that_uv_and_pip_take(index):
    index.add("dep", tag="cp311-cp311-manylinux_2_99_x86_64")
    index.dep.unlink()
    best = index.add("dep", tag="cp39-abi3-manylinux_2_28_x86_64")
    index.add("dep", tag="py3-none-manylinux_2_17_x86_64")
    lock = uv_lock(index, "dep")
    output(index.tool("uv", "sync", "--frozen", "--no-cache"))
    assert "cp39-abi3" in next(index.folder.glob(".venv/**/dep-1.0.dist-info/WHEEL")).read_text()
    for name in (lock, index.write("dep==1.0")):
        index.fetched.clear()
        assert index.report(name, XDG_CACHE_HOME=index.folder / f"empty-{name}")["ok"]
        assert set(index.fetched) == {best.name}


def test_each_of_uvs_conflicting_extras_with_the_login_of_its_index(index, second):
    second.add("dep", "2.0+cu128")
    second.add("dep", "1.5+cu128")
    second.login = f"user:{SECRET}"
    login = {"UV_INDEX_GPU_WHEELS_USERNAME": "user", "UV_INDEX_GPU_WHEELS_PASSWORD": SECRET}
    uv_lock(index, more=VARIANTS.format(url=second.url), **login)
    empty = {"XDG_CACHE_HOME": index.folder / "empty"}
    assert index.torchld("check", ".", "--extra=cu128", **empty).returncode == 2
    done = index.torchld("check", ".", **login, **empty)
    assert done.returncode == 1
    assert re.findall(r"in uv.lock \((.*)\)", done.stdout) == ["extra cpu", "extra cu128"]
    last = (
        "FAILED: 1 of 2 installs passed. Imported 0 wheels. Not imported: app (a library is"
        " missing). To find pins that pass, run: torchld fix ."
    )
    assert done.stdout.splitlines()[-1] == last
    assert index.report("uv.lock", "--extra=CPU")["ok"]
    assert "It has cpu, cu128" in refusal(index.torchld("check", "uv.lock", "--extra=gpu"))
    text = output(index.torchld("fix", ".", **login, **empty))
    assert "dep 2.0+cu128 -> 1.5+cu128" in text and "Nothing needs to change" in text
    stored = (path for path in (index.folder / "empty").rglob("*") if path.is_file())
    assert not any(SECRET.encode() in path.read_bytes() for path in stored)


def test_workspace_member_can_be_waived(index):
    (index.folder / "ops").mkdir()
    member = '[project]\nname = "ops"\nversion = "1"\ndependencies = ["app"]\n'
    index.write(f"{member}[tool.uv]\npackage = true", "ops/pyproject.toml")
    uv_lock(index, more='[tool.uv.workspace]\nmembers = ["ops"]')
    done = index.torchld("check", "uv.lock", "--strict")
    assert done.returncode == 1 and 'distribution = "ops"' in done.stdout
    index.write(re.search(r"waivers = .*", done.stdout)[0], "torchld.toml")
    assert index.report("uv.lock", "--strict")["ok"]


def test_python_is_the_projects(index):
    index.add("dep", tag="cp312-cp312-manylinux_2_17_x86_64")
    lock = uv_lock(index, "dep")
    old = f"{tools.bare_python('3.9').parent}:{index.env['PATH']}"
    assert index.report(lock, PATH=old)["checked"] == "uv.lock with Python 3.11"
    index.write("3.12\n", ".python-version")
    assert index.report(lock)["checked"] == "uv.lock with Python 3.12"


def test_poetrys_extras_and_groups_with_the_login_of_its_source(index):
    index.add("dep", "2.0")
    index.add("viewer")
    index.login = f"user:{SECRET}"
    more = """
[project.optional-dependencies]
cpu = ["dep==1.0; extra != 'gpu'", "app"]
gpu = ["dep==2.0; extra != 'cpu'", "app"]
[tool.poetry.group.Vision_Tools]
optional = true
dependencies = { viewer = "*" }
"""
    login = {"POETRY_HTTP_BASIC_MAIN_USERNAME": "user", "POETRY_HTTP_BASIC_MAIN_PASSWORD": SECRET}
    lock = poetry_lock(index, more=more, **login)
    # The name of a group reads the same whether or not the lock has normalised it.
    text = (index.folder / lock).read_text()
    (index.folder / lock).write_text(text.replace('"vision-tools"', '"Vision_Tools"'))
    assert index.torchld("check", lock, "--extra=cpu").returncode == 2
    assert index.report(lock, "--extra=cpu", **login)["distributions"] == 2
    assert index.report(lock, "--extra=cpu", "--group=vision_tools", **login)["distributions"] == 3
    assert [each["ok"] for each in index.report(lock, **login)["installs"]] == [True, False, True]
    poetry(index, "config", "http-basic.main", "user", SECRET)
    done = index.torchld("check", lock, "--extra=gpu", "--group=vision_tools")
    assert done.returncode == 1 and SECRET not in done.stdout + done.stderr


def test_poetrys_builds_from_two_sources(index, second):
    second.add("dep", "1.0+cu128", needs=["libabsent.so"])
    more = f"""
[project.optional-dependencies]
cpu = ["dep", "app"]
gpu = ["dep", "app"]
[tool.poetry.dependencies]
dep = [
    {{ markers = "extra == 'cpu' and extra != 'gpu'", source = "main" }},
    {{ markers = "extra == 'gpu' and extra != 'cpu'", source = "cuda" }},
]
[[tool.poetry.source]]
name = "cuda"
url = "{second.url}"
priority = "explicit"
"""
    installs = index.report(poetry_lock(index, more=more))["installs"]
    assert [each["ok"] for each in installs] == [True, False]


def test_poetrys_alternatives_of_python(index):
    index.add("viewer", tag="py3-none-any")
    text = POETRY_PROJECT.format(dependencies=["viewer"], more="", url=index.url)
    text = text.replace('requires-python = ">=3.11,<3.13"', "")
    index.write(f'{text}[tool.poetry.dependencies]\npython = "~3.11 || ~3.13"', "pyproject.toml")
    poetry(index, "lock")
    report = index.report("poetry.lock", *(f"--python=3.{minor}" for minor in range(10, 15)))
    assert [each["ok"] for each in report["installs"]] == [False, True, False, True, False]


def test_pexs_alternatives_of_python_count_to_the_patch_release(index):
    table = json.loads((index.folder / pex_lock(index, "app")).read_text())
    table["requires_python"] = ["CPython==3.11.4", "CPython==3.12.1"]
    lock = index.write(json.dumps(table), "app.lock")
    report = index.report(lock, "--python=3.11.4", "--python=3.11.5")
    assert [each["ok"] for each in report["installs"]] == [True, False]


def test_lock_of_which_nothing_installs_is_not_green_by_a_waiver(index):
    lock = uv_lock(index, "dep")
    done = index.torchld("check", lock, "--python=3.12")
    index.write(re.search(r"waivers = .*", done.stdout)[0], "torchld.toml")
    assert "nothing was checked" in refusal(index.torchld("check", lock, "--python=3.12"))


def test_lock_of_pants_has_a_header(index):
    index.add("dep", "2.0")
    text = (index.folder / pex_lock(index, "app")).read_text()
    lock = index.write(
        f"// This lockfile was autogenerated by Pants.\n//\n\n{text}", "default.lock"
    )
    assert "pants generate-lockfiles`:\n  dep==1.0" in output(index.torchld("fix", lock))


def test_pex_builds_what_was_checked(index):
    lock = pex_lock(index, "app")
    assert index.report(lock)["distributions"] == 2
    pex = tools.venv("pex-2.105.2", "pex==2.105.2").with_name("pex")
    output(index.tool(pex, "--lock", lock, "--no-pypi", "--pip-version=vendored", "-o", "app.pex"))
    assert index.report("app.pex")["distributions"] == 2


def test_pex_override_that_replaces_a_project(index):
    replacement = Wheel(index.folder / "headless", "dep_headless", "1.0")
    replacement.library("dep/lib/libdep.so.1")
    pack(replacement.root, index.served / "dep-headless")
    report = index.report(pex_lock(index, "app", "--override=dep=dep-headless"))
    assert report["ok"] and report["distributions"] == 2


def test_poetry_package_with_a_wildcard_in_its_bound_on_python(index):
    text = (index.folder / poetry_lock(index, "app")).read_text()
    assert 'python-versions = "*"' in text
    index.write(text.replace('python-versions = "*"', 'python-versions = ">=3.5.*"'), "poetry.lock")
    assert index.report("poetry.lock")["distributions"] == 2


def test_forms_that_uv_may_come_to_write(index):
    """A dependency may be a bare string, and a wheel's name may end in a variant's label."""
    text = (index.folder / uv_lock(index, "app")).read_text()
    bare = index.write(text.replace('{ name = "app" },', '"app",'), "bare.lock")
    done = index.torchld("check", bare)
    assert done.returncode == 0 or "uv cannot read it" in refusal(done)
    exported = output(index.tool("uv", "export", "--format=pylock.toml"))
    variant = f'{{ url = "{index.url}dep/{index.dep.stem}-cu128.whl", hashes = {{}} }}, '
    text = exported.replace(f'{{ url = "{index.url}dep/', f'{variant}{{ url = "{index.url}dep/')
    assert text != exported and index.check(text, name="pylock.toml")["distributions"] == 2
