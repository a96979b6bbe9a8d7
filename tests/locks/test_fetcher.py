"""Fetching a lock's wheels runs no code, changes no file, shows no secret and trusts no cache."""

import os
import pty
import socket
import subprocess
import tarfile
import threading
import time

import pytest

from harness import commands
from harness.commands import output, refusal
from harness.index import TAG, faults, sha256
from harness.lock_tools import member, uv_lock
from harness.wheel import Wheel, pack
from torchld.sources.locks import processes, secrets
from torchld.sources.locks.indexes import Indexes

SECRET = "hunter2s3cr3t"
MISSING = [("missing-library", "error")]


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def pylock(index, name, url, file, more=""):
    entry = f'{{name = "{name}", url = "{url}", hashes = {{sha256 = "{sha256(file)}"}}}}'
    head = 'lock-version = "1.0"\ncreated-by = "test"\n[[packages]]\nname = "dep"\nversion = "1.0"'
    return index.write(f"{head}\n{more}\nwheels = [{entry}]", "pylock.toml")


def test_uvs_settings_and_variables_change_nothing(index):
    index.add("dep", "2.0")
    member(index, "other")
    output(index.tool("uv", "lock", "--project=other"))
    lock = uv_lock(index, "app", more='[tool.uv.pip]\ntarget = "vendor"\ncompile-bytecode = true')
    (index.folder / "vendor/dep").mkdir(parents=True)
    index.write("mine", "vendor/dep/own.py")
    (index.folder / "config/uv").mkdir(parents=True)
    index.write(
        f'[pip]\ntarget = "{index.folder}/vendor"\nno-binary = [":all:"]', "config/uv/uv.toml"
    )
    index.write("dep==1.0", "overrides.txt")
    env = {"UV_PROJECT": index.folder / "other", "UV_WORKING_DIR": index.folder / "other"}
    env |= {"UV_OVERRIDE": index.folder / "overrides.txt", "UV_EXCLUDE_NEWER": "2000-01-01"}
    env |= {"UV_NO_BINARY": 1, "UV_PYTHON": "3.8", "UV_LINK_MODE": "symlink", "UV_OFFLINE": 1}
    before = contents(index.folder / "vendor")
    assert faults(index.report(lock, **env)) == MISSING
    assert faults(index.check("app==1.0\ndep==2.0", **env)) == MISSING
    assert contents(index.folder / "vendor") == before
    assert not list(index.folder.glob("cache/uv/.tmp*"))


@pytest.mark.parametrize("module", ["types.py", "pip.py", "uv.py", "src/logging.py"])
def test_projects_module_is_not_run(index, module):
    (index.folder / "src").mkdir()
    index.write(f"open('{index.folder}/ran', 'w')", module)
    assert index.check("dep==1.0", PYTHONPATH="src")["ok"] and not (index.folder / "ran").exists()


def test_sdist_is_not_built_whatever_the_lock_calls_it(index):
    (source := index.folder / "dep-1.0").mkdir()
    index.write(f"open('{index.folder}/ran', 'w')", "dep-1.0/backend.py")
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    index.write(system, "dep-1.0/pyproject.toml")
    index.dep.unlink()
    with tarfile.open(sdist := index.served / "dep/dep-1.0.tar.gz", "w:gz") as tar:
        tar.add(source, source.name)
    lock = pylock(index, "dep-1.0-py3-none-any.whl", f"{index.url}dep/{sdist.name}", sdist)
    assert "could not fetch dep==1.0" in refusal(index.torchld("check", lock))
    assert "only as source" in index.error("--no-index\n-f served/dep\ndep==1.0")
    assert not (index.folder / "ran").exists()
    index.tool("uv", "pip", "install", "--target=site", sdist)
    assert (index.folder / "ran").exists()


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1:{secret}/x@{address}/simple",
        "http://user:{secret}#x@{address}/simple",
        "http://user:1?{secret}@{address}/simple",
        "http://{secret}@{address}/",
        "http://{address}/{secret}/simple",
        "http://{address}/simple?{secret}",
    ],
)
def test_secret_anywhere_in_an_index_url_is_not_printed(index, url):
    index.is_down = True
    url = url.format(secret=SECRET, address=index.url.split("/")[2])
    for done in (index.run("dep==1.0", PIP_INDEX_URL=url), index.run(f"-i {url}\ndep==1.0")):
        assert SECRET not in refusal(done)


def test_token_in_a_url_does_not_reach_uvs_cache(index):
    (index.served / SECRET).symlink_to(".")
    assert index.check("dep==1.0", PIP_INDEX_URL=f"{index.url}{SECRET}/")["ok"]
    assert index.check(f"dep @ {index.url}dep/{index.dep.name}?key=${{KEY}}", KEY=SECRET)["ok"]
    assert not any(SECRET.encode() in each for each in contents(index.folder / "cache").values())


