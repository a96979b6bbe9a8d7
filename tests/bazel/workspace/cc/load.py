import ctypes
import sys

import torch

assert ctypes.CDLL(sys.argv[1]).op() == 1 and set(torch.marks().values()) == {1}
