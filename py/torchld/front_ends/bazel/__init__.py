"""What the Bazel rules run: the main of a check, and the build actions."""
