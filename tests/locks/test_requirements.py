"""Locks, fetched by real uv from an index that the test serves."""

import functools
import hashlib
import platform
import socket
import sys

import pytest

from harness import images, tools, wheel
from harness.commands import output, refusal
from harness.index import TAG, faults, sha256


def test_lock_is_checked_and_an_upgrade_fetches_only_what_changed(index):
    done = index.run("app==1.0\ndep==1.0\n")
    assert done.returncode == 0 and set(index.fetched) == {index.app.name, index.dep.name}
    index.fetched.clear()
    again = index.run("app==1.0\ndep==1.0\n")
    assert (again.stdout, again.stderr, index.fetched) == (done.stdout, "", [])
    newer = index.add("dep", "2.0")
    assert faults(index.check("app==1.0\ndep==2.0\n")) == [("missing-library", "error")]
    assert index.fetched == [newer.name]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_all_that_a_requirements_file_may_hold(index, encoding):
    (index.folder / "more").mkdir()
    (index.folder / "more/base.txt").write_text(f"Dep===1.0 --hash sha256:{sha256(index.dep)}\n")
    text = f"""# A comment.
--index-url ${{OUR_INDEX}}
--prefer-binary
-r more/base.txt
app[fast] == 1.0 ; python_version >= "3.9" \\
    --hash=sha256:{"0" * 64} \\
    --hash=sha256:{sha256(index.app)}
    # via us
pywin32==306 ; sys_platform == "win32"  # Another.
"""
    data = text.replace("\n", "\r\n").encode(encoding)
    report = index.check(data, OUR_INDEX=index.url, PIP_INDEX_URL=f"{index.url}nothing/")
    assert (faults(report), report["distributions"]) == ([], 2)


def test_another_python_and_platform(index):
    other = index.add("dep", tag="cp313-cp313-manylinux_2_28_x86_64")
    windows = index.add("colour", tag="py3-none-any")
    text = "dep==1.0; os_name == 'posix'\ncolour==1.0; platform_system == 'Windows'"
    older = ("--python=3.13", "--platform=manylinux2014_x86_64")
    assert "only for glibc 2.28 or later" in index.obstacle(text, *older)
    assert index.check(text, "--python=3.13", "--platform=manylinux_2_28_x86_64")["ok"]
    assert index.check(text, "--platform=win_amd64")["platform"] == "win_amd64"
    assert index.fetched == [other.name, windows.name]
    assert "for Python 3.12" in index.obstacle(text, "--python=3.12")
    both = index.check(text, "--platform=win_amd64", "--platform=manylinux_2_28_aarch64")
    assert [each["ok"] for each in both["installs"]] == [True, False] and not both["ok"]


def test_python_comes_from_the_shell(index):
    assert index.check("dep==1.0")["checked"].endswith("Python 3.11")
    path = f"{tools.bare_python('3.9').parent}:{index.env['PATH']}"
    assert "Python 3.9" in index.obstacle("dep==1.0", PATH=path)


def test_python_comes_from_the_image(index, tmp_path):
    other = index.add("dep", tag="cp313-cp313-manylinux_2_28_x86_64")
    python = {
        "usr/bin/python3.13": wheel.compile_elf(tmp_path / "python"),
        "usr/bin/python3": images.link("python3.13"),
    }
    assert index.check(
        "dep==1.0", "--image", images.layout(tmp_path / "image", images.glibc(), python)
    )["ok"]
    assert index.fetched == [other.name]


def test_source_is_not_built(index):
    index.add_source("raw", "2.0")
    index.add("user", needs=["libc.so.6"], requires=["raw==2.0", "tool"])
    report = index.check(f"user==1.0\nraw==2.0\n-e .\ntool @ git+{index.url}tool\n")
    assert faults(report) == [("not-checked", "warning")] * 3
    assert [f["distribution"] for f in report["findings"]] == ["raw", None, "tool"]
    assert index.fetched == [f"user-1.0-{TAG}.whl"]


