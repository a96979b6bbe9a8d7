- id: torchld-check
  name: torchld check
  description: Checks that the native libraries of a changed lock will load.
  language: python
  additional_dependencies: ["uv>=0.12"]
  # With -I, no module of the user's repository can stand in for one of ours.
  entry: python -I -m torchld.front_ends.pre_commit
  files: (?i)(^|/)(requirements[^/]*\.(txt|lock)|pylock[^/]*\.toml|(uv|poetry|python-default)\.lock)$
  require_serial: true