def test_index_whose_name_has_a_number_is_cached(index):
    (index.served / "pypi-remote-01").symlink_to(".")
    text = f"--index-url {index.url}pypi-remote-01/\ndep==1.0 --hash=sha256:{sha256(index.dep)}"
    assert index.check(text)["ok"] and index.dep.name in index.fetched
    index.fetched.clear()
    assert index.check(text)["ok"] and index.fetched == []


def test_names_of_repositories_are_told_from_tokens():
    def is_cached(segment):
        return secrets.may_be_cached([f"https://example.invalid/api/{segment}/simple"], [], "")

    names = ["pypi-remote-01", "PyPI-Remote-01", "team2_python_local", "ml-py311-virtual"]
    names += ["rocm-rel-6.4.1", "cu128-nightly", "snapshot-20250131", "pypi-proxy-eu-west-1"]
    assert [name for name in names if not is_cached(name)] == []
    tokens = [SECRET, "abcdefghijk1", "abcd-1234-efgh", "correct-horse-42", "pypiremote01"]
    tokens += ["123e4567-e89b-12d3-a456-426614174000", "pypi-AgEIcHlwaS5vcmc", "dev_4f9a1c7e22b0"]
    tokens += ["pypi-remote-x7Kq9ZpL", "prod-830175926483", "prod-qwhzkvbnxmtrplsd1"]
    assert [token for token in tokens if is_cached(token)] == []


def test_pin_with_no_hash_gets_what_the_index_has_now(index):
    direct = f"app==1.0\ndep @ {index.url}dep/{index.dep.name}"
    assert index.check("app==1.0\ndep==1.0")["ok"] and index.check(direct)["ok"]
    rebuilt = index.add("dep", needs=["libabsent.so.1"])
    os.utime(rebuilt, (2e9, 2e9))
    assert not index.check("app==1.0\ndep==1.0")["ok"] and not index.check(direct)["ok"]
    index.add("dep", "1.0+cu128")
    assert index.check("app==1.0\ndep==1.0")["ok"]


def test_hashes_choose_among_the_builds_of_a_release(index):
    index.add("dep", "1.0+cpu", needs=["libabsent.so.1"])
    assert not index.check("app==1.0\ndep==1.0")["ok"]
    assert index.check(f"app==1.0\ndep==1.0 --hash=sha256:{sha256(index.dep)}")["ok"]


@pytest.mark.parametrize("keeps_size", [False, True])
def test_edit_of_a_venv_that_has_reached_uvs_cache(index, keeps_size):
    lock = uv_lock(index, "app")
    output(index.tool("uv", "sync", "--frozen", "--link-mode=hardlink"))
    index.fetched.clear()
    assert index.report(lock)["ok"] and index.fetched == []
    library = next(index.folder.glob(".venv/lib/**/libdep.so.1"))
    library.write_bytes(bytes(library.stat().st_size if keeps_size else 9))
    assert not any(next(index.folder.glob("cache/uv/archive*/**/libdep.so.1")).read_bytes())
    assert index.report(lock)["ok"]


def test_lock_cannot_put_a_file_of_its_own_into_the_cache_of_an_index(index, second):
    other = second.add("dep", needs=["libabsent.so.1"])
    url = f"{second.url}dep/{other.name}"
    index.report(pylock(index, other.name, url, other, f'index = "{index.url}"'))
    output(index.tool("uv", "pip", "install", "--target=site", "-i", index.url, "dep==1.0"))
    assert (index.folder / "site/dep/lib/libdep.so.1").exists()


def test_wheels_that_write_one_path_are_each_read_whole(index):
    for name, symbol in (("one", "first"), ("two", "second")):
        built = Wheel(index.folder / name, name, "1.0")
        built.text("shared/__init__.py")
        built.library("shared/libshared.so", defines=[symbol])
        pack(built.root, index.served / name)
    assert index.check("one==1.0\ntwo==1.0")["files"] == 2


def test_targets_that_uv_cannot_name(index):
    index.add("dep", tag="cp313-cp313t-manylinux_2_17_x86_64")
    assert index.check("dep==1.0", "--python=3.13t")["files"] == 1
    index.add("later", tag="cp311-cp311-manylinux_2_41_x86_64")
    assert index.check("later==1.0")["files"] == 1
    assert "glibc 2.41" in index.obstacle("later==1.0", "--platform=manylinux_2_28_x86_64")


def test_index_that_answers_with_a_login_page(index):
    (index.served / "private").mkdir()
    assert "login page" in index.error("private==1.0")


def test_extra_index_that_refuses_the_login(index, second):
    second.add("dep", "1.0+cu128")
    second.login = "user:right"
    assert "401" in index.error(f"--extra-index-url {second.url}\ndep==1.0")