def test_wheel_by_path_url_or_find_links(index):
    text = f"./served/app/{index.app.name}\ndep @ {index.url}dep/{index.dep.name}"
    assert index.check(text)["distributions"] == 2
    text = "--no-index\n-f served/app\n--find-links=served/dep\napp==1.0\ndep==1.0"
    assert index.check(text)["ok"]
    index.add("app", needs=["libdep.so.2"], requires=["dep"])
    assert not index.check(text)["ok"]


def test_pylock(index):
    def package(name, file, place, marker="os_name == 'posix'"):
        hashes = f'hashes = {{sha256 = "{sha256(file)}"}}'
        head = f'[[packages]]\nname = "{name}"\nversion = "1.0"\nmarker = "{marker}"\n'
        return f"{head}wheels = [{{{place}, {hashes}}}]\n"

    head = 'lock-version = "1.0"\ncreated-by = "test"\n'
    app = package("app", index.app, f'url = "{index.url}app/{index.app.name}"')
    dep = functools.partial(package, "dep", place=f'path = "served/dep/{index.dep.name}"')
    assert faults(index.check(head + app + dep(index.dep), name="pylock.toml")) == []
    assert not index.check(
        head + app + dep(index.dep, marker="os_name == 'nt'"), name="pylock.toml"
    )["ok"]
    assert sha256(index.dep) in index.error(head + dep(index.app), name="pylock.toml")
    assert "for Python 3.13" in index.obstacle(head + app, "--python=3.13", name="pylock.toml")
    md5 = hashlib.md5(index.app.read_bytes()).hexdigest()
    with_md5 = app.replace("{sha256", f'{{md5 = "{md5[::-1]}", sha256')
    assert "does not list" in index.error(head + with_md5, name="pylock.toml")
    exact = f'requires-python = "=={platform.python_version()}"\n{head}{app}{dep(index.dep)}'
    for option in ("--python=3.11", f"--python={sys.executable}"):
        assert index.check(exact, option, name="pylock.toml")["ok"]
    assert "pylock.toml: " in index.error("packages = 3", name="pylock.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dep==1.0\napp>=1", "requirements.txt:2: app>=1 is not pinned"),
        ("app==1.*", "is not pinned"),
        ("app=1.0", "requirements.txt:1: 'app=1.0' is not a requirement"),
        ("app==1.0\napp==2.0", "contradicts"),
        ("--frobnicate", "--frobnicate is not an option"),
        ("-r absent.txt", "absent.txt: No such file"),
        ("-r requirements.txt", "includes itself"),
        ("# Nothing.", "nothing was checked"),
        ('[[package]]\nname = "app"', "not a known kind of lock"),
    ],
)
def test_bad_lock_is_refused_before_anything_is_fetched(index, text, words):
    assert words in refusal(index.run(text)) and not index.fetched


def test_wrong_hash_is_refused_even_if_the_wheel_is_stored(index):
    assert index.check("dep==1.0")["ok"]
    line = index.error(f"dep==1.0 --hash=sha256:{'0' * 64}")
    assert "requirements.txt:1" in line and sha256(index.dep) in line


