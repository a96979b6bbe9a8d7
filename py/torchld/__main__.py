import sys

from torchld.main import main

sys.exit(main())
