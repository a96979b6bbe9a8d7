"""A company's own macro."""

load("@rules_python//python:defs.bzl", "py_binary")

def our_binary(name, deps = [], **kwargs):
    py_binary(name = name, deps = deps + ["@pypi//torchvision"], **kwargs)
