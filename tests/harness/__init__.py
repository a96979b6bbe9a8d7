"""Sets up real Bazel and real wheels from package mirrors alone, and builds small fixtures."""
