"""Far above any real image. They bound the work that a damaged one can cause."""

LAYERS = 256
MEMBERS = 2_000_000
DEPTH = 100
PATH_BYTES = 4096
JSON_BYTES = 16 << 20  # Also of a tar's extended header.
UNPACKED_BYTES = 256 << 30
KEPT_BYTES = 8 << 30
RATIO, RATIO_APPLIES_FROM = 100, 1 << 30
