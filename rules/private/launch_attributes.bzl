"""The attributes that say how a program is launched."""

LAUNCH_ATTRS = {
    "dll_folders": attr.string_list(),
    "opens": attr.string_list_dict(),
    "strategy": attr.string(values = ["", "preload", "env"]),
}

def launch_attributes(ctx):
    """Those that are set, in the text form of `torchld.runtime.model.settings`.

    Args:
      ctx: That of a rule with `LAUNCH_ATTRS`.

    Returns:
      The text, which is empty if none is set.
    """
    rows = [["opens", glob] + names for glob, names in ctx.attr.opens.items()]
    rows += [["dll_folders"] + ctx.attr.dll_folders] if ctx.attr.dll_folders else []
    rows += [["strategy", ctx.attr.strategy]] if ctx.attr.strategy else []
    return "".join(["\t".join(row) + "\n" for row in rows])
