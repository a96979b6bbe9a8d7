name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The harness takes Bazel's modules from a Debian mirror, and the tests make namespaces.
    container:
      image: python:3.11-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Fetch apt's lists
        run: apt-get update
      # A hosted runner has too little disk for the real CUDA wheels.
      - run: tests/run --fast
