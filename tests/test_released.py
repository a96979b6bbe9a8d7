"""Runs what the manual of a release has shown. A case here goes only with an upgrade step.

`bazel/test_released.py` and `pants/test_backend.py` do the same for those tools.
"""

import json
import re

import jsonschema
import pytest

import torchld as api
from harness.commands import check, launched, only_error, output, plain, run, torchld
from harness.small import CALL
from harness.tools import REPOSITORY, bare_python
from harness.wheel import FOREIGN, LOCKED

CODES = """
    cannot-preload damaged-library damaged-metadata duplicate-library executable-stack host-library
    host-too-old live-crash live-failure live-mismatch live-timeout missing-library missing-symbol
    no-variant-loads overwritten-file path-too-long python-abi repaired torch-mismatch
    unmet-requirement unreadable-folder unused-waiver wrong-architecture
"""
REPORT_KEYS = "ok findings platform files distributions minimum_host"
FINDING_KEYS = """
    code severity message fix library needed_by distribution also_needed_by symbols searched waived
"""
SETTINGS_FORMAT_1 = """
strategy = "env"
platform = "manylinux_2_34_x86_64"
strict = true
host-libraries = ["libsite.so.*"]
dll-folders = ['%CUDA_PATH%\\bin']
required = ["ops/libneeded.so"]
optional = ["ops/libspare.so"]

[opens]
"libneeded.so" = ["libcodec.so.1"]

[[waivers]]
code = "missing-library"
library = "libcodec.*"
distribution = "ops"
reason = "We never decode."
"""
MARKS = "import torch; print(set(torch.marks().values()))"
PLATFORM = "--platform=manylinux_2_34_x86_64"


@pytest.fixture
def common(tmp_path):
    (tmp_path / "own.toml").write_text("strict = false")
    return [f"--settings={tmp_path / 'own.toml'}", f"--python={bare_python()}"]


def test_run(stack, common, strategy):
    paths = [word for root in stack.roots for word in ("--path", root)]
    command = ["run", common[0], "--strategy", strategy, *paths, "--", bare_python(), "-c", MARKS]
    assert output(torchld(*command)) == "{1}"


def test_env(stack, common):
    script = f'{output(torchld("env", *common, *stack.roots))}; exec "$0" -c "{MARKS}"'
    env = {"PYTHONPATH": ":".join(map(str, stack.roots))}
    assert output(run("sh", "-c", script, bare_python(), env=env)) == "{1}"


def test_toolkit(wheels, common):
    folder = output(torchld("toolkit", *common, *wheels.toolkit()))
    assert output(run(f"{folder}/bin/nvcc")) == "locked cuda-nvcc"


def test_check(stack, common, strategy):
    options = [*common, *stack.roots, f"--strategy={strategy}", "--strict", "--format=text"]
    for verbose in ("-v", "--verbose"):
        assert "note[repaired]" in output(torchld("check", *options, PLATFORM, verbose))
    assert "\nOK" in output(torchld("check", *options, "--live", "--timeout=60"))
    assert not check(*common, *stack.roots, "--no-launcher")["ok"]
    report = check(*stack.roots, "--host", "--gpu=A100", "--driver=535")
    assert (report["ok"], report["driver"]) == (True, "535")


@pytest.mark.parametrize("more", [[PLATFORM], ["--no-launcher"]])
def test_why_and_graph(stack, common, more):
    options = [*common, *more, *stack.roots]
    assert output(torchld("why", "libcudnn.so.9", *options)).startswith("libcudnn.so.9 is ")
    assert output(torchld("graph", "--format=dot", *options)).startswith("digraph")
    assert "-->" in output(torchld("graph", "--format=mermaid", *options))


