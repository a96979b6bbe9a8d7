"""Each turns a tool's inputs into a request: the command, Bazel, Pants and pre-commit."""
