"""Generates a check's main, and the list of what each target under check ships."""

load("@rules_python//python:py_info.bzl", "PyInfo")
load(":common.bzl", "LAUNCH_ATTRS", "runfiles_path", "write_main")

def _line(file):
    is_library = ".so" in file.basename or file.extension.lower() in ("dll", "pyd")
    is_of_interest = is_library or file.is_directory or file.basename == "METADATA"
    return "file " + file.short_path if is_of_interest else None

def _check_main_impl(ctx):
    # An Args object, so that no one flattens 20,000 files during analysis.
    lines = ctx.actions.args().set_param_file_format("multiline")
    runfiles = []
    for target in ctx.attr.targets:
        lines.add("target " + str(target.label).lstrip("@"))
        lines.add_all(target[PyInfo].imports, format_each = "import %s")
        runfiles.append(target[DefaultInfo].default_runfiles)
        lines.add_all(runfiles[-1].files, map_each = _line, expand_directories = False)
    listing = ctx.actions.declare_file(ctx.label.name + ".txt")
    ctx.actions.write(listing, lines)
    write_main(ctx, "torchld.bazel", job = json.encode({
        "dll_folders": ctx.attr.dll_folders,
        "listing": runfiles_path(ctx, listing),
        "opens": ctx.attr.opens,
        "platform": ctx.attr.platform,
        "settings": runfiles_path(ctx, ctx.file.settings) if ctx.file.settings else None,
        "strategy": ctx.attr.strategy,
        "strict": ctx.attr.strict,
        "workspace": ctx.workspace_name,
    }))
    files = [listing] + ctx.files.settings + ctx.files._runtime + ctx.files._checker
    return [DefaultInfo(runfiles = ctx.runfiles(files).merge_all(runfiles))]

check_main = rule(
    implementation = _check_main_impl,
    attrs = LAUNCH_ATTRS | {
        "platform": attr.string(),
        "settings": attr.label(allow_single_file = [".toml"]),
        "strict": attr.bool(),
        # The built targets and not their deps: `python_version` is a transition on a binary.
        "targets": attr.label_list(providers = [PyInfo], allow_empty = False),
        "_checker": attr.label(default = "//:_checker"),
    },
)
