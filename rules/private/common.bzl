"""What the generated mains and their macros share."""

RUNTIME = Label("//:_runtime")

LAUNCH_ATTRS = {
    "opens": attr.string_list_dict(),
    "out": attr.output(mandatory = True),
    "strategy": attr.string(values = ["preload", "env"]),
    "_runtime": attr.label(default = RUNTIME),
}

def runfiles_path(ctx, file):
    path = file.short_path
    return path[len("../"):] if path.startswith("../") else ctx.workspace_name + "/" + path

def write_main(ctx, **values):
    """Fills in `ctx.attr._template`. Each value is written as a Python literal.

    Args:
      ctx: That of a rule with `LAUNCH_ATTRS`.
      **values: Strings and numbers, for the template's `{name}` marks.
    """
    values["depth"] = len(runfiles_path(ctx, ctx.outputs.out).split("/"))
    values["repository"] = runfiles_path(ctx, ctx.files._runtime[0]).partition("/")[0]
    ctx.actions.expand_template(
        template = ctx.file._template,
        output = ctx.outputs.out,
        substitutions = {"{%s}" % name: json.encode(value) for name, value in values.items()},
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
