"""Wheels that are already unpacked below `wheels/`, since `pip.parse` would copy them."""

load("@rules_python//python:defs.bzl", "py_library")

def wheels(name):
    """A library of all the wheels, each in its own import root."""
    py_library(
        name = name,
        data = native.glob(
            ["wheels/**"],
            exclude = ["**/__pycache__/**", "**/RECORD", "**/* *", "wheels/*/**/include/**"],
        ),
        imports = native.glob(["wheels/*"], exclude_directories = 0),
    )
