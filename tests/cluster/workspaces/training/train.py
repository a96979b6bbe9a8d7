"""One step of data-parallel training. Each rank then reports its CUDA libraries."""

import json
import os
import socket
from pathlib import Path

import torch

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.Linear(1, 1, bias=False)
parallel = torch.nn.parallel.DistributedDataParallel(model)
parallel(torch.tensor([float(rank)])).backward()
with open("/proc/self/maps") as maps:
    paths = {line.split()[-1] for line in maps if "/libcu" in line or "/libnv" in line}
report = {"node": socket.gethostname(), "gradient": model.weight.grad.item(), "paths": [*paths]}
Path(os.environ["REPORTS"], f"{rank}.json").write_text(json.dumps(report))
torch.distributed.barrier()
# A thread of Gloo now and then aborts the process if it is still at work while Python shuts down.
os._exit(0)
