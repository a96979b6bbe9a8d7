"""The repository of the checker's dependencies, which stay out of the user's own lock.

rules_python pins the same two wheels for its own tools. They are fetched by its URLs and hashes, so
a mirror, a distdir or a repository cache that serves rules_python serves the checker too. Its own
repositories of them cannot be named here, because each release declares them in another way.
"""

_PROJECTS = ["packaging", "tomli"]
_PIN_FILES = ["python/private/pypi/deps.bzl", "python/pip_install/repositories.bzl"]

_BUILD = """\
load("@rules_python//python:py_library.bzl", "py_library")

py_library(
    name = "torchld_checker_deps",
    srcs = glob(["lib/**/*.py"], allow_empty = True),
    imports = ["lib"],
    visibility = ["//visibility:public"],
    deps = {},
)
"""

def _pin(text, project):
    """The URL and the hash, which are the two strings that follow the repository's name."""
    url, sha256 = (text.partition('"pypi__{}",'.format(project))[2].split('"') + [""] * 4)[1:4:2]
    if not url.endswith(".whl"):
        fail(("This release of rules_python does not say where to get {}, which the checker of " +
              "rules_pytorch needs. Supply it with `torchld.checker(deps = [...])` in MODULE.bazel. " +
              "docs/bazel.md shows how.").format(project))
    return {"sha256": sha256, "url": url}

def _checker_deps_impl(repository_ctx):
    if not repository_ctx.attr.deps:
        top = repository_ctx.path(Label("@rules_python//:MODULE.bazel")).dirname
        files = [top.get_child(name) for name in _PIN_FILES]
        text = "".join([repository_ctx.read(file) for file in files if file.exists])
        for project in _PROJECTS:
            repository_ctx.download_and_extract(output = "lib", type = "zip", **_pin(text, project))
    repository_ctx.file("BUILD.bazel", _BUILD.format(repr(repository_ctx.attr.deps)))

checker_deps = repository_rule(
    implementation = _checker_deps_impl,
    attrs = {"deps": attr.string_list(doc = "The user's own, in place of the downloads.")},
)
