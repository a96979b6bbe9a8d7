"""The aspect behind `torch_audit`: a check as a build action, for targets that declare none."""

load("@rules_python//python:py_info.bzl", "PyInfo")
load(":common.bzl", "TOOL_ATTRS", "image_file", "run_tool", "write_places")
load(":shipped_files.bzl", "ShippedInfo", "shipped_files", "write_listing")

def _audit_impl(target, ctx):
    is_program = PyInfo in target and target[DefaultInfo].files_to_run.executable
    if not is_program or ShippedInfo not in target or "torchld-check" in ctx.rule.attr.tags:
        return []
    name = target.label.name + ".torchld-audit"
    listing, files = write_listing(ctx, name + ".listing", [target])
    places = write_places(ctx, name + ".places", files)
    report = ctx.actions.declare_file(name + ".txt")
    arguments = [listing, places, (ctx.files._settings + [None])[0], image_file(ctx.attr._image)]
    layers = ctx.attr._image[DefaultInfo].default_runfiles.files
    inputs = depset([listing, places] + ctx.files._settings + ctx.files._image, transitive = [files, layers])
    run_tool(ctx, "audit", [file.path if file else "" for file in arguments], inputs, report)
    return [OutputGroupInfo(torch_audit = depset([report]))]

torch_audit = aspect(
    doc = "Checks Python binaries and tests as they are. Build the output group `torch_audit`.",
    implementation = _audit_impl,
    requires = [shipped_files],
    attrs = TOOL_ATTRS | {
        "_image": attr.label(default = "//rules:image", allow_files = True),
        "_settings": attr.label(default = "//rules:settings", allow_files = True),
    },
)