def test_variables_of_the_launcher(wheels):
    """`pants/test_pex.py` runs TORCHLD_STRATEGY, and `windows/` TORCHLD_DLL_FOLDERS."""

    def start(code=CALL, **env):
        return launched(wheels.roots, "-c", code, env={**wheels.host(), **env})

    wheels.split()
    assert output(start()) == str(LOCKED) and output(start(TORCHLD_DISABLE=1)) == str(FOREIGN)
    assert "libdep.so.1" in start(TORCHLD_LOG=1).stderr
    child = f"import os, sys; os.execl(sys.executable, sys.executable, '-c', {CALL!r})"
    assert output(start(child)) == str(LOCKED) and output(start(child, TORCHLD_EXPORT=0)) == "2"
    wheels.host("libcudart.so.12")
    cuda = "import ctypes; ctypes.CDLL('libcudart.so.12')"
    assert not start(cuda).returncode and "refuses" in start(cuda, TORCHLD_STRICT=1).stderr
    wheels.toolkit()
    show = "import os; print('cuda-13' in os.environ.get('CUDA_HOME', ''))"
    modes = [output(start(show, TORCHLD_TOOLKIT=mode)) for mode in ("locked", "host")]
    assert modes == ["True", "False"]


def test_variable_of_the_cache(stack, tmp_path):
    for value, is_made in ((0, False), (1, True)):
        check(*stack.roots, env={"XDG_CACHE_HOME": tmp_path / "cache", "TORCHLD_CACHE": value})
        assert (tmp_path / "cache/torchld").exists() == is_made


def test_codes_can_be_given_a_severity(stack, tmp_path):
    stack.drop("nvidia-nccl-cu12")
    assert only_error(*stack.roots)["code"] == "missing-library"
    lines = ["[severity]", *(f'{code} = "note"' for code in CODES.split())]
    (tmp_path / "torchld.toml").write_text("\n".join(lines))
    assert check(*stack.roots, cwd=tmp_path)["ok"]


def test_functions(stack):
    code = f"from torchld import *; activate(); {MARKS}"
    assert output(plain([*stack.roots, REPOSITORY / "py"], "-c", code)) == "{1}"
    report = api.check(
        *stack.roots, launcher=True, live=False, strict=False, platform=None, settings=None
    )
    assert report and "\nOK" in str(report)
    assert all(hasattr(report, key) for key in REPORT_KEYS.split())
    assert all(hasattr(report.findings[0], key) for key in FINDING_KEYS.split())
    code = "import torch, torchld; print(*torchld.loaded()[0]._fields)"
    assert output(launched(stack.roots, "-c", code)) == "name path distribution version"


def test_json_schema_1(stack):
    stack.drop("nvidia-nccl-cu12")
    report = check(*stack.roots)
    assert report["schema"] == 1 and set(REPORT_KEYS.split()) <= set(report)
    assert all(set(FINDING_KEYS.split()) <= set(finding) for finding in report["findings"])
    schema = json.loads((REPOSITORY / "docs/report.schema.json").read_text())
    jsonschema.validate(report, schema)
    parts = schema["properties"]["minimum_host"]["properties"]
    assert {"glibc", "libstdc++", "vc_runtime", "driver"} <= set(parts)


@pytest.mark.parametrize("name", ["torchld.toml", "pyproject.toml"])
def test_settings_format_1(stack, tmp_path, name):
    text = SETTINGS_FORMAT_1
    if name == "pyproject.toml":
        text = "[tool.torchld]" + re.sub(r"(?m)^(\[+)", r"\1tool.torchld.", text)
    (tmp_path / name).write_text(text)
    ops = stack.wheel("ops")
    ops.library("ops/libneeded.so", needs=["libsite.so.1", "libone.so"])
    ops.library("ops/libspare.so", needs=["libc10.so", "libtwo.so"])
    ops.extension("ops.module", needs=["libthree.so"])
    ops.extension("ops.other", needs=["libbare.so"])
    stack.package("bare").library("bare/libbare.so", soname=False)
    report = check(*stack.roots, cwd=tmp_path)
    assert report["platform"] == "manylinux_2_34_x86_64"
    assert {
        f["library"]: (f["severity"], f["waived"])
        for f in report["findings"]
        if f["code"] != "repaired"
    } == {
        "libone.so": ("error", None),
        "libtwo.so": ("note", None),
        "libthree.so": ("error", None),
        "libcodec.so.1": ("note", "We never decode."),
    }
