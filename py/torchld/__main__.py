import sys

from torchld.cli import main

sys.exit(main())
