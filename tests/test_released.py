"""All that has been released keeps working. A list here may grow, but nothing may leave it."""

import ast
import inspect
import json
import re

import jsonschema
import pytest

import torchld as api
from harness.commands import check, launched, output, torchld
from harness.tools import REPOSITORY

FLAGS = {
    "run": "--settings --path --strategy",
    "env": "--settings --python",
    "check": "--settings --strategy --python --no-launcher --platform --live --timeout --strict"
    " --verbose -v --format",
    "why": "--settings --python --no-launcher --platform",
    "graph": "--settings --python --no-launcher --platform --format",
}
CHOICES = {"run": "preload env", "check": "preload env text json", "graph": "dot mermaid"}
VARIABLES = "CACHE DISABLE DLL_FOLDERS EXPORT LOG STRATEGY STRICT"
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
LAUNCH_MACRO = "name, strategy=None, opens={}, check=True, settings=None, dll_folders=[]"
MACROS = {
    "py_torch_binary": f"{LAUNCH_MACRO}, py_rule=py_binary",
    "py_torch_test": f"{LAUNCH_MACRO}, py_rule=py_test",
    "torch_check_test": "name, targets, settings=None, strict=False, platform='', strategy=None,"
    " opens={}, dll_folders=[], live=False",
    "torch_cc_library": "name, torch, libraries=['c10', 'torch', 'torch_cpu']",
}
PANTS_NAMES = "torch_pex_binary strategy torch_check_test binaries settings strict platform timeout"


def source(*globs):
    return "\n".join(path.read_text() for glob in globs for path in REPOSITORY.glob(glob))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    words = re.findall(r"[\w-]+", output(torchld(command, "--help")))
    assert {*FLAGS[command].split(), *CHOICES.get(command, "").split()} <= set(words)


def test_variables():
    read = re.findall(r'"TORCHLD_(\w+)"', source("py/torchld/**/*.py"))
    assert set(VARIABLES.split()) <= set(read)


def test_codes():
    """`test_docs.py` holds this table to the codes that the check gives."""
    rows = re.findall(r"(?m)^\| `([a-z-]+)` \|", source("docs/findings.md"))
    assert set(CODES.split()) <= set(rows)


def test_functions(stack):
    assert {"activate", "check", "loaded"} <= set(api.__all__)
    inspect.signature(api.activate).bind()
    report = api.check(
        *stack.roots, launcher=True, live=False, strict=False, platform=None, settings=None
    )
    assert report and str(report).startswith("OK")
    assert all(hasattr(report, key) for key in REPORT_KEYS.split())
    assert all(hasattr(report.findings[0], key) for key in FINDING_KEYS.split())
    code = "import torch, torchld; print(*torchld.loaded()[0]._fields)"
    assert output(launched(stack.roots, "-c", code)) == "name path distribution version"


def test_json_schema_1(stack):
    stack.drop("nvidia-nccl-cu12")
    report = check(*stack.roots)
    assert report["schema"] == 1 and set(REPORT_KEYS.split()) <= set(report)
    assert all(set(FINDING_KEYS.split()) <= set(finding) for finding in report["findings"])
    schema = json.loads(source("docs/report.schema.json"))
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


def test_bazel_names():
    module = ast.parse(source("rules/defs.bzl"))
    macros = {node.name: node.args for node in module.body if isinstance(node, ast.FunctionDef)}
    for name, arguments in MACROS.items():
        assert ast.unparse(macros[name]).startswith(arguments) and macros[name].kwarg
    assert "\ntorch_audit = " in source("rules/defs.bzl")
    assert "OutputGroupInfo(torch_audit = " in source("rules/private/audit.bzl")
    assert 'label_flag(\n    name = "settings"' in source("rules/BUILD.bazel")


def test_pants_names():
    backend = source("py/torchld_pants/*.py")
    assert set(PANTS_NAMES.split()) <= set(re.findall(r'alias = "(\w+)"', backend))
    assert 'options_scope = "torchld"' in backend and "projects = StrListOption(" in backend
