"""Far above any real input. They bound the work that a damaged archive or image can cause."""

LAYERS = 256
MEMBERS = 2_000_000
DEPTH = 100
PATH_BYTES = 4096
JSON_BYTES = 16 << 20  # Also of a tar's extended header.
UNPACKED_BYTES = 256 << 30
KEPT_BYTES = 8 << 30  # The torch 2.16 stack takes under 2% of it.
RATIO, RATIO_APPLIES_FROM = 100, 1 << 30
ZIP_BYTES = 64 << 30
ZIP_LISTING_BYTES = 32 << 20  # About 300,000 members.
