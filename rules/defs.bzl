"""Python rules that launch with exactly their locked native libraries, and check that they load.

`docs/bazel.md` has the reference.
"""

load("@rules_python//python:py_binary.bzl", "py_binary")
load("@rules_python//python:py_test.bzl", "py_test")
load("//rules/private:check_test.bzl", "check_test")
load("//rules/private:launched.bzl", "launched")

def py_torch_binary(name, strategy = "preload", opens = {}, check = True, settings = None, dll_folders = [], **kwargs):
    """A `py_binary` whose native libraries come from its locked wheels, and `NAME.check`.

    Args:
      name: The binary's name.
      strategy: "preload", or "env" to set LD_LIBRARY_PATH and start the interpreter again.
      opens: Libraries that native code opens by name, by a glob for the file that opens them.
      check: Whether to declare the test `NAME.check`.
      settings: A `torchld.toml` or `pyproject.toml` for `NAME.check`.
      dll_folders: Folders of a Windows host in which DLLs may be found.
      **kwargs: Passed on to `py_binary`.
    """
    launch = {"dll_folders": dll_folders, "opens": opens, "strategy": strategy}
    launched(py_binary, name, launch, check, settings, kwargs)

def py_torch_test(name, strategy = "preload", opens = {}, check = True, settings = None, dll_folders = [], **kwargs):
    """A `py_test` whose native libraries come from its locked wheels, and `NAME.check`.

    Args:
      name: The test's name.
      strategy: As for `py_torch_binary`.
      opens: As for `py_torch_binary`.
      check: As for `py_torch_binary`.
      settings: As for `py_torch_binary`.
      dll_folders: As for `py_torch_binary`.
      **kwargs: Passed on to `py_test`.
    """
    launch = {"dll_folders": dll_folders, "opens": opens, "strategy": strategy}
    launched(py_test, name, launch, check, settings, dict(kwargs, testonly = True))

def torch_check_test(
        name,
        targets,
        settings = None,
        strict = False,
        platform = "",
        strategy = "preload",
        opens = {},
        dll_folders = [],
        **kwargs):
    """A test, with no GPU, that every required native library of some Python targets will load.

    Args:
      name: The test's name.
      targets: Python binaries, tests or libraries. Each is checked with its own wheels only.
      settings: A `torchld.toml` or `pyproject.toml`.
      strict: Whether warnings are errors.
      platform: The oldest host, such as "manylinux_2_28_x86_64". By default the wheels' highest tag.
      strategy: That of the targets.
      opens: That of the targets.
      dll_folders: That of the targets.
      **kwargs: Passed on to `py_test`.
    """
    check_test(
        name,
        kwargs,
        targets = targets,
        settings = settings,
        strict = strict,
        platform = platform,
        strategy = strategy,
        opens = opens,
        dll_folders = dll_folders,
    )
