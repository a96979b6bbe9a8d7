"""Decodes a PNG, and says which wheel each DLL came from. Start it with `torchld run`."""

import torch
from torchvision import io

import torchld

image = torch.arange(48, dtype=torch.uint8).reshape(3, 4, 4)
assert torch.equal(io.decode_png(io.encode_png(image)), image)
print(f"Decoded a PNG with torch {torch.__version__}.")
for library in torchld.loaded():
    if library.distribution != "host" and library.name.endswith(".dll"):
        print(f"  {library.name}: {library.distribution} {library.version}")
