"""Generates a check's main. Its runfiles are the part of the targets' that the check reads."""

load("@rules_python//python:py_info.bzl", "PyInfo")
load(":common.bzl", "MAIN_ATTRS", "image_file", "launch_attributes", "runfiles_path", "write_main")
load(":shipped_files.bzl", "shipped_files", "write_listing")

def _check_main_impl(ctx):
    listing, files = write_listing(ctx, ctx.label.name + ".txt", ctx.attr.targets)
    settings = ctx.files.settings[:1]
    image = None if ctx.attr.live else image_file(ctx.attr.image)
    write_main(
        ctx,
        "torchld.adapters.bazel.check_test",
        listing = runfiles_path(ctx, listing),
        settings = runfiles_path(ctx, settings[0]) if settings else "",
        launch = launch_attributes(ctx),
        image = runfiles_path(ctx, image) if image else "",
        declared = {name: getattr(ctx.attr, name) for name in ("driver", "gpus", "platform")},
        modes = [mode for mode in ("live", "strict") if getattr(ctx.attr, mode)],
    )
    whole = [ctx.attr._runtime, ctx.attr._checker] + (ctx.attr.targets if ctx.attr.live else [])
    whole += [ctx.attr.image] if image else []  # Its layers may be links to other outputs.
    runfiles = ctx.runfiles([listing] + settings + (ctx.files.image if image else []), transitive_files = files)
    return [DefaultInfo(runfiles = runfiles.merge_all([t[DefaultInfo].default_runfiles for t in whole]))]

check_main = rule(
    implementation = _check_main_impl,
    attrs = MAIN_ATTRS | {
        "driver": attr.string(),
        "gpus": attr.string_list(),
        "image": attr.label(default = "//rules:image", allow_files = True),
        "live": attr.bool(),
        "platform": attr.string(),
        "settings": attr.label(default = "//rules:settings", allow_files = True),
        "strict": attr.bool(),
        "targets": attr.label_list(providers = [PyInfo], aspects = [shipped_files], allow_empty = False),
        "_checker": attr.label(default = "//:_checker"),
    },
)
