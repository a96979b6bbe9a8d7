"""The text and JSON reports, `why` and `graph`."""

import contextlib
import json
import os
import pty
import subprocess
from xml.etree import ElementTree

import jsonschema
import pytest

from harness import images, mini, tools
from harness.commands import TORCHLD, check, output, refusal, run, torchld
from harness.wheel import compile_elf, pack

ODD_NAME = 'lib"];<b>&amp;\x1b[31m\n.so'


def on_terminal(*arguments, **env):
    reader, writer = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    env = {**inherited, "TERM": "xterm", **env}
    with subprocess.Popen([TORCHLD, *arguments], stdout=writer, stderr=writer, env=env):
        os.close(writer)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    return shown.decode()


def test_healthy_report_fits_in_ten_lines(stack):
    text = output(torchld("check", *stack.roots))
    first, *between, last = text.splitlines()
    assert first.startswith("Checked 26 native files") and str(stack.roots[0]) in first
    assert last.startswith("OK if it is started with the launcher")
    assert "Minimum host" in text and len(between) <= 8
    assert "note[repaired]" in output(torchld("check", "--verbose", *stack.roots))


def test_broken_report_starts_with_cause_fix_and_places(stack):
    stack.drop("nvidia-cudnn-cu12")
    done = torchld("check", *stack.roots)
    screen = "\n".join(done.stdout.splitlines()[2:12])
    assert done.returncode == 1 and screen.startswith("error[missing-library]: libcudnn.so.9")
    assert "fix: Add `nvidia-cudnn-cu12==9.1.0.70`" in screen and "nvidia/cudnn/lib" in screen


def test_libraries_of_one_wheel_share_an_entry(stack):
    ops = stack.wheel("ops", requires=["nvidia-cublas-cu12==12.4.5.8"])
    ops.library("ops/ops.so", needs=["libc10.so", "libcublas.so.12", "libcublasLt.so.12"])
    text = torchld("check", *stack.roots).stdout
    assert text.count("fix:") == 1 and "libcublas.so.12" in text and "libcublasLt.so.12" in text


def test_notes_with_one_reason_share_an_entry(stack):
    ops = stack.wheel("ops")
    ops.text("ops/__init__.py", "try:\n    from . import fast\nexcept ImportError:\n    pass")
    ops.extension("ops.fast", needs=["libone.so.1", "libtwo.so.1"])
    ops.extension("ops.slow")
    text = output(torchld("check", "--verbose", *stack.roots))
    assert text.count("note[missing-library]") == text.count("note[repaired]") == 1
    assert all(name in text for name in ("libone.so.1", "libtwo.so.1", "libnccl.so.2"))


def test_colour_and_progress_on_a_terminal_only(stack, tmp_path):
    wheels = tmp_path / "wheels"
    for root in stack.roots:
        pack(root, wheels)
    piped = torchld("check", wheels)
    assert "\x1b" not in piped.stdout and piped.stderr == ""
    shown = on_terminal("check", wheels)
    assert "\x1b[" in shown and "[###" in shown
    assert "\x1b" not in on_terminal("check", wheels, NO_COLOR="1")


def test_json_keeps_to_its_schema(stack, tmp_path):
    schema = json.loads((tools.REPOSITORY / "docs/report.schema.json").read_text())
    stack.drop("nvidia-nccl-cu12")
    mini.torchvision(stack, "0.22.0", torch="2.7.0", calls=["_ZN2at5newerEv"])
    (tmp_path / "torchld.toml").write_text('waivers = [{code = "python-abi", reason = "None."}]')
    report = check(*stack.roots, cwd=tmp_path)
    assert len({finding["code"] for finding in report["findings"]}) == 4
    jsonschema.validate(report, schema)
    # Users' copies must allow new keys, so this is what holds the schema to the output.
    assert set(report) == set(schema["properties"]) >= set(schema["required"])
    assert set(report["findings"][0]) == set(schema["$defs"]["finding"]["properties"])


