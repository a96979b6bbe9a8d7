bcr_test_module:
  module_path: tests/smoke
  matrix:
    platform: [debian11, ubuntu2204]
    bazel: [7.x, 9.x]
  tasks:
    run_tests:
      name: Run the smoke module
      platform: ${{ platform }}
      bazel: ${{ bazel }}
      test_targets:
        - //...
