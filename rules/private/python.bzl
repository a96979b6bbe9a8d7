"""Finds the Python toolchain of a configuration, for rules and aspects that may have none."""

load(":providers.bzl", "PythonInfo")
load(":tool.bzl", "PYTHON_TOOLCHAIN")

ANY_PYTHON = [config_common.toolchain_type(PYTHON_TOOLCHAIN, mandatory = False)]

def runtime_of(ctx):
    return getattr(ctx.toolchains[PYTHON_TOOLCHAIN], "py3_runtime", None)

def _python_impl(ctx):
    return [PythonInfo(runtime = runtime_of(ctx))]

python = rule(
    doc = "The target's own Python. With `cfg = \"exec\"`, that release of Python for the machine that builds.",
    implementation = _python_impl,
    toolchains = ANY_PYTHON,
)
