"""The pipeline of a check. The command, the API, Bazel and Pants each start at `checks`."""
