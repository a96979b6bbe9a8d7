"""Lets a `select()` ask whether a label flag names a file. `flag_values` takes no file itself."""

def _has_files_impl(ctx):
    return [config_common.FeatureFlagInfo(value = "yes" if ctx.files.flag else "no")]

has_files = rule(
    implementation = _has_files_impl,
    attrs = {"flag": attr.label(allow_files = True)},
)
