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

layout_folder = rule(_layout_folder_impl, attrs = {"srcs": attr.label_list(allow_files = True)})
