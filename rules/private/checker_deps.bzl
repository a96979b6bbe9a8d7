"""Fetches the checker's hash-pinned dependencies, apart from the user's own lock.

It asks the host's pip, so that the index, mirror and credentials are the user's own. `pip.parse`
would not do: its attributes differ between releases of rules_python, and it wants a toolchain
for one fixed Python version.
"""

_BUILD = """\
load("@rules_python//python:py_library.bzl", "py_library")

py_library(
    name = "torchld_checker_deps",
    srcs = glob(["lib/**/*.py"]),
    imports = ["lib"],
    visibility = ["//visibility:public"],
)
"""

def _pip(repository_ctx):
    for program, arguments in [("python3", ["-m", "pip"]), ("python", ["-m", "pip"]), ("pip3", [])]:
        path = repository_ctx.which(program)
        if path and repository_ctx.execute([path] + arguments + ["--version"]).return_code == 0:
            return [path] + arguments
    fail("rules_pytorch fetches its checker's dependencies with pip, and PATH has no Python with " +
         "pip. Install one, or name its folder with --repo_env=PATH=...")

def _checker_deps_impl(repository_ctx):
    result = repository_ctx.execute(_pip(repository_ctx) + [
        "download",
        "--disable-pip-version-check",
        "--no-deps",
        "--require-hashes",
        "--only-binary=:all:",
        "--implementation=py",
        "--platform=any",
        "--python-version=3.9",
        "--dest=wheels",
        "--requirement",
        repository_ctx.path(repository_ctx.attr.requirements),
    ])
    if result.return_code:
        fail("pip could not fetch the checker's dependencies:\n" + result.stdout + result.stderr)
    for wheel in repository_ctx.path("wheels").readdir():
        archive = "wheels/{}.zip".format(wheel.basename)  # Bazel goes by the ending.
        repository_ctx.symlink(wheel, archive)
        repository_ctx.extract(archive, "lib")
    repository_ctx.delete("wheels")
    repository_ctx.file("BUILD.bazel", _BUILD)

checker_deps = repository_rule(
    implementation = _checker_deps_impl,
    attrs = {"requirements": attr.label(mandatory = True, allow_single_file = True)},
)
