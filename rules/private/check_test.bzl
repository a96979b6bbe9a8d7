"""The macro behind `torch_check_test` and `NAME.check`."""

load("@rules_python//python:py_test.bzl", "py_test")
load(":check_main.bzl", "check_main")
load(":common.bzl", "extended", "helper_attrs")

def check_test(name, kwargs, **check_attrs):
    """Declares a `py_test` that runs the checker.

    Args:
      name: The test's name.
      kwargs: The attributes for `py_test`.
      **check_attrs: The attributes for `check_main`.
    """
    kwargs = dict(kwargs, testonly = True)

    if check_attrs.get("live") and check_attrs.get("image"):
        fail("{}: a live check runs on this host, so it takes no `image`".format(name))

    # What a live check finds depends on the host, which no cache key holds.
    uncached = ["external", "no-cache"] if check_attrs.get("live") else []
    kwargs["tags"] = extended(kwargs.get("tags"), ["torchld-check"] + uncached)
    kwargs["data"] = extended(kwargs.get("data"), [name + ".torchld"])
    kwargs["target_compatible_with"] = extended(
        kwargs.get("target_compatible_with"),
        [Label(":linux_or_windows")],
    )
    is_long = uncached or check_attrs.get("image") or type(check_attrs["targets"]) == "select" or len(check_attrs["targets"]) > 10
    kwargs.setdefault("size", "medium" if is_long else "small")
    main = name + ".torchld.py"
    check_main(name = name + ".torchld", out = main, **(check_attrs | helper_attrs(kwargs)))
    py_test(
        name = name,
        srcs = [main],
        main = main,
        deps = [Label("@torchld_checker_deps")],
        legacy_create_init = 0,
        **kwargs
    )
