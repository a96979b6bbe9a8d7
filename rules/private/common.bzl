"""What the generated mains and their macros share."""

RUNTIME = Label("//:_runtime")

LAUNCH_ATTRS = {
    "dll_folders": attr.string_list(),
    "opens": attr.string_list_dict(),
    "out": attr.output(mandatory = True),
    "strategy": attr.string(values = ["preload", "env"]),
    "_runtime": attr.label(default = RUNTIME),
    "_template": attr.label(default = ":main.py.tpl", allow_single_file = True),
}

def runfiles_path(ctx, file):
    path = file.short_path
    return path[len("../"):] if path.startswith("../") else ctx.workspace_name + "/" + path

def write_main(ctx, entry, **arguments):
    """Writes a main that calls the function `main` of a module of torchld.

    Args:
      ctx: That of a rule with `LAUNCH_ATTRS`.
      entry: The module.
      **arguments: For that function: strings, and lists of them.
    """
    ctx.actions.expand_template(
        template = ctx.file._template,
        output = ctx.outputs.out,
        substitutions = {
            "{depth}": str(len(runfiles_path(ctx, ctx.outputs.out).split("/"))),
            "{entry}": entry,
            "{repository}": json.encode(runfiles_path(ctx, ctx.files._runtime[0]).partition("/")[0]),
        } | {"{arguments}": json.encode(arguments)},  # Last, so that nothing in it is replaced.
    )

def helper_attrs(kwargs):
    """The attributes of a private target that serves the one with these `kwargs`."""
    shared = ("compatible_with", "restricted_to", "target_compatible_with", "testonly")
    attrs = {name: kwargs[name] for name in shared if name in kwargs}
    return dict(attrs, tags = ["manual"], visibility = ["//visibility:private"])

def extended(value, more):
    """An attribute's value, be it None, a sequence or a `select()`, with more items."""
    if type(value) == "depset":
        return value.to_list() + more
    return (value if type(value) == "select" else list(value or [])) + more
