import sys

from torchld.front_ends.main import main

sys.exit(main())
