"""Wheels that are already unpacked below `wheels/`, since `pip.parse` would copy them."""

load("@rules_python//python:defs.bzl", "py_library")

def wheels(name):
    """Declares a library for each wheel, as `pip.parse` does, and one that depends on them all.

    Args:
        name: The name of the library that has all the wheels.
    """
    roots = native.glob(["wheels/*"], exclude_directories = 0)
    for root in roots:
        py_library(
            name = root.replace("/", "_"),
            data = native.glob(
                [root + "/**"],
                exclude = ["**/__pycache__/**", "**/RECORD"],
            ),
            imports = [root],
        )
    py_library(name = name, deps = [root.replace("/", "_") for root in roots])