def test_indexes_and_logins_of_pips_file_and_of_uv(index, second):
    second.add("viewer")
    second.login, url = f"user:{SECRET}", second.url.replace("://", f"://user:{SECRET}@")
    (index.folder / "config/pip").mkdir(parents=True)
    text = f"[global]\r\nIndex_URL = {index.url}\r\n[install]\r\nextra-index-url =\r\n  {url}\r\n"
    index.write(text.encode("utf-8-sig"), "config/pip/pip.conf")
    env = {"PIP_INDEX_URL": "", "PIP_CONFIG_FILE": "", "XDG_CONFIG_DIRS": index.folder}
    assert index.check("dep==1.0\nviewer==1.0", **env)["distributions"] == 2
    index.write(f"index-url = {url}", "config/pip/pip.conf")
    line = index.error("dep==1.0", **env)
    assert "pip.conf" in line and SECRET not in line
    assert index.check("viewer==1.0", PIP_INDEX_URL="", UV_DEFAULT_INDEX=url)["ok"]
    index.write(f"machine 127.0.0.1 login user password {SECRET}", "netrc")
    assert index.check(f"-i {second.url}\nviewer==1.0", NETRC="netrc", UV_NO_CACHE=1)["ok"]


def test_without_uv_there_is_one_line(index):
    (index.folder / "bin").mkdir()
    index.write("#!/bin/sh\necho uv 0.9.1", "bin/uv")
    (index.folder / "bin/uv").chmod(0o755)
    assert index.check("dep==1.0", PATH=f"{index.folder}/bin:{index.env['PATH']}")["ok"]
    code = f"""
import sys, sysconfig
sysconfig.get_path = lambda name: "{index.folder}/absent"
from torchld.front_ends import cli
sys.exit(cli.main(["check", "requirements.txt", "--python=3.11"]))
"""
    for path, words in ((index.folder / "bin", "is uv 0.9.1"), (index.served, "not on PATH")):
        line = refusal(index.tool(commands.TORCHLD.with_name("python"), "-c", code, PATH=path))
        assert words in line and "torchld[uv]" in line


def test_progress_is_one_bar_or_one_line(index):
    for name in ("one", "two"):
        built = Wheel(index.folder / name, name, "1.0", tag=TAG)
        built.text(f"{name}/table.txt", os.urandom(3_000_000).hex())
        pack(built.root, index.served / name)
    done = index.run("one==1.0\ntwo==1.0", UV_NO_CACHE=1)
    assert done.stderr.startswith("Fetching") and done.stderr.count("\n") == 1
    ours, theirs = pty.openpty()
    command, env = [commands.TORCHLD, "check", "requirements.txt"], commands.environment(index.env)
    subprocess.run(command, cwd=index.folder, env=env, stdout=subprocess.DEVNULL, stderr=theirs)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "100%" in shown and " MB" in shown and shown.count("\n") == 1
    assert index.run("one==1.0\ntwo==1.0").stderr == ""


def test_locked_file_that_only_a_later_index_has(index, second):
    second.add("dep", tag="cp311-cp311-manylinux_2_28_x86_64")
    text = f"--extra-index-url {second.url}\ndep==1.0 --hash=sha256:{sha256(index.dep)}"
    assert index.check(text)["ok"] and index.dep.name in index.fetched


def test_interrupt_ends_the_wait_for_an_index_that_never_answers(index):
    """With two indexes, uv runs in several threads."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        lock = index.write(
            f"--extra-index-url http://127.0.0.1:{silent.getsockname()[1]}/\ndep==1.0"
        )
        env = commands.environment(index.env | {"UV_HTTP_TIMEOUT": 3600})
        with subprocess.Popen([commands.TORCHLD, "check", lock], cwd=index.folder, env=env) as run:
            silent.settimeout(60)
            connections = [silent.accept()[0] for _ in range(2)]
            run.terminate()
            assert run.wait(60) == 143
        for connection in connections:  # Each ends only if its uv is gone.
            with connection:
                connection.settimeout(60)
                while connection.recv(4096):
                    pass


def test_no_two_indexes_get_one_name():
    """Of two indexes with one name, uv ignores the second."""
    first = {"name": "login-0", "url": "https://a.invalid/", "explicit": True}
    settings = {"index": [first, {"url": "https://b.invalid/"}], "find-links": []}
    indexes = Indexes(settings).with_logins(["https://me:pw@c.invalid/"])
    indexes = indexes.with_logins(["https://me:pw@d.invalid/"])
    for url in ("https://a.invalid/", "https://b.invalid/", "https://c.invalid/"):
        entries = indexes.restricted_to(url).settings["index"]
        names = [entry["name"] for entry in entries if "name" in entry]
        assert len(entries) == 4 and len(set(names)) == len(names) >= 3


def test_timeout_is_named_even_if_the_tool_is_gone_before_the_timer_ends(tmp_path):
    def pause_after_kill(frame, event, function):
        if event == "c_return" and function is os.killpg:
            time.sleep(2)  # As a busy machine may pause the timer's thread.

    threading.setprofile(pause_after_kill)
    try:
        with pytest.raises(processes.ToolError, match=r"it took over 0\.1 seconds"):
            processes.run(["sleep", "60"], str(tmp_path), os.environ, timeout_seconds=0.1)
    finally:
        threading.setprofile(None)