def test_why_gives_the_chain_the_winner_and_each_place(stack):
    lines = [
        line.strip() for line in output(torchld("why", "nvjitlink", *stack.roots)).splitlines()
    ]
    assert lines[0].endswith("libnvJitLink.so.12 (nvidia-nvjitlink-cu12 12.4.127)")
    chain = lines[lines.index("Needed through:") + 1 : lines.index("Tried, in order:")]
    assert [step.split(" (")[0].rpartition("/")[2] for step in chain[1:]] == [
        "libtorch_cuda.so",
        "libcusparse.so.12",
        "links libnvJitLink.so.12",
    ]
    assert f"no    {stack.file('libcusparse.so.12').parent}" in lines
    assert lines[-1] == f"found {stack.file('libnvJitLink.so.12').parent}"


def test_why_for_a_host_copy_an_opened_library_and_an_unknown_one(stack):
    env = {"LD_LIBRARY_PATH": stack.host("libcudnn_ops.so.9")}
    text = output(torchld("why", "libcudnn_ops.so.9", "--no-launcher", stack.flat(), env=env))
    assert "is the host's" in text and "opens libcudnn_ops.so.9" in text
    assert f"LD_LIBRARY_PATH:\n    found {stack.host()}" in text
    assert "libnone.so" in refusal(torchld("why", "libnone.so", *stack.roots))


@pytest.fixture
def oddly_broken(stack):
    stack.wheel("ops").library("ops/ops.so", needs=["libc10.so", ODD_NAME])
    return stack.roots


def test_text_from_wheels_cannot_drive_a_terminal(oddly_broken):
    for arguments in (["check"], ["why", ODD_NAME]):
        text = torchld(*arguments, *oddly_broken).stdout
        assert r"\x1b[31m\n.so" in text and "\x1b" not in text


def test_report_prints_in_an_ascii_locale(stack):
    stack.wheel("ops").library("ops/ops.so", needs=["libc10.so", "libcafé.so"])
    assert (
        r"libcaf\xe9.so" in torchld("check", *stack.roots, env={"PYTHONIOENCODING": "ascii"}).stdout
    )


def test_dot_renders_with_the_fault_in_red(oddly_broken):
    svg = output(run("dot", "-Tsvg", input=output(torchld("graph", *oddly_broken))))
    texts = {
        node.text: node.get("fill") for node in ElementTree.fromstring(svg).findall(".//{*}text")
    }
    assert {"torch 2.5.1", "libcudnn_ops.so.9"} <= set(texts)
    assert [text for text, fill in texts.items() if fill] == [
        r'lib"];<b>&amp;\x1b[31m\n.so (missing)'
    ]


def test_mermaid_keeps_names_as_text(oddly_broken):
    lines = output(torchld("graph", "--format=mermaid", *oddly_broken)).splitlines()
    (node,) = [line for line in lines if "missing" in line]
    assert lines[0] == "flowchart LR" and node.count('"') == 2 and "<" not in node
    assert lines[-1].startswith(f"  style {node.split('[')[0].strip()} stroke:red")


def test_host_libraries_are_the_same_whether_or_not_the_image_has_them(wheels, tmp_path):
    """Only the package's Python shows that this library is used."""
    opens = "import ctypes\nctypes.CDLL(__path__[0] + '/libapp.so')"
    (app := wheels.add("app")).text("app/__init__.py", opens)
    app.library("app/libapp.so", needs=["libgomp.so.1"])
    # This module needs all of glibc, so libgomp is the only need that the library adds.
    app.extension("app.core", needs=["ld-linux-x86-64.so.2"])
    gomp = {f"{images.LIBRARIES}/libgomp.so.1": compile_elf(tmp_path / "libgomp.so.1")}
    images.layout(tmp_path / "bare", images.glibc())
    images.layout(tmp_path / "whole", images.glibc(), gomp)
    for image in ([], ["--image", tmp_path / "bare"], ["--image", tmp_path / "whole"]):
        assert "libgomp.so.1" in check(app.root, "--no-live", *image)["needs"]["libraries"], image