def test_unknown_release_and_unreachable_index(index):
    assert "has no file" in index.obstacle("dep==7")
    assert "has no file" in index.obstacle("absent==1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://name:secret@127.0.0.1:{closed.getsockname()[1]}/"
        line = index.error("dep==1.0", PIP_INDEX_URL=url)
    assert "cannot be reached" in line and "refused" in line and "secret" not in line


@pytest.mark.parametrize("token", ["hunter2hunter2", "hunter2/hunter2+x="])
@pytest.mark.parametrize(
    "text",
    [
        "--index-url {down}/${{TOKEN}}/simple/\napp==1.0",
        "--no-index\n-f {down}/?private_token=${{TOKEN}}\napp==1.0",
        "app @ {down}/app-1.0-py3-none-any.whl?private_token=${{TOKEN}}",
        "app @ {down}/app-1.0-py3-none-any.whl?private_token=hunter2",
        "{down}/${{TOKEN}}/app-1.0.tar.gz?private_token=${{TOKEN}}",
        "app = http://user:${{TOKEN}}@127.0.0.1/app-1.0-py3-none-any.whl",
    ],
)
def test_token_is_in_no_error_and_no_report(index, text, token):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{unused.getsockname()[1]}"
        done = index.run(text.format(down=down), TOKEN=token)
    said = done.stdout + done.stderr
    assert "127.0.0.1" in said and "hunter2" not in said and "Traceback" not in said, said


@pytest.mark.parametrize(
    "text",
    [
        "--index-url {empty} --extra-index-url {url}\ndep==1.0",
        "--no-index --find-links served/dep\ndep==1.0",
        "-i {empty}\n--extra-index {url}\ndep==1.0",
        'dep @ {url}dep/{file}; sys_platform == "linux"',
        "-c {url}pins.txt\ndep --config-settings a=b",
        "-r {url}pins.txt",
    ],
)
def test_line_that_pip_accepts(index, second, text):
    (index.served / "pins.txt").write_text("dep==1.0")
    lock = index.write(text.format(empty=second.url, url=index.url, file=index.dep.name))
    output(index.tool("pip", "download", "-r", lock, "--dest=downloads"))
    assert index.report(lock)["files"] == 1


def test_release_that_cannot_be_installed_is_red_though_it_has_source(index):
    index.add("old", tag="cp39-cp39-manylinux_2_17_x86_64")
    index.add("new", metadata="Requires-Python: >=3.12\n")
    for name, words in (("old", "none that fits"), ("new", "requires Python >=3.12")):
        index.add_source(name, "1.0")
        assert words in index.obstacle(f"{name}==1.0")


def test_extra_index_that_is_down(index, second):
    second.add("dep", "1.0+cu128", needs=["libabsent.so"])
    second.is_down, text = True, f"--extra-index-url {second.url}\ndep==1.0"
    assert "cannot be reached" in index.error(text)
    second.is_down = False
    assert not index.check(text)["ok"]


def test_index_that_answers_403_for_what_it_lacks(index, second):
    second.status_for_unknown = 403
    index.add_source("raw", "2.0")
    text = f"--extra-index-url {second.url}\ndep==1.0\nraw==2.0"
    assert faults(index.check(text)) == [("not-checked", "warning")]
    assert "403" in index.error(f"--index-url {second.url}\ndep==1.0")


def test_included_url_with_a_login(index, second):
    second.add("other")
    (second.served / "pins.txt").write_text("dep==1.0")
    second.login, url = "user:hunter2", second.url.replace("://", "://user:{}@")
    assert index.check(f"-r {url.format('hunter2')}pins.txt")["ok"]
    line = index.error(f"-r {url.format('hunter3')}pins.txt")
    assert "401" in line and "hunter" not in line


def test_included_url_that_is_too_large(index, second):
    second.add("other")
    with (second.served / "pins.txt").open("wb") as file:
        file.write(b"dep==1.0\n#")
        file.truncate((64 << 20) + 1)
    second.login, url = "user:hunter2", second.url.replace("://", "://user:hunter2@")
    line = index.error(f"-r {url}pins.txt")
    assert "pins.txt: it is larger than 64 MiB" in line and "hunter2" not in line
    assert not index.fetched


def test_waiver_that_serves_one_platform_is_not_unused_on_another(index):
    waiver = '{ code = "cannot-install", distribution = "app", reason = "We build it." }'
    index.write(f"waivers = [{waiver}]", "torchld.toml")
    index.add("dep", tag="py3-none-any")
    platforms = ("--platform=win_amd64", "--platform=manylinux_2_28_x86_64")
    assert not index.check("app==1.0\ndep==1.0", "--strict", platforms[1])["ok"]
    assert index.check("app==1.0\ndep==1.0", "--strict", *platforms)["ok"]


def test_only_binary_is_an_exception_to_no_binary(index):
    report = index.check("--no-binary :all:\n--only-binary dep\napp==1.0\ndep==1.0")
    assert report["files"] == 1 and faults(report) == [("not-checked", "warning")]
