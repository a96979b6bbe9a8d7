"""A company's own macro."""

load("@rules_python//python:defs.bzl", "py_binary")

def our_binary(name, deps = [], **kwargs):
    py_binary(name = name, deps = deps + ["@pypi//torchvision"], **kwargs)

def _layout_folder_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    index = [file for file in ctx.files.srcs if file.basename == "index.json"][0]
    command = "cp -rL {}/. {}".format(index.dirname, folder.path)
    ctx.actions.run_shell(inputs = ctx.files.srcs, outputs = [folder], command = command)
    return [DefaultInfo(files = depset([folder]))]

def _installed_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name + ".install")
    site = folder.path + "/lib/python3.11/site-packages"
    command = "mkdir -p {0} && cp -rL {1}/. {0}".format(site, ctx.attr.root)
    ctx.actions.run_shell(inputs = ctx.files.srcs, outputs = [folder], command = command)
    runfiles = ctx.runfiles([folder])
    return [DefaultInfo(runfiles = runfiles.merge_all([x[DefaultInfo].default_runfiles for x in ctx.attr.deps]))]

installed = rule(
    doc = "A wheel as the uv hub of rules_py gives it: one folder, which is laid out as a prefix.",
    implementation = _installed_impl,
    attrs = {"deps": attr.label_list(), "root": attr.string(), "srcs": attr.label_list(allow_files = True)},
)

layout_folder = rule(_layout_folder_impl, attrs = {"srcs": attr.label_list(allow_files = True)})
