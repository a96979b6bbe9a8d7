"""The macro behind `torch_check_test` and `NAME.check`."""

load("@rules_python//python:py_test.bzl", "py_test")
load(":check_rules.bzl", "check_main", "hub_check_main", "torchld_check_test", "torchld_hub_check_test")
load(":macro_attributes.bzl", "extended", "helper_attrs")

# With any other attribute, such as `python_version`, the check is a `py_test`.
_OF_ANY_TEST = [
    "args",
    "compatible_with",
    "deprecation",
    "exec_properties",
    "features",
    "flaky",
    "local",
    "restricted_to",
    "size",
    "tags",
    "target_compatible_with",
    "testonly",
    "timeout",
    "visibility",
]
_LINUX_OR_WINDOWS = Label(":linux_or_windows")

def check_test(name, kwargs, live = None, **check_attrs):
    """Declares a test that runs the checker.

    Args:
      name: The test's name.
      kwargs: The attributes that any test or a `py_test` takes.
      live: Whether to import the wheels. None means wherever that is possible.
      **check_attrs: Those of the check itself.
    """
    kwargs = dict(kwargs, testonly = True)
    check_attrs |= {"is_live_set": live != None, "live": live}
    kwargs["tags"] = extended(kwargs.get("tags"), ["torchld-check"])
    kwargs["target_compatible_with"] = extended(kwargs.get("target_compatible_with"), [_LINUX_OR_WINDOWS])
    is_long = live != False or check_attrs.get("image") or type(check_attrs["targets"]) == "select" or len(check_attrs["targets"]) > 10
    kwargs.setdefault("size", "medium" if is_long else "small")
    test_rule, main_rule = (torchld_hub_check_test, hub_check_main) if check_attrs.get("hub") else (torchld_check_test, check_main)

    # Bazel runs a `py_test` on a machine of the target platform, and `live = True` needs one.
    if not live and all([attr in _OF_ANY_TEST for attr in kwargs]):
        test_rule(name = name, **(check_attrs | kwargs))
        return
    main = name + ".torchld.py"
    main_rule(name = name + ".torchld", out = main, **(check_attrs | helper_attrs(kwargs)))
    py_test(
        name = name,
        srcs = [main],
        main = main,
        data = extended(kwargs.pop("data", None), [name + ".torchld"]),
        deps = [Label("@torchld_checker_deps")],
        legacy_create_init = 0,
        **kwargs
    )
