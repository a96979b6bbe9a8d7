"""What the build tools run. Each adapter turns its tool's inputs into a request for a check."""
