"""Runs the checker as a build action."""

load(":providers.bzl", "CheckerInfo")

PYTHON_TOOLCHAIN = "@rules_python//python:toolchain_type"

TOOL_ATTRS = {"_checker": attr.label(default = ":checker", cfg = "exec")}

# The checker takes nothing from the environment or from `site-packages`, and writes no bytecode.
PYTHON_FLAGS = ["-I", "-S", "-B"]

def run_tool(ctx, job, arguments, inputs, output, tool = None, more_outputs = []):
    """Runs a job of `torchld.front_ends.bazel.actions`, by default with the checker of `TOOL_ATTRS`."""
    checker = (tool or ctx.attr._checker)[CheckerInfo]
    ctx.actions.run(
        executable = checker.host_python or checker.folder.path + "/" + checker.own_python,
        arguments = PYTHON_FLAGS + [checker.folder.path, job, output.path] + arguments,
        inputs = inputs,
        tools = [checker.folder],
        outputs = [output] + more_outputs,
        mnemonic = "Torchld",
        progress_message = "torchld: " + job + " of %{label}",
        use_default_shell_env = True,  # A toolchain may look for Python on PATH.
    )
